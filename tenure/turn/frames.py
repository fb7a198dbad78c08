"""The tree that says where code is running: inside which recorded call, and in which task of it.

A `Frame` is one run of a function. It has a `Branch` for each of its tasks. A branch has timeouts
and makes calls, and a call that runs a function has a frame in its turn.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any
from zlib import crc32

from msgspec import UNSET, Struct

from tenure.kernel.errors import Conflict
from tenure.kernel.events import CallSpec, Json
from tenure.kernel.model import SLEEP, TIMER, Call
from tenure.ports.runtime import Cancellable
from tenure.turn.base import BaseAttempt
from tenure.turn.record import Record
from tenure.values.data import parts_of

UNKNOWN = "?"
"""Begins the path of a task that no task of the turn started."""

current: ContextVar[Frame | None] = ContextVar("tenure_frame", default=None)
reconciling: ContextVar[bool] = ContextVar("tenure_reconciling", default=False)
"""The code is in a reconcile function. A replay does not run that, so no timeout is recorded."""


class Frame(Struct, eq=False):
    """One run of the agent function, or of the function of a step or an effect."""

    attempt: BaseAttempt
    id: str
    call: BaseCall | None
    # A run inside another takes these four over from it.
    action_id: str | None = None
    cut: asyncio.Future[str] | None = None
    """Inside an effect, this is done once that has been cut off."""
    retrying: bool = False
    rejoined: str | None = None
    """The result after which an enclosing step was abandoned, which is now awaited again."""
    task: asyncio.Task[Any] | None = None
    """The task that runs the function."""
    over: bool = False
    given_up: bool = False
    """It was cancelled or cut off, though its function may still be running."""
    processes: Any = None
    """The processes that it has started, as `subprocesses` keeps them."""
    open_calls: int = 0
    ids: CallIds | None = None
    said: list[str] | None = None
    reasoning: Any = None
    """What it has emitted as reasoning, as the emitter keeps it."""
    _branches: dict[object, Branch] | None = None
    _spawning: Branch | None = None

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

    def task_leading_to(self, path: str) -> asyncio.Task[Any] | None:
        """The task at that place or, if that has not started, the nearest above it that has."""
        path = path.rstrip("!")
        while not self.has_spawned(path):
            path = path.rpartition("/")[0]
        return self.ids.paths[path].task if path and self.ids else self.task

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
            self.attempt.track(task, partial(self._ended, task))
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


class Timer:
    """Stands in for the loop's handle of one timeout."""

    id = ""
    """Its id in the record, once it is adopted."""
    shares = ""
    """The id of the first timer that was given the same deadline, if this is a later one."""
    first_child = ""
    """The first task that its own task started while it ran."""
    alarm: Cancellable | None = None
    _cancelled = False

    def __init__(
        self,
        branch: Branch,
        when: float,
        fire: Callable[[], None],
        on_cancel: Callable[[Timer], None],
        cancels: bool,
    ) -> None:
        self.branch, self._when, self.fire, self._on_cancel = branch, when, fire, on_cancel
        self.seconds, self.cancels = when - branch.frame.attempt.env.loop.time(), cancels
        """It `cancels` what it stands around, as `asyncio.wait(timeout=)` does not."""

    def when(self) -> float:
        return self._when

    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        self._cancelled = True
        self._on_cancel(self)


class BaseCall(ABC):
    """A recorded call as the attempt's parts see it, from when it is made until it returns."""

    attempt: BaseAttempt
    parent: Frame
    branch: Branch
    kind: str
    name: str
    family: str
    """What its id starts with, as do those of its lookalikes."""
    identity: Json
    """The data that has gone into its family."""
    given: tuple[object, ...]
    """Its function and arguments, by which it is compared with its lookalikes."""
    spec: CallSpec
    """What its first event is to say of it."""
    content: Json = UNSET
    """A child's input, which goes to the child and is not in that event."""
    limits: tuple[str, ...] = ()
    """For a child, the shared limits that the calls around it are under."""
    in_cleanup: bool
    id: str
    """This asking's own id, once it has claimed one."""
    target: str
    """The call whose result it gets: itself, or an abandoned call that it has joined."""
    frame: Frame | None
    """The latest run of its function."""
    waits: int
    """How many calls are waiting, of this one and those inside it."""
    abandoned: bool
    """On record the agent stopped waiting for it, so it only waits to be cancelled."""
    share: object = None
    """The share of a limit that its function is running on."""

    @property
    def record(self) -> Call | None:
        return self.attempt.record.calls.get(self.target)

    @property
    def finished(self) -> bool:
        record = self.attempt.record.calls.get(self.target)
        return record is not None and record.finished

    @property
    def task(self) -> str:
        """Its place in the tree of tasks. A task's clean-up counts as a place of its own."""
        return f"{self.branch.path}!" if self.in_cleanup else self.branch.path

    @property
    def has_data(self) -> bool:
        """Whether more than its name has gone into its id."""
        parts = (part for _, part in parts_of(self.identity))
        return any(part is not None and not isinstance(part, dict | list) for part in parts)

    def move_to(self, task: str) -> None:
        """The record knows this call's task by another path."""
        if task.endswith("!") == self.in_cleanup:
            self.parent.move(self.branch, task.rstrip("!"))

    @abstractmethod
    async def wait(self) -> None:
        """Waits until the call's record changes, or until someone has cause to `wake` it."""

    @abstractmethod
    def wake(self) -> None: ...

    @abstractmethod
    def can_take_result(self) -> bool:
        """Whether it waits for its result, with no cancel on its way to it."""

    @abstractmethod
    def hand_over(self) -> None:
        """Gives the agent the call's result."""

    @abstractmethod
    def announce(self) -> None:
        """Records that a step is under way, and so which task the calls inside it belong to."""

    @abstractmethod
    def revive(self) -> None:
        """The agent has not given up on the call this time, so it goes on after all."""


