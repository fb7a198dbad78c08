"""Which record is this call? Its parent, name and data say, and among lookalikes, its task."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import TYPE_CHECKING

from tenure.kernel.events import Json
from tenure.kernel.model import EFFECT, SLEEP, TIMER
from tenure.turn.frames import UNKNOWN, Branch, Frame
from tenure.turn.replay.record import Record
from tenure.values.data import identity_of

if TYPE_CHECKING:
    from tenure.turn.calls.open_call import OpenCall


class CallKey(str):
    """A key that names a call across replays, but does not say whether two calls are the same.

    A model gives each of its tool calls a new id, also when it repeats one. So with such a key,
    the arguments decide what is the same.
    """


class Ambiguous(Exception):
    """Lookalike effects cannot be told apart."""


class Ids:
    """Gives out the ids of the calls that one frame makes.

    Lookalikes form a *family*, and an id is the family and a number. A call takes the next id on
    record that its own task took before. Ids in stored format 1 name no task, and go in order.
    """

    def __init__(self, record: Record, parent: str | None) -> None:
        self._record = record
        self.taken: set[str] = set()
        self._next: dict[str, int] = {}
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
    def _tasks(self) -> set[tuple[str, str]]:
        """Families, each with a task whose calls in it need no more deciding."""
        return set()

    def _index(self, record: Record, parent: str | None) -> None:
        self._unclaimed: dict[str, dict[str, OrderedDict[str, None]]] = {}
        self._sleeps: dict[str | None, OrderedDict[str, None]] = {}
        for id in sorted(record.children.get(parent, ()), key=_number):
            call, task = record.calls.get(id), record.task_of(id)
            if task is not None and not (call and call.kind == TIMER):
                by_task = self._unclaimed.setdefault(_family(id), {})
                by_task.setdefault(task, OrderedDict())[id] = None
        for id in record.children.get(parent, ()):
            if (call := record.calls.get(id)) and call.kind == SLEEP:
                self._sleeps.setdefault(call.task, OrderedDict())[id] = None

    def claim(self, call: OpenCall) -> str | None:
        """The call's id, or None while a record of another task could turn out to be its own."""
        if not self.on_record:
            self.taken.add(id := self.next_number(call.family))
            return id
        if found := self._find(call):
            self._take(found)
        return found

    def _find(self, call: OpenCall) -> str | None:
        by_task = self._unclaimed.get(call.family)
        if by_task and call.task not in by_task and (call.family, call.task) not in self._tasks:
            if "key" not in call.about or len(by_task) > 1:
                return None
            [recorded] = by_task
            call.move_to(recorded)
            return next(iter(by_task[recorded]))
        if by_task and call.task in by_task:
            self._tasks.add((call.family, call.task))
            return next(iter(by_task[call.task]))
        if call.kind == SLEEP and (id := self._sleep_of_other_length(call)):
            return id
        return self._next_free(call)

    def _next_free(self, call: OpenCall) -> str:
        record, replay = self._record, call.attempt.delivery.replaying()
        while True:
            id = self.next_number(call.family)
            if call.parent.retrying and record.superseded(id):
                replay.claim(id)
                replay.claim_inside(id)
            elif record.task_of(id) is None and id not in self.taken:
                return id

    def next_number(self, family: str) -> str:
        number = self._next.get(family, 0)
        self._next[family] = number + 1
        return f"{family}.{number}"

    def _take(self, id: str) -> None:
        self.taken.add(id)
        if by_task := self._unclaimed.get(_family(id)):
            task = str(self._record.task_of(id))
            by_task.get(task, OrderedDict()).pop(id, None)
            if task in by_task and not by_task[task]:
                del by_task[task]
            if not by_task:
                del self._unclaimed[_family(id)]
        if self._sleeps and (call := self._record.calls.get(id)):
            self._sleeps.get(call.task, OrderedDict()).pop(id, None)

    def awaits_claim(self, family: str) -> bool:
        return self.on_record and family in self._unclaimed

    def match_moved(self, calls: list[OpenCall], waiting: Collection[str], certain: bool) -> None:
        """Pairs lookalikes with the records that their own tasks have not claimed.

        A deploy can move a task, and tasks made from a set start in another order in each process.
        Calls that are all data are interchangeable. For others, the tasks that are `waiting` for
        something else may still claim theirs, and so may any unless it is `certain` that none is
        in its own code.
        """
        first, frame = calls[0], calls[0].parent
        by_task = {call.task: call for call in calls}
        asking = sorted(by_task, key=_position)
        moved = [
            task
            for task in sorted(self._unclaimed.get(first.family, ()), key=_position)
            if not frame.has_spawned(task)
            or any(map(partial(_inside, task), asking))
            or (first.has_data and not (first.opaque and task in waiting))
        ]
        if moved and any(call.opaque for call in calls):
            certain |= first.has_data
            if first.kind == EFFECT and not (certain and len(moved) == len(asking) == 1):
                raise Ambiguous
            moved = moved if certain else []
        for task, recorded in zip(asking, moved, strict=False):
            by_task[task].move_to(recorded)
        self._tasks.update((first.family, call.task) for call in calls)

    def check_placed(self, call: OpenCall) -> None:
        """A task that a callback or a thread started has no place by which to tell it."""
        if UNKNOWN in call.task and call.opaque:
            others = {each for family, each in self._tasks if family == call.family} - {call.task}
            if any(UNKNOWN in task for task in others):
                raise Ambiguous
            self._tasks.add((call.family, call.task))

    def _sleep_of_other_length(self, call: OpenCall) -> str | None:
        """A sleep may be random, or last until noon. It is then known by where it is reached."""
        if not call.branch.on_record:
            return None
        if sleeps := self._sleeps.get(call.task):
            id = next(iter(sleeps))
            return id if self._record.calls[id].about.get("site") == call.about["site"] else None
        untasked = self._sleeps.get(None)
        exact = f"{call.family}.{self._next.get(call.family, 0)}"
        return next(iter(untasked)) if untasked and exact not in untasked else None


def arguments_of(fn: Callable[..., object], args: tuple[object, ...]) -> Json:
    """The data that a call is given, counting what `functools.partial` has bound."""
    if isinstance(fn, partial):
        args = (*fn.args, *args, fn.keywords) if fn.keywords else (*fn.args, *args)
    return identity_of(list(args)) if args else []


def _family(id: str) -> str:
    return id.rpartition(".")[0]


def _number(id: str) -> int:
    return int(id.rpartition(".")[2])


def _position(task: str) -> list[int]:
    return [int(part.partition("/")[0].rstrip("!~")) for part in task.split("#")[1:]]


def _inside(outer: str, inner: str) -> bool:
    return inner.startswith((f"{outer}/", f"{outer}!"))
