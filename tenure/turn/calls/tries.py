"""One run of a step's or an effect's function, with the text and the state that it changes."""

from __future__ import annotations

from tenure.kernel.events import Payload
from tenure.turn.attempt import Attempt
from tenure.turn.calls.open_call import OpenCall
from tenure.turn.frames import Frame
from tenure.turn.replay.causes import causes_of
from tenure.values import exceptions

VALUE = "__recorded_value__"
"""The attribute of an exception that is recorded as its failed call's value, for later turns."""


def prepare(call: OpenCall, *, retrying: bool = False) -> Frame:
    """A frame for the call's next run. What earlier runs recorded inside it is replayed."""
    attempt, outer = call.attempt, call.parent
    if call.frame:
        attempt.delivery.leave(call.frame)
    retrying = retrying or outer.retrying
    frame = Frame(attempt, call.target, call, outer.action_id, outer.cut, retrying, outer.rejoined)
    call.frame = frame
    if call.target != call.id:
        frame.rejoined = attempt.record.abandoned_after(call.target)
    if call.target in attempt.record.children:
        attempt.delivery.enter(frame)
    return frame


def begin(attempt: Attempt, frame: Frame) -> None:
    if attempt.emitter.in_use:
        attempt.emitter.retract(frame)
    if attempt.state:
        attempt.state.begin(frame)


def discard(attempt: Attempt, frame: Frame) -> None:
    """The run was cut off or is to be tried again, so its changes to the state do not count."""
    attempt.emitter.forget(frame)
    if attempt.state:
        attempt.state.discard(frame)


def finish(attempt: Attempt, frame: Frame) -> Payload:
    """The run's changes to the state, to be recorded with its outcome."""
    state = attempt.state
    if state and (edits := state.finish(frame)):
        assert frame.call
        parent = frame.call.parent
        (parent.ids or attempt.delivery.enter(parent)).writers[frame.id] = frame
        return {"state": edits}
    if state:
        state.apply([], pending=frame, into=None)
    return {}


def failure(attempt: Attempt, frame: Frame, error: BaseException) -> Payload:
    causes = causes_of(error, attempt.timers.fired_in)
    inside = [id for id in causes if id in attempt.record.children.get(frame.id, ())]
    outcome = {"error": exceptions.record(error)} | ({"causes": inside} if inside else {})
    return outcome | {"value": value} if (value := vars(error).pop(VALUE, None)) else outcome
