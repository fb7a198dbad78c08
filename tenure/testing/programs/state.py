"""What programs write to `turn.state`, and read from it."""

from __future__ import annotations

import threading
from collections.abc import Mapping

from tenure.kernel.events import Json
from tenure.testing.programs.run import Run
from tenure.testing.programs.tree import Node

KEYS = ("count", "log", "last")

_threads = threading.Lock()
"""`+=` is not atomic, and sync calls run in threads."""


def reset(run: Run) -> None:
    """A `blank` program leaves it to its first writers to make the keys."""
    for key in KEYS:
        run.turn.state.pop(key, None)
    if not run.tree.options.get("blank"):
        log: list[str] = []
        run.turn.state["count"], run.turn.state["log"] = 0, log
        log.append("start")


def write(run: Run, node: Node) -> list[str]:
    """Makes the node's write, if it has one, and returns the tallies that it made."""
    state, writes = run.turn.state, node.options.get("writes")
    if writes == "assign":
        state["last"] = node.place
    elif writes == "tally":
        with _threads:
            state["count"] = state.get("count", 0) + 1
            state.setdefault("log", []).append(node.place)
        return [node.place]
    return []


def read(state: Mapping[str, Json]) -> Json:
    log = list(state.get("log", ()))
    return {"count": state.get("count", 0), "log": log, "last": state.get("last")}
