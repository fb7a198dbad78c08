"""`/extensions` in the supervision tree: a temporary child for each call under way."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tenure.actors.system import System
from tenure.extensions.run.lifecycle import CallState
from tenure.supervision.actor import Actor
from tenure.supervision.supervisor import Child, Restart, Supervisor

_BRANCH = "extensions"


@contextmanager
def in_tree(system: System, life: CallState, session_id: str) -> Iterator[None]:
    """Killing the node cancels the call."""
    scheduler, randomness = system.ports.scheduler, system.ports.randomness
    node = _Call(system, life, session_id)

    def add() -> None:
        if system.root:
            system.root.add(Child(_BRANCH, lambda _: Supervisor(scheduler, randomness, list)))
            if isinstance(branch := system.root.child(_BRANCH), Supervisor):
                branch.add(Child(f"{life.command}-{life.id}", lambda _: node, Restart.TEMPORARY))

    scheduler.soon(add)
    try:
        yield
    finally:
        life.finish()
        scheduler.soon(node.exit)


class _Call(Actor):
    def __init__(self, system: System, life: CallState, session_id: str) -> None:
        super().__init__(system.ports.scheduler)
        self._bridge, self._life, self._session_id = system.runner.bridge, life, session_id

    def detail(self) -> dict[str, Any]:
        process = self._life.process
        pid = process.pid if process else 0
        return {"phase": self._life.phase, "pid": pid or None, "session": self._session_id}

    def on_stop(self) -> None:
        if self._life.phase != "Finished":
            self._bridge.call(self._life.cancel, "its node in the tree was stopped")
