"""Where code is running: inside which recorded call, and in which task of that call."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from zlib import crc32

from tenure.kernel.errors import Conflict

if TYPE_CHECKING:
    from tenure.turn.attempt import Attempt
    from tenure.turn.calls.open_call import OpenCall
    from tenure.turn.calls.timers import Timer
    from tenure.turn.replay.identity import Ids

UNKNOWN = "?"
"""Begins the path of a task that no task of the turn started."""

current: ContextVar[Frame | None] = ContextVar("tenure_frame", default=None)


class Frame:
    """One run of the agent function, or of the function of a step or an effect."""

    def __init__(self, attempt: Attempt, id: str, call: OpenCall | None) -> None:
        self.attempt, self.id, self.call = attempt, id, call
        self.task: asyncio.Task[Any] | None = None
        """The task that runs the function."""
        self.over, self.open_calls = False, 0
        self.ids: Ids | None = None
        self.said: list[str] | None = None
        self.action_id: str | None = call.parent.action_id if call else None
        self.cut: asyncio.Future[str] | None = call.parent.cut if call else None
        """Inside an effect, this is done once that has been cut off."""
        self.retrying: bool = call.parent.retrying if call else False
        self.rejoined: str | None = call.parent.rejoined if call else None
        """The result after which an enclosing step was abandoned, which is now awaited again."""
        self._branches: dict[object, Branch] | None = None
        self._spawning: Branch | None = None

    @property
    def path(self) -> tuple[str, ...]:
        """The ids of this call and of those it is nested in, outermost first."""
        return (*self.call.parent.path, self.id) if self.call else ()

    def branch(self) -> Branch:
        """The running task's branch. A thread has that of the task that runs the function."""
        task = asyncio.current_task(loop) if (loop := asyncio._get_running_loop()) else self.task
        if self._branches is None:
            self._branches = {self.task: Branch(self, "", self.task)}
        if branch := self._branches.get(task):
            return branch
        if self._spawning:
            self._spawning.task = task
            return self._spawning
        return self._register(task, Branch(self, self._branches[self.task].child(UNKNOWN), task))

    def branch_of(self, task: object) -> Branch | None:
        return self._branches.get(task) if self._branches else None

    def branch_around(self, task: object) -> Branch:
        """The branch of a task that the running one descends from, or else the running one's."""
        own = self.branch()
        branch: Branch | None = own
        while branch and branch.task is not task:
            branch = branch.parent
        return branch or own

    def seed_of(self, task: object) -> str:
        branch = self.branch_of(task)
        return branch.seed if branch else ""

    def spawn(self, coro: Any, create: Callable[[int], asyncio.Task[Any]]) -> asyncio.Task[Any]:
        """Gives a new task its place in the tree. `create` takes the hash that it is to have."""
        parent = self.branch()
        branch = Branch(self, parent.child(_name_of(coro)), None, parent)
        for timer in parent.timers:
            timer.first_child = timer.first_child or branch.path
        # An eager task runs before `create` returns.
        outer, self._spawning = self._spawning, branch
        try:
            task = branch.task = create(crc32(f"{self.id}{branch.seed}".encode()))
        finally:
            self._spawning = outer
        self._register(task, branch)
        return task

    def has_spawned(self, path: str) -> bool:
        """Whether this run has had a task at that place."""
        path = path.rstrip("!")
        return not path or path in (self.ids.paths if self.ids else ())

    def move(self, branch: Branch, path: str) -> None:
        """A task has turned out to be the one that the record knows by another path."""
        assert self.ids
        displaced = self.ids.paths.get(path)
        if displaced and displaced.path == path and not branch.path.startswith(f"{path}/"):
            displaced.path += "~"
        branch.path, self.ids.paths[path] = path, branch

    def release(self) -> None:
        self.ids = self._branches = self.task = None

    def _register(self, task: asyncio.Task[Any] | None, branch: Branch) -> Branch:
        assert self._branches is not None
        self._branches[task] = branch
        if self.ids:
            self.ids.paths[branch.path] = branch
        if task:
            self.attempt.activity.track(task, partial(self._ended, task))
        return branch

    def _ended(self, task: object) -> None:
        if self._branches:
            self._branches.pop(task).task = None


class Branch:
    """A task's place in its frame's tree of tasks.

    The `path` names each task on the way by its coroutine, and counts it among its parent's tasks
    of that name. So tasks that a library starts for its own I/O shift no other's place. A `?` is a
    task that no task started, a `~` one whose place another has turned out to have, and a `!` is
    added for calls in a clean-up block.
    """

    draws = 0
    clock_reads = 0

    def __init__(
        self, frame: Frame, name: str, task: asyncio.Task[Any] | None, parent: Branch | None = None
    ) -> None:
        self.frame, self.task, self.parent = frame, task, parent
        self.path: str = parent.path + name if parent else name
        self.seed: str = parent.seed + name if parent else name
        """The path that it would have if no task had moved, which no other task shares."""
        self.timers: tuple[Timer, ...] = ()
        self.enclosing = parent.timers if parent else self.timers
        """The parent's timeouts that were running when it started this task."""
        self.on_record: bool = parent.on_record if parent else True
        """Every call that it has made so far was on record."""
        self.has_called, self.open_calls = False, 0

    @cached_property
    def _children(self) -> dict[str, int]:
        return {}

    def child(self, name: str) -> str:
        number = self._children.get(name, 0)
        self._children[name] = number + 1
        return f"/{name}#{number}"


def _name_of(coro: Any) -> str:
    """A task that is one recorded call goes by that call's name too."""
    name = str(getattr(coro, "__name__", "task"))
    if getattr(coro, "__qualname__", "").startswith("Turn.") and coro.cr_frame:
        called = coro.cr_frame.f_locals.get("name")
        return f"{name}:{crc32(ascii(called).encode()):x}" if isinstance(called, str) else name
    return name


def action_id() -> str:
    """The running effect's id, for the remote side's idempotency key. Replays get the same."""
    frame = current.get()
    if frame is None or frame.action_id is None:
        raise Conflict(
            "There is an action id only inside an effect.",
            "Call tenure.action_id() in the function that you give to turn.effect.",
        )
    return frame.action_id
