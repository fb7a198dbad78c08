"""Runs a compiled LangGraph graph in Tenure's sessions.

graph       `durable`, with `analysis` and `reachable` for what it refuses
recorder    the copy of a graph that a turn runs; `hooks` does the same for one that code calls
calls       one recorded call, of which `nodes` and `tools` are kinds; `scope` says where it runs
interrupts  `interrupt()` as an approval or a question; `gates` records what a wrapper decides
memory      the state from turn to turn; `progress`, what a stopped turn leaves in it
values      results as JSON, with `messages`, `sends`, and `edits` for changes made in place
early_notes what a call does to older messages, noted before its superstep ends
callbacks   streams what models say; `threads` runs sync code; `upgrade` replays stored format 1
"""

from tenure.integrations import needs_extra

with needs_extra("langgraph"):
    from tenure.integrations.langgraph.graph import durable

__all__ = ["durable"]
