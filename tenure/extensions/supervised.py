"""The `/extensions` branch of the supervision tree: a temporary child for each running call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tenure.actors.system import System
from tenure.extensions.run.lifecycle import CallState
from tenure.supervision.actor import Actor
from tenure.supervision.supervisor import Child, Restart, Supervisor

_BRANCH = "extensions"


@contextmanager
def in_tree(system: System, state: CallState, session_id: str) -> Iterator[None]:
    """Shows the call as a node of the tree while the block runs. Killing the node cancels it."""
    scheduler, randomness = system.ports.scheduler, system.ports.randomness
    node = _CallActor(system, state, session_id)

    def add() -> None:
        if system.root:
            system.root.add(Child(_BRANCH, lambda _: Supervisor(scheduler, randomness, list)))
            if isinstance(branch := system.root.child(_BRANCH), Supervisor):
                branch.add(Child(f"{state.command}-{state.id}", lambda _: node, Restart.TEMPORARY))

    scheduler.soon(add)
    try:
        yield
    finally:
        state.finish()
        scheduler.soon(node.exit)


class _CallActor(Actor):
    def __init__(self, system: System, state: CallState, session_id: str) -> None:
        super().__init__(system.ports.scheduler)
        self._bridge, self._state, self._session_id = system.runner.bridge, state, session_id

    def detail(self) -> dict[str, Any]:
        process = self._state.process
        pid = process.pid if process else 0
        return {"phase": self._state.phase, "pid": pid or None, "session": self._session_id}

    def on_stop(self) -> None:
        if self._state.phase != "Finished":
            self._bridge.call(self._state.cancel, "its node in the tree was stopped")
