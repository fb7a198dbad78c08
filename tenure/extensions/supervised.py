"""The `/extensions` branch of the supervision tree: a temporary child for each running call."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tenure.bridge import bridge_to
from tenure.extensions.run.lifecycle import CallState
from tenure.ports.runtime import Scheduler
from tenure.supervision.actor import Actor
from tenure.supervision.supervisor import Child, Restart
from tenure.supervision.tree import SupervisionTree

_BRANCH = "extensions"


@contextmanager
def in_tree(tree: SupervisionTree, state: CallState, session_id: str) -> Iterator[None]:
    """Shows the call as a node of the tree while the block runs. Killing the node cancels it."""
    name, loop = f"{state.command}-{state.id}", asyncio.get_running_loop()
    start = partial(_CallActor.start, tree.scheduler, loop, state, session_id)
    tree.scheduler.soon(tree.add, _BRANCH, Child(name, lambda cause: start(), Restart.TEMPORARY))
    try:
        yield
    finally:
        state.finish()
        tree.scheduler.soon(tree.remove, _BRANCH, name)


class _CallActor(Actor):
    def __init__(
        self,
        scheduler: Scheduler,
        loop: asyncio.AbstractEventLoop,
        state: CallState,
        session_id: str,
    ) -> None:
        super().__init__(scheduler)
        self._bridge, self._state, self._session_id = bridge_to(loop), state, session_id

    def detail(self) -> dict[str, Any]:
        process = self._state.process
        pid = process.pid if process else 0
        return {"phase": self._state.phase, "pid": pid or None, "session": self._session_id}

    def on_stop(self) -> None:
        if self._state.phase != "Finished":
            self._bridge.call(self._state.cancel, "its node in the tree was stopped")
