"""Folds the events of recorded calls into a session's record, which a replay reads."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

from tenure.kernel import effect_states, reopening
from tenure.kernel import events as e
from tenure.kernel.effect_states import NEW
from tenure.kernel.events import Amounts, Event, Json, Payload
from tenure.kernel.model import (
    CHILD,
    CLEANUP,
    CLEARED,
    COMPLETED,
    EFFECT,
    FAILED,
    ITEMS,
    QUESTION,
    RECEIVE,
    SLEEP,
    SPEND,
    STARTED,
    STEERING,
    STEP,
    TIMER,
    Call,
    SessionState,
    TurnRecord,
)

SPENT_NAMES_MAX = 1024

D = TypeVar("D", bound=e.EventData)
Fold: TypeAlias = Callable[[SessionState, Event, D], None]

FOLDS: dict[type[e.EventData], Fold[Any]] = {}
"""What each type of event does to a session. `evolve` adds those that are not about calls."""

_REPEATABLE = (STEP, STEERING, SLEEP, TIMER, CLEANUP)


def folds(*kinds: type[D]) -> Callable[[Fold[D]], Fold[D]]:
    """Makes a function the fold of these types."""

    def register(fold: Fold[D]) -> Fold[D]:
        FOLDS.update(dict.fromkeys(kinds, fold))
        return fold

    return register


def forget(session: SessionState) -> None:
    """Drops the record of a turn that will never replay. Its unsettled effects stay listed.

    So does one that is still running, although a person has resolved it.
    """
    calls = session.calls.items()
    session.calls = {
        id: call for id, call in calls if call.kind == EFFECT and (call.unsettled or call.running)
    }


def forget_attempt(session: SessionState, turn: TurnRecord) -> None:
    """Drops the steps, empty reads and clocks that a held attempt added on its wrong path.

    Code that fits may make the same call later, and must not get a result from before its time.
    """
    own = [call for call in session.calls.values() if call.scope == turn.scope]
    gone = {
        call.id
        for call in own
        if call.seq > turn.attempt and call.kind in _REPEATABLE and not call.outcome.input_ids
        if not call.spec.detached
    }
    gone -= {id for call in own if call.id not in gone for id in call.spec.inside}
    for id in gone:
        del session.calls[id]
        session.timers.discard(id)
        turn.deadlines.pop(id, None)
    turn.marks = {id: mark for id, mark in turn.marks.items() if mark.get("joins", id) not in gone}


def inherit(session: SessionState, turn: TurnRecord, failed: TurnRecord) -> None:
    """Hands a failed turn's record to its retry, less what ended it and its running timers."""
    turn.marks, turn.clock_reads = failed.marks, failed.clock_reads
    calls = [call for call in session.calls.values() if call.scope == turn.scope]
    turn.inherited_from = (failed.inherited_from or failed.app_version) if calls else None
    causes = reopening.unnamed_causes(calls) if failed.causes is None else failed.causes
    timers = [call.id for call in calls if call.kind == TIMER and not call.finished]
    reopening.reopen(session.calls, turn.marks, causes + timers)
    for call in calls:
        if call.kind != TIMER and "abandoned" not in turn.marks.get(call.id, ()):
            _restart_clock(session, call)


def adjust(budget: Amounts, amounts: Amounts, sign: int) -> None:
    """Adds to a budget or takes from it. It rounds, so that three payments of 0.1 use up 0.3."""
    for name in budget.keys() & amounts.keys():
        budget[name] = round(budget[name] + sign * amounts[name], 9)


def unread_signal(seq: int, id: str, name: str, value: Json) -> Payload:
    """An entry of `SessionState.signals`."""
    return {"seq": seq, "id": id, "name": name, "value": value}


def _charge(session: SessionState, call: Call, amounts: Amounts | None, sign: int) -> None:
    if amounts:
        adjust(session.budget, amounts, sign)
        turn = session.turn or session.failed
        if turn and turn.scope == call.scope:
            adjust(turn.budget, amounts, sign)
        if not call.spec.for_session:  # A sub-agent reports all that it used when it ends.
            is_own = session.turn and session.turn.scope == call.scope
            _count(session, session.turn if is_own else None, amounts, -sign)


def turn_of(session: SessionState, call_id: str) -> TurnRecord | None:
    """The open turn, if this is one of its calls."""
    turn, call = session.turn, session.calls.get(call_id)
    return turn if turn and call and call.scope == turn.scope else None


def _count(session: SessionState, turn: TurnRecord | None, amounts: Amounts, sign: int) -> None:
    for spent in (session.spent, turn.spent) if turn else (session.spent,):
        for name, amount in amounts.items():
            if name in spent or len(spent) < SPENT_NAMES_MAX:
                spent[name] = round(spent.get(name, 0) + sign * amount, 9)
                if spent[name] <= 0:
                    del spent[name]


