"""Which recorded failures are taken back for a turn's retry, and for a step's next try."""

from __future__ import annotations

from collections.abc import Iterable

from tenure.kernel.effect_states import after_retry
from tenure.kernel.events import Payload
from tenure.kernel.model import (
    ACTING,
    CLEARED,
    COMPLETED,
    EFFECT,
    FAILED,
    STEP,
    TIMER,
    Call,
)


def reopen(calls: dict[str, Call], marks: dict[str, Payload], causes: Iterable[str]) -> list[str]:
    """Takes back the failures and timers in `causes`, and the cancels that they led to.

    A failed call takes with it the calls inside it that made it fail. All else stays on record.
    Returns the calls that no longer count as abandoned.
    """
    left, reopened = list(causes), set()
    while left:
        call = calls.get(left.pop())
        if call is None or call.id in reopened:
            continue
        if call.kind == TIMER:
            del calls[call.id]
        elif call.status == FAILED and not call.outcome.took_place:
            left += _causes_of(call, calls)
            is_effect = call.kind == EFFECT
            calls[call.id] = after_retry(call) if is_effect else call._replace(status=CLEARED)
        else:
            continue
        reopened.add(call.id)
    revived = []
    for id, mark in list(marks.items()) if reopened else ():
        if mark.get("joins", id) in reopened:
            mark = marks[id] = without(without(mark, "place"), "skipped")
        if mark.get("abandoned") in reopened:
            marks[id] = without(mark, "abandoned")
            revived.append(id)
    return revived


def late_failures(calls: Iterable[Call]) -> list[str]:
    """The failures and fired timers after which the agent started no effect, child or message.

    A failure that a lookalike followed with success stays, or the next would get that result.
    """
    calls = list(calls)
    succeeded = {
        _lookalikes(call): call.changed
        for call in sorted(calls, key=lambda call: call.changed)
        if call.status == COMPLETED and call.kind != TIMER
    }
    last_effect = max((call.seq for call in calls if call.kind in ACTING), default=0)
    return [
        call.id
        for call in calls
        if call.changed > max(last_effect, succeeded.get(_lookalikes(call), 0))
        and (call.status == FAILED or call.kind == TIMER)
    ]


def _lookalikes(call: Call) -> tuple[str, str]:
    """What the calls that one task made alike have in common. Stored format 1 names no task."""
    return (call.id, "") if call.task is None else (call.id.rpartition(".")[0], call.task)


def unnamed_causes(calls: list[Call]) -> list[str]:
    """What to take back after a failure in stored format 1, which does not name its causes."""
    steps = [call.id for call in calls if call.kind == STEP and call.status == FAILED]
    return steps + late_failures(calls)


def without(mark: Payload, name: str) -> Payload:
    """A copy of a call's mark, less one of its facts."""
    return {key: value for key, value in mark.items() if key != name}


def _causes_of(call: Call, calls: dict[str, Call]) -> list[str]:
    if call.task is not None or call.outcome.causes is not None:
        return call.outcome.causes or []
    return unnamed_causes([each for each in calls.values() if each.parent == call.id])
