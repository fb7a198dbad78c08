"""Matches a replay's calls to their records: by parent, name and data, and then by task."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial

from msgspec import UNSET

from tenure.kernel.events import Json
from tenure.kernel.model import APPROVAL, EFFECT, SLEEP
from tenure.turn import internals
from tenure.turn.activity import Activity
from tenure.turn.frames import UNKNOWN, BaseCall, CallIds, Frame, number_of
from tenure.turn.internals import Task
from tenure.turn.replay.lookalikes import is_opaque, same
from tenure.values.data import identity_of

ARGUMENTS_SHOWN_MAX = 16 * 1024


class CallKey(str):
    """A key that names a call across replays, but does not say whether two calls are the same.

    A model gives each of its tool calls a new id, also when it repeats one. So with such a key,
    the arguments decide what is the same.
    """


class Ambiguous(Exception):
    """Lookalike effects cannot be told apart."""


def claim(
    ids: CallIds,
    call: BaseCall,
    pass_over: Callable[[str], None],
    askings_of: Callable[[str], list[str]],
) -> str | None:
    """The call's id in a frame that has calls on record, or None while a record of another task
    could turn out to be its own. `pass_over` is told of each record that no call will claim.

    Of the times that an approval was asked, only the latest counts. If that showed another preview,
    as it does after a rollback, this call is a new one.
    """
    found = _find(ids, call, pass_over)
    if found and call.kind == APPROVAL:
        askings = askings_of(found)
        alike = [id for id in askings if id.startswith(call.family)]
        for id in alike:
            ids.take(id)
        found = askings[0] if askings[0] in alike else _next_free(ids, call, pass_over)
    if found:
        ids.take(found)
        ids.latest[call.family, call.task] = number_of(found)
    return found


def _find(ids: CallIds, call: BaseCall, pass_over: Callable[[str], None]) -> str | None:
    by_task = ids.unclaimed.get(call.family)
    if by_task and _follows_format_1(ids, call, next(iter(next(iter(by_task.values()))))):
        return _next_free(ids, call, pass_over)
    if by_task and call.task not in by_task and (call.family, call.task) not in ids.decided:
        if call.spec.key is UNSET or len(by_task) > 1:
            return None
        [recorded] = by_task
        call.move_to(recorded)
        return next(iter(by_task[recorded]))
    if by_task and call.task in by_task:
        ids.decided.add((call.family, call.task))
        return next(iter(by_task[call.task]))
    if call.kind == SLEEP and (id := _sleep_of_other_length(ids, call)):
        return id
    return _next_free(ids, call, pass_over)


def _follows_format_1(ids: CallIds, call: BaseCall, id: str) -> bool:
    """Whether a lookalike that names no task had ended before the call `id`, and is unclaimed."""
    earlier, later = ids.record.calls.get(ids.peek(call.family)), ids.record.calls.get(id)
    if not (earlier and later) or earlier.task is not None or earlier.id in ids.taken:
        return False
    is_superseded = call.parent.retrying and ids.record.superseded(earlier.id)
    return earlier.finished and earlier.changed < later.seq and not is_superseded


def _next_free(ids: CallIds, call: BaseCall, pass_over: Callable[[str], None]) -> str:
    """A task's lookalikes are matched in the order of their numbers, so those must rise."""
    record, latest = ids.record, ids.latest.get((call.family, call.task), -1)
    while True:
        id = ids.next_number(call.family)
        if id not in record.calls and number_of(id) < latest:
            continue
        if call.parent.retrying and record.superseded(id):
            pass_over(id)
        elif record.task_of(id) is None and id not in ids.taken:
            return id


def match_moved(
    calls: list[BaseCall], waiting: Collection[str], delayed: Collection[str], certain: bool
) -> None:
    """Pairs lookalikes with the records that their own tasks have not claimed.

    A deploy can move a task, and tasks made from a set start in another order in each process.
    Calls that are all data are interchangeable. For others, the tasks that are `waiting` for
    something else may still claim theirs, and so may any unless it is `certain` that none is
    in its own code. A task that is `delayed` by a new call may also still start others.
    """
    first, frame, ids = calls[0], calls[0].parent, calls[0].parent.ids
    assert ids

    def may_yet_start(task: str) -> bool:
        return not frame.has_spawned(task) and any(_inside(each, task) for each in delayed)

    def may_be_renamed(task: str) -> bool:
        return frame.attempt.is_other_code and not frame.has_spawned(task)

    by_task = {call.task: call for call in calls}
    asking = sorted(by_task, key=_position)
    moved = [
        task
        for task in sorted(ids.unclaimed.get(first.family, ()), key=_position)
        if not frame.has_spawned(task)
        or any(map(partial(_inside, task), asking))
        or (first.has_data and not (is_opaque(first.given) and task in waiting))
    ]
    if any(is_opaque(call.given) for call in calls):
        moved = [task for task in moved if not may_yet_start(task)]
        if moved and first.kind == EFFECT and not (certain or may_be_renamed(moved[0])):
            ids.borrowed.setdefault(first.family, []).append(first.given)
        certain |= first.has_data
        if moved and first.kind == EFFECT and not (certain and len(moved) == len(asking) == 1):
            raise Ambiguous
        moved = moved if certain else []
    for task, recorded in zip(asking, moved, strict=False):
        by_task[task].move_to(recorded)
    ids.decided.update((first.family, call.task) for call in calls)