@folds(e.ChildSpent)
def _child_spent(session: SessionState, event: Event, data: e.ChildSpent) -> None:
    _count(session, turn_of(session, data.call), data.amounts, +1)


def _call(session: SessionState, event: Event, data: e.EventData, status: str = NEW) -> Call:
    """The event's call after it. An effect goes by its table, and any other call gets `status`."""
    outcome = data if isinstance(data, e.CallOutcome) else e.CallOutcome.from_json(event.payload)
    seq, time = event.seq, event.time
    if call := session.calls.get(outcome.call):
        status = call.status if call.kind == EFFECT else status
        call = call._replace(status=status, outcome=outcome, changed=seq, at=time)
    else:
        assert session.turn
        assert isinstance(data, e.CallSpec), "a call's first event says what it is"
        status = NEW if data.kind == EFFECT else status
        scope = session.turn.scope
        call = Call(data.call, data.kind, status, scope, seq, data, outcome, seq, at=time)
    return effect_states.after_event(call, data) if call.kind == EFFECT else call


def _put(session: SessionState, call: Call) -> None:
    """Stores a call other than a step, and wakes its turn if the turn can go on."""
    if call.running:
        session.running[call.id] = None
    else:
        session.running.pop(call.id, None)
    turn = session.turn or session.failed
    if call.unsettled or call.running or (turn and turn.scope == call.scope):
        session.calls[call.id] = call
    else:
        del session.calls[call.id]
    if turn and turn.scope == call.scope and not call.blocks:
        if call.status == CLEARED and call.id in turn.waiting_effects:
            return
        turn.changed, turn.idle = call.changed, False


def _open_question(session: SessionState, call: Call, id: str, question: Payload) -> None:
    row = {"call": call.id, "name": call.name, "requested_at": call.at} | question
    session.questions[id] = session.rows[ITEMS, id] = row
    _put(session, call._replace(pending=id))


def _close_question(session: SessionState, call: Call) -> Call:
    """Stops the call's clock, and closes its question if it has one."""
    session.timers.discard(call.id)
    session.receivers.pop(call.id, None)
    if call.pending is None:
        return call
    answer = {"answer": call.outcome.answer or "closed", "ended": call.changed}
    session.rows[ITEMS, call.pending] = session.questions.pop(call.pending) | answer
    return call._replace(pending=None)


@folds(e.ItemStarted)
def _started(session: SessionState, event: Event, data: e.ItemStarted) -> None:
    call = _call(session, event, data, STARTED)
    if call.kind == STEP:
        session.calls[call.id] = call
        return
    if call.kind == RECEIVE:  # One that is opened again has a new deadline.
        call, session.receivers[call.id] = call._replace(spec=data), call.name
    if call.kind == EFFECT:
        _charge(session, call, data.cost, -1)
    elif call.spec.due is not None:
        session.timers.add(call.id, call.spec.due)
        if call.kind == TIMER and session.turn:
            session.turn.deadlines[call.spec.shares or call.id] = call.spec.due
    elif call.cancelling:
        call = call._replace(cancelling=False)
    _put(session, call)


@folds(e.ItemCompleted, e.ItemFailed)
def _finished(session: SessionState, event: Event, data: e.CallOutcome) -> None:
    status = COMPLETED if type(data) is e.ItemCompleted else FAILED
    turn, id, seq = session.turn or session.failed, data.call, event.seq
    if turn and data.kind != SPEND:  # Each attempt pays for its time anew, however far it gets.
        turn.deaths = 0
    if turn and data.kind == STEP and id not in session.calls:  # The commonest event by far.
        session.calls[id] = Call(id, STEP, status, turn.scope, seq, data, data, seq, at=event.time)
        return
    call = _call(session, event, data, status)
    if call.kind == STEP:
        session.calls[id] = call
        return
    if call.kind == SPEND:
        _charge(session, call, call.spec.amounts, -1)
    elif call.kind == CHILD and status == FAILED:
        _note_settlement(session, event, call)
    elif data.signal:
        session.signals[:] = (each for each in session.signals if each["seq"] != data.signal["seq"])
    _charge(session, call, data.refund, +1)
    _put(session, _close_question(session, call))


@folds(e.ItemUncertain)
def _uncertain(session: SessionState, event: Event, data: e.ItemUncertain) -> None:
    _put(session, _call(session, event, data))


@folds(e.ItemNeedsConfirmation)
def _needs_confirmation(session: SessionState, event: Event, data: e.ItemNeedsConfirmation) -> None:
    call = _call(session, event, data)
    question = {
        "kind": "confirmation",
        "preview": call.spec.arguments,
        "reason": data.reason,
        "action_id": call.spec.action_id,
    }
    _open_question(session, call, data.id, question)


