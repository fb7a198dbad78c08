"""The life of an effect: its statuses, and every move between them.

A side effect is never repeated, or called done, on a guess. So an effect is STARTED in the log
before it runs, and it is COMPLETED or FAILED only on the word of that run, of its reconcile read or
of a person.

If the run's end is not known, because it timed out or its process died, the effect is UNCERTAIN.
From there it starts again only if it is idempotent. Otherwise its reconcile read is asked, or it
becomes CONFIRMING, which means that a person is. CLEARED says that it is safe to start again: it
never ran, the read found no trace of it, or the person said so. A run that reports late still
settles the effect, from any of these. A new effect that may already have run, for example in a part
of the log that is lost, begins as UNCERTAIN.

A result is final, but for two cases. A retry of the turn takes back the failure that ended it. And
a replay asks a person if what is on record cannot be used, such as a result of the wrong type.

Four facts about the latest run go with the status, and are moved here too. `running` says that it
is under way in this process, and `may_still_land` that it could yet take place although no one
waits for it. `ambiguous_failures` counts the runs that were cut off, and `resolved_at` is when a
person last let it run. `rules.effects` reads them to choose the next move.
"""

from __future__ import annotations

from enum import StrEnum

from tenure.kernel import events as e
from tenure.kernel.errors import InternalError
from tenure.kernel.model import CLEARED, COMPLETED, CONFIRMING, FAILED, STARTED, UNCERTAIN, Call

NEW = "new"
"""The status of an effect before its first event."""


class Trigger(StrEnum):
    """What moves an effect: one of its events, or a retry that takes its failure back."""

    START = "start"
    COMPLETE = "complete"
    FAIL = "fail"
    LOSE_TRACK = "lose track"
    ASK = "ask"
    CLEAR = "clear"
    SAFE_RETRY = "safe retry"
    UNSAFE_RETRY = "unsafe retry"


START, COMPLETE, FAIL, LOSE_TRACK, ASK, CLEAR, SAFE_RETRY, UNSAFE_RETRY = Trigger

MOVES: dict[str, dict[Trigger, str]] = {
    NEW: {START: STARTED, LOSE_TRACK: UNCERTAIN},
    STARTED: {
        COMPLETE: COMPLETED,
        FAIL: FAILED,
        CLEAR: CLEARED,
        LOSE_TRACK: UNCERTAIN,
        ASK: CONFIRMING,
    },
    UNCERTAIN: {
        COMPLETE: COMPLETED,
        FAIL: FAILED,
        CLEAR: CLEARED,
        LOSE_TRACK: UNCERTAIN,
        ASK: CONFIRMING,
        START: STARTED,
    },
    CONFIRMING: {
        COMPLETE: COMPLETED,
        FAIL: FAILED,
        CLEAR: CLEARED,
        LOSE_TRACK: CONFIRMING,  # The question stays open when the run ends with no result.
    },
    CLEARED: {
        COMPLETE: COMPLETED,
        FAIL: FAILED,
        CLEAR: CLEARED,
        LOSE_TRACK: CLEARED,  # And a person's answer stands.
        ASK: CONFIRMING,
        START: STARTED,
    },
    COMPLETED: {ASK: CONFIRMING},
    FAILED: {ASK: CONFIRMING, SAFE_RETRY: CLEARED, UNSAFE_RETRY: UNCERTAIN},
}


def after_event(effect: Call, data: e.EventData) -> Call:
    """The effect after its latest event, whose seq is already in `effect.changed`."""
    match data:
        case e.ItemStarted(run=run, cost=cost):
            started = _move(effect, START)._replace(paid=cost or effect.paid)
            return started._replace(run=run, running=True, may_still_land=False)
        case e.ItemCompleted():
            return _move(effect, COMPLETE)._replace(running=False)
        case e.ItemFailed(refund=refund):
            return _move(effect, FAIL)._replace(running=False, paid=None if refund else effect.paid)
        case e.ItemUncertain():
            return _move(effect, LOSE_TRACK)._replace(
                running=data.running,
                may_still_land=effect.may_still_land or data.may_still_land,
                ambiguous_failures=effect.ambiguous_failures + bool(data.cut_off),
            )
        case e.ItemNeedsConfirmation():
            return _move(effect, ASK)
        case e.ItemCleared(refund=refund):
            cleared = _move(effect, CLEAR)
            cleared = cleared._replace(ambiguous_failures=0, paid=None if refund else effect.paid)
            # A person's word does not stop a run that is still under way: the next waits for it.
            if data.answer:
                return cleared._replace(resolved_at=effect.changed)
            return cleared._replace(running=False)
    raise InternalError(f"{data.TYPE} is not an event of an effect.")


def after_retry(effect: Call) -> Call:
    """A failed effect that is to be tried again. An error may hide a call that went through."""
    safe = effect.outcome.safe
    return _move(effect, SAFE_RETRY if safe else UNSAFE_RETRY)._replace(may_still_land=not safe)


def _move(effect: Call, trigger: Trigger) -> Call:
    status = MOVES[effect.status].get(trigger)
    if status is None:
        raise InternalError(f"Effect {effect.name!r} is {effect.status}, and cannot {trigger}.")
    return effect._replace(status=status)