class CallIds:
    """Gives out the ids of the calls that one frame makes.

    Lookalikes form a *family*, and an id is the family and a number. A call takes the next id on
    record that its own task took before. Ids in stored format 1 name no task, and go in order.
    """

    def __init__(self, record: Record, parent: str | None) -> None:
        self.record = record
        self.taken: set[str] = set()
        self._parent, self._next = parent, dict[str, int]()
        self.on_record = parent in record.children
        if self.on_record:
            self._index(record, parent)

    @cached_property
    def applied(self) -> set[str]:
        """The calls whose changes to `turn.state` this frame has had."""
        return set()

    @cached_property
    def writers(self) -> dict[str, Frame]:
        """The runs whose changes to `turn.state` are waiting to be applied, by call."""
        return {}

    @cached_property
    def paths(self) -> dict[str, Branch]:
        return {}

    @cached_property
    def families(self) -> set[str]:
        """The families that the frame had on record."""
        return {*map(family_of, self.record.children.get(self._parent, ()))}

    @cached_property
    def older(self) -> dict[str, Json]:
        """For a family that it has not, the identity which those calls have on record, if any."""
        return {}

    @cached_property
    def decided(self) -> set[tuple[str, str]]:
        """Families, each with a task whose calls in it need no more deciding."""
        return set()

    @cached_property
    def latest(self) -> dict[tuple[str, str], int]:
        """For a family and a task, the number of the id that it has taken last on a replay."""
        return {}

    @cached_property
    def borrowed(self) -> dict[str, list[tuple[object, ...]]]:
        """For a family, what the effects were given that took records of tasks still at work."""
        return {}

    def _index(self, record: Record, parent: str | None) -> None:
        self.unclaimed: dict[str, dict[str, OrderedDict[str, None]]] = {}
        self.sleeps: dict[str | None, OrderedDict[str, None]] = {}
        for id in sorted(record.children.get(parent, ()), key=number_of):
            call, task = record.calls.get(id), record.task_of(id)
            if task is not None and not (call and call.kind == TIMER):
                by_task = self.unclaimed.setdefault(family_of(id), {})
                by_task.setdefault(task, OrderedDict())[id] = None
        for id in record.children.get(parent, ()):
            if (call := record.calls.get(id)) and call.kind == SLEEP:
                self.sleeps.setdefault(call.task, OrderedDict())[id] = None

    def next_number(self, family: str) -> str:
        number = self._next.get(family, 0)
        self._next[family] = number + 1
        return f"{family}.{number}"

    def peek(self, family: str) -> str:
        return f"{family}.{self._next.get(family, 0)}"

    def take(self, id: str) -> None:
        self.taken.add(id)
        if by_task := self.unclaimed.get(family_of(id)):
            task = str(self.record.task_of(id))
            by_task.get(task, OrderedDict()).pop(id, None)
            if task in by_task and not by_task[task]:
                del by_task[task]
            if not by_task:
                del self.unclaimed[family_of(id)]
        if self.sleeps and (call := self.record.calls.get(id)):
            self.sleeps.get(call.task, OrderedDict()).pop(id, None)

    def awaits_claim(self, family: str) -> bool:
        return self.on_record and family in self.unclaimed


def family_of(id: str) -> str:
    return id.rpartition(".")[0]


def number_of(id: str) -> int:
    return int(id.rpartition(".")[2])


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