@folds(e.ItemCleared)
def _cleared(session: SessionState, event: Event, data: e.ItemCleared) -> None:
    if (held := session.calls.get(data.call)) and (signal := held.outcome.signal):
        unread = unread_signal(signal["seq"], signal["id"], held.name, held.outcome.value)
        insort(session.signals, unread, key=itemgetter("seq"))
    call = _call(session, event, data, CLEARED)
    if call.kind == CHILD:
        _note_settlement(session, event, call)
    _charge(session, call, data.refund, +1)
    _put(session, _close_question(session, call))


@folds(e.ApprovalRequested)
def _approval_requested(session: SessionState, event: Event, data: e.ApprovalRequested) -> None:
    call = _call(session, event, data, STARTED)
    question = {"preview": data.preview, "expires_at": data.expires_at, "editable": data.editable}
    question |= _present(reason=data.reason, to=data.to, consent=data.consent)
    if data.expires_at is not None:
        session.timers.add(call.id, data.expires_at)
    _open_question(session, call, data.id, question | {"kind": "approval"})


@folds(e.QuestionAsked)
def _question_asked(session: SessionState, event: Event, data: e.QuestionAsked) -> None:
    call = _call(session, event, data, STARTED)._replace(spec=data)
    question = {"kind": QUESTION, "preview": data.preview, "schema": data.schema}
    question |= _present(expires_at=data.due, reason=data.misfit, to=data.to)
    _restart_clock(session, call)
    _open_question(session, call, data.id, question)


@folds(e.QuestionExpired)
def _question_expired(session: SessionState, event: Event, data: e.QuestionExpired) -> None:
    _put(session, _close_question(session, _call(session, event, data, FAILED)))


@folds(e.QuestionAnswered)
@folds(e.ApprovalGranted, e.ApprovalDenied, e.ApprovalDeniedHeadless, e.ApprovalExpired)
def _answered(session: SessionState, event: Event, data: e.CallEvent) -> None:
    _put(session, _close_question(session, _call(session, event, data, COMPLETED)))
    if session.turn:
        session.turn.deaths = 0


@folds(e.ApprovalCancelled, e.QuestionCancelled)
def _withdrawn(session: SessionState, event: Event, data: e.CallEvent) -> None:
    _put(session, _close_question(session, _call(session, event, data, CLEARED)))


@folds(e.ItemAbandoned)
def _abandoned(session: SessionState, event: Event, data: e.ItemAbandoned) -> None:
    session.timers.discard(data.call)
    if data.kind == TIMER:
        session.calls.pop(data.call, None)
    else:
        _mark(session, data.call, _whereabouts(data) | {"abandoned": data.after})


@folds(e.ItemJoined)
def _joined(session: SessionState, event: Event, data: e.ItemJoined) -> None:
    assert session.turn
    id, marks = data.call, session.turn.marks
    if data.joins == id:
        marks[id] = reopening.without(marks.get(id, {}), "abandoned")
    else:
        _mark(session, id, _whereabouts(data) | {"joins": data.joins})
    _restart_clock(session, session.calls.get(data.joins))


@folds(e.ItemReopened)
def _reopened(session: SessionState, event: Event, data: e.ItemReopened) -> None:
    assert session.turn
    for id in reopening.reopen(session.calls, session.turn.marks, data.calls):
        _restart_clock(session, session.calls.get(id))


@folds(e.TurnReordered)
def _reordered(session: SessionState, event: Event, data: e.TurnReordered) -> None:
    for id, facts in data.moves.items():
        _mark(session, id, facts)


@folds(e.ClockRead)
def _clock_read(session: SessionState, event: Event, data: e.ClockRead) -> None:
    assert session.turn
    session.turn.clock_reads.update(data.reads)


def _mark(session: SessionState, id: str, facts: Payload) -> None:
    assert session.turn
    session.turn.marks[id] = session.turn.marks.get(id, {}) | facts


def _note_settlement(session: SessionState, event: Event, child: Call) -> None:
    """The child may be started again, and the message that ended this run must not end that one."""
    if (turn := session.turn or session.failed) and event.request:
        mark = turn.marks.get(child.id, {})
        turn.marks[child.id] = mark | {"settled_by": [*mark.get("settled_by", ()), event.request]}


def _whereabouts(data: e.ItemAbandoned | e.ItemJoined) -> Payload:
    return _present(task=data.task, inside=data.inside or None)


def _present(**fields: object) -> Payload:
    return {name: value for name, value in fields.items() if value is not None}


def _restart_clock(session: SessionState, call: Call | None) -> None:
    if call and call.status == STARTED and call.spec.due is not None:
        session.timers.add(call.id, call.spec.due)