def delayed_in(frame: Frame, open_calls: Iterable[BaseCall]) -> set[str]:
    """The frame's tasks that wait for a call which the first run had not made at that point."""
    return {
        call.task
        for call in open_calls
        if call.parent is frame and call.id and not call.finished
        if not call.record or frame.attempt.record.is_ahead(call.record)
    }


def lookalikes_come_after(call: BaseCall, seq: int) -> bool:
    """Whether an opaque call has lookalikes in tasks that have not started, all after `seq`."""
    frame, ids = call.parent, call.parent.ids
    assert ids
    firsts = [
        ids.record.calls.get(next(iter(of_task)))
        for task, of_task in ids.unclaimed.get(call.family, {}).items()
        if not frame.has_spawned(task)
    ]
    are_later = all(each is None or each.seq > seq for each in firsts)
    return bool(firsts) and are_later and is_opaque(call.given)


def owners_of_lookalikes(calls: Iterable[BaseCall]) -> set[Task]:
    """The tasks whose records `match_moved` could give to these calls by mistake, or fail over."""
    frames = {
        call.family: call.parent
        for call in calls
        if (call.kind == EFFECT or call.has_data) and is_opaque(call.given)
    }
    return {
        task
        for family, frame in frames.items()
        if frame.ids
        for path in frame.ids.unclaimed.get(family, ())
        if (task := frame.task_leading_to(path))
    }


def waits_for_io(tasks: set[Task], activity: Activity) -> bool:
    """Whether one of the tasks, or one that they await, goes on with no other task's help."""
    for_others = internals.waits_for_queue, internals.waits_for_event, internals.waits_for_lock
    left, seen = list(tasks), set(tasks)
    while left:
        if activity.waits_for_the_turn(task := left.pop()):
            awaited = (activity.tasks.keys() & internals.awaited_by(task)) - seen
            left += awaited
            seen |= awaited
        elif not (task.done() or any(waits(task) for waits in for_others)):
            return True
    return False


def check_placed(ids: CallIds, call: BaseCall) -> None:
    """A task that a callback or a thread started has no place by which to tell it."""
    if UNKNOWN in call.task and is_opaque(call.given):
        others = {each for family, each in ids.decided if family == call.family} - {call.task}
        if any(UNKNOWN in task for task in others):
            raise Ambiguous
        ids.decided.add((call.family, call.task))


def may_own_a_borrowed_record(effect: BaseCall) -> bool:
    """Whether a new effect could be the one whose record a different lookalike has taken."""
    borrowers = effect.parent.ids.borrowed.get(effect.family, ()) if effect.parent.ids else ()
    return not all(same(given, effect.given) for given in borrowers)


def _sleep_of_other_length(ids: CallIds, call: BaseCall) -> str | None:
    """A sleep may be random, or last until noon. It is then known by where it is reached."""
    if not call.branch.on_record:
        return None
    if sleeps := ids.sleeps.get(call.task):
        id = next(iter(sleeps))
        return id if ids.record.calls[id].spec.site == call.spec.site else None
    untasked = ids.sleeps.get(None)
    exact = ids.peek(call.family)
    return next(iter(untasked)) if untasked and exact not in untasked else None


def arguments_of(fn: Callable[..., object], args: tuple[object, ...]) -> Json:
    """The data that a call is given, counting what `functools.partial` has bound."""
    if isinstance(fn, partial):
        args = _with_bound(fn, args)
    return identity_of(list(args)) if args else []


def identified_by(fn: Callable[..., object], args: tuple[object, ...], key: object) -> object:
    """The value that a step's or an effect's identity is the data of."""
    if key is not None:
        return {"key": key}
    return _with_bound(fn, args) if isinstance(fn, partial) else args


def _with_bound(fn: partial[object], args: tuple[object, ...]) -> tuple[object, ...]:
    return (*fn.args, *args, fn.keywords) if fn.keywords else (*fn.args, *args)


def _position(task: str) -> list[int]:
    return [int(part.partition("/")[0].rstrip("!~")) for part in task.split("#")[1:]]


def _inside(outer: str, inner: str) -> bool:
    return inner.startswith((f"{outer}/", f"{outer}!"))


def as_shown(arguments: Json) -> Json:
    """Arguments as a call's record has them: cut short if they are large."""
    shown = repr(arguments)
    return arguments if len(shown) <= ARGUMENTS_SHOWN_MAX else f"{shown[:2000]} …"
