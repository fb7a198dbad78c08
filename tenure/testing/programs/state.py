"""What programs write to `turn.state`, and read from it. Each program has keys of its own."""

from __future__ import annotations

import threading
from collections.abc import Mapping

from tenure.kernel.events import Json
from tenure.testing.programs.run import _Run
from tenure.testing.programs.tree import AstNode

_threads = threading.Lock()
"""`+=` is not atomic, and sync calls run in threads."""


def prepare(run: _Run) -> None:
    """Creates the program's keys, unless it is `blank` and leaves that to its first writers."""
    if not run.tree.options.get("blank"):
        count, log, _ = _keys(run.program)
        entries: list[str] = []
        run.turn.state[count], run.turn.state[log] = 0, entries
        entries.append("start")


def write(run: _Run, node: AstNode) -> list[str]:
    """Makes the node's write, if it has one, and returns the tallies that it made."""
    state, writes = run.turn.state, node.options.get("writes")
    count, log, last = _keys(run.program)
    if writes == "assign":
        state[last] = node.place
    elif writes == "tally":
        with _threads:
            state[count] = state.get(count, 0) + 1
            state.setdefault(log, []).append(node.place)
        return [node.place]
    return []


def read(state: Mapping[str, Json], program: str) -> Json:
    count, log, last = _keys(program)
    return {"count": state.get(count, 0), "log": list(state.get(log, ())), "last": state.get(last)}


def _keys(program: str) -> tuple[str, str, str]:
    return f"{program} count", f"{program} log", f"{program} last"
