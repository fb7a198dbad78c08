"""Runs a pydantic-ai agent in Tenure's sessions, as one of its durable-execution engines.

run         `durable`, with `checks` for what it refuses
capability  the engine's hooks: notes and steering; `models` records model requests
toolsets    where in a tree of toolsets each call is recorded; `calls` records one
listings    what a server or a dynamic toolset listed at first
policies    which tools are offered and need approval; `gates`, what hooks let through
deferred    answers approvals, and calls that are carried out elsewhere
outcomes    what a tool returned or raised, as JSON; `mcp` says what a server's errors mean
subagents   gives the capability to an agent that a tool or a hook runs
usage       counts what sub-agents and a tool's own requests use
idle        tells the turn when a run only waits
messages    the conversation, as JSON; `tool_edits` has what a tool changes in it
"""

from tenure.integrations import needs_extra

with needs_extra("pydantic-ai"):
    from tenure.integrations.pydantic_ai.capability import TenureDurability
    from tenure.integrations.pydantic_ai.run import durable

__all__ = ["TenureDurability", "durable"]
