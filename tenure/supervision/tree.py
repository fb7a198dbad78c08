"""The owner of a root supervisor, which has no supervisor of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from random import Random

from tenure.ports.runtime import Done, Scheduler
from tenure.supervision.actor import Killed, Node, Ref, monitor
from tenure.supervision.supervisor import Child, Supervisor, describe, supervisor_of


class SupervisionTree:
    """Starts, shows and stops a tree of actors. Use it on the scheduler.

    A root that is killed starts again. One that gives up does not, and neither does one whose child
    has failed an assertion: the state that its children share outlives any restart.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        randomness: Random,
        on_restart: Callable[[str, BaseException], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        """`on_restart` is told the path of each actor that restarts, and what it died of."""
        self.scheduler, self._randomness = scheduler, randomness
        self._on_restart, self._on_failure = on_restart, on_failure
        self.root: Supervisor | None = None
        self._closing = False
        self._restarts, self._started_at = 0, scheduler.monotonic()

    def start(self, children: Sequence[Child]) -> None:
        watched = [child._replace(start=partial(self._start_child, child)) for child in children]
        root = Supervisor.start(self.scheduler, self._randomness, lambda: watched)
        self.root = supervisor_of(root)
        if self.root:
            self.root.on_restart = lambda path, cause: self._on_restart(f"/{path}", cause)
        monitor(root, partial(self._root_exited, children))

    def add(self, branch: str, child: Child) -> None:
        """Starts a child under a branch of the root, and the branch too if it is not there."""
        if self.root:
            empty = partial(Supervisor.start, self.scheduler, self._randomness, list)
            self.root.add(Child(branch, lambda cause: empty()))
            if isinstance(supervisor := self.root.child(branch), Supervisor):
                supervisor.add(child)

    def remove(self, branch: str, name: str) -> None:
        """Ends a temporary child that `add` started."""
        if self.root:
            self.root.kill(f"{branch}/{name}")

    def is_running(self, name: str) -> bool:
        """Whether a child of the root is up."""
        return bool(self.root and self.root.child(name))

    def describe(self, limit: int | None = None, toward: str | None = None) -> Node:
        """The tree with at most `limit` children to a branch, or only the way `toward` a path."""
        if self.root is None or not self.root.alive:
            return Node("/", "stopped", self._restarts)
        node = describe(self.root, "/", limit, toward)
        node.restarts, node.uptime = self._restarts, self.scheduler.monotonic() - self._started_at
        node.status = "stopping" if self._closing else node.status
        return node

    def kill(self, path: str, incarnation: str | None = None) -> bool:
        """Ends the actor at a path, for its supervisor to restart. Returns whether there is one."""
        if self.root is None or self._closing:
            return False
        if path == "/" and incarnation in (None, self.root.incarnation):
            self.root.exit(Killed("It was killed by an operator."))
            return True
        return path.startswith("/") and self.root.kill(path[1:], incarnation)

    def begin_stop(self) -> None:
        """The actors go on, but the root's end is expected, and kills are refused."""
        self._closing = True

    def shut_down(self, done: Done) -> None:
        """Stops the actors in reverse order, and waits for each to finish its work."""
        if self.root and self.root.alive:
            monitor(self.root.actor_ref, lambda cause: done(None, None))
            self.root.stop()
        else:
            done(None, None)

    def halt(self) -> None:
        """Ends whatever is still running, at once."""
        self._closing = True
        if self.root:
            self.root.exit(Killed("The runtime has stopped."))

    def _start_child(self, child: Child, cause: BaseException | None) -> Ref:
        if isinstance(cause, AssertionError):
            self.scheduler.soon(self._fail, cause)
        return child.start(cause)

    def _fail(self, cause: BaseException) -> None:
        if self.root and not self._closing:
            self.root.exit(cause)

    def _root_exited(self, children: Sequence[Child], cause: BaseException | None) -> None:
        if self._closing:
            return
        if isinstance(cause, Killed):
            self._restarts += 1
            self._on_restart("/", cause)
            self.start(children)
        else:
            self._closing = True
            self._on_failure(cause or Killed("Its root supervisor was stopped."))
