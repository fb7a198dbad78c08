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
    name = f"{state.command}-{state.id}"
    call = Child(name, lambda _: _CallActor.start(system, state, session_id), Restart.TEMPORARY)

    def add() -> None:
        if system.root:
            system.root.add(Child(_BRANCH, lambda _: Supervisor.start(scheduler, randomness, list)))
            if isinstance(branch := system.root.child(_BRANCH), Supervisor):
                branch.add(call)

    scheduler.soon(add)
    try:
        yield
    finally:
        state.finish()
        scheduler.soon(lambda: system.root and system.root.kill(f"{_BRANCH}/{name}"))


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
