"""Folds the events of recorded calls into a session's record, which a replay reads."""

from __future__ import annotations

from collections.abc import Callable

from tenure.kernel import events as e
from tenure.kernel.events import Event, Payload
from tenure.kernel.model import (
    APPROVAL,
    CLEARED,
    COMPLETED,
    CONFIRMING,
    EFFECT,
    FAILED,
    ITEMS,
    SPEND,
    STARTED,
    STEP,
    TIMER,
    UNCERTAIN,
    Call,
    SessionState,
    TurnState,
)
from tenure.kernel.rules import reopening


def forget(session: SessionState) -> None:
    """Drops the record of a turn that will never replay. Its unsettled effects stay listed.

    So does one that is still running, although a person has ruled on it.
    """
    calls = session.calls.items()
    session.calls = {id: call for id, call in calls if call.unsettled or call.running}


def inherit(session: SessionState, turn: TurnState, failed: TurnState) -> None:
    """Hands a failed turn's record to its retry, less what ended it and its running timers."""
    turn.marks, turn.clock_reads = failed.marks, failed.clock_reads
    calls = [call for call in session.calls.values() if call.scope == turn.scope]
    causes = reopening.unnamed_causes(calls) if failed.causes is None else failed.causes
    timers = [call.id for call in calls if call.kind == TIMER and not call.finished]
    reopening.reopen(session.calls, turn.marks, causes + timers)
    for call in calls:
        if call.kind != TIMER and "abandoned" not in turn.marks.get(call.id, ()):
            _restart_clock(session, call)


def adjust(budget: dict[str, float], amounts: Payload, sign: int) -> None:
    """Rounds, so that three payments of 0.1 use up 0.3 exactly."""
    for name in budget.keys() & amounts.keys():
        budget[name] = round(budget[name] + sign * amounts[name], 9)


def _charge(session: SessionState, call: Call, amounts: Payload, sign: int) -> None:
    adjust(session.budget, amounts, sign)
    turn = session.turn or session.failed
    if turn and turn.scope == call.scope:
        adjust(turn.budget, amounts, sign)


def _refunded(session: SessionState, call: Call, event: Event) -> Call:
    if "refund" not in event.payload:
        return call
    _charge(session, call, event.payload["refund"], +1)
    return call._replace(paid=None)


def _call(session: SessionState, event: Event, status: str, kind: str | None = None) -> Call:
    """The event's call with its new status. The first event of a call also describes it."""
    payload = event.payload
    if call := session.calls.get(payload["call"]):
        return call._replace(status=status, outcome=payload, changed=event.seq, at=event.time)
    assert session.turn
    kind, scope, seq = kind or payload["kind"], session.turn.scope, event.seq
    return Call(payload["call"], kind, status, scope, seq, payload, payload, seq, at=event.time)


def _put(session: SessionState, call: Call) -> None:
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


def _ask(session: SessionState, call: Call, event: Event, question: Payload) -> None:
    id = event.payload["id"]
    row = {"call": call.id, "name": call.name, "requested_at": event.time} | question
    session.questions[id] = session.rows[ITEMS, id] = row
    _put(session, call._replace(pending=id))


def _close_question(session: SessionState, call: Call, event: Event) -> Call:
    session.timers.discard(call.id)
    if call.pending is None:
        return call
    answer = {"answer": event.payload.get("answer", "closed"), "ended": event.seq}
    session.rows[ITEMS, call.pending] = session.questions.pop(call.pending) | answer
    return call._replace(pending=None)


def _started(session: SessionState, event: Event) -> None:
    call = _call(session, event, STARTED)
    if call.kind == EFFECT:
        call = call._replace(run=event.payload["run"], running=True, lingers=False)
        if cost := event.payload.get("cost"):
            _charge(session, call, cost, -1)
            call = call._replace(paid=cost)
    elif call.kind == STEP:
        session.calls[call.id] = call
        return
    elif "due" in call.about:
        session.timers.add(call.id, call.about["due"])
        if call.kind == TIMER and session.turn:
            session.turn.deadlines[call.about.get("shares", call.id)] = call.about["due"]
    elif call.cancelling:
        call = call._replace(cancelling=False)
    _put(session, call)


def _finished(session: SessionState, event: Event) -> None:
    call = _call(session, event, COMPLETED if event.type == e.ITEM_COMPLETED else FAILED)
    turn = session.turn or session.failed
    if turn and call.kind != SPEND:  # Each attempt pays for its time anew, however far it gets.
        turn.deaths = 0
    if call.kind == STEP:
        session.calls[call.id] = call
        return
    call = _close_question(session, call, event)._replace(running=False)
    if call.kind == SPEND:
        _charge(session, call, call.about["amounts"], -1)
    elif call.kind == EFFECT:
        call = _refunded(session, call, event)
    _put(session, call)


def _uncertain(session: SessionState, event: Event) -> None:
    payload = event.payload
    known = session.calls.get(payload["call"])
    asked = known is not None and known.status in (CONFIRMING, CLEARED)
    call = _call(session, event, known.status if known and asked else UNCERTAIN)
    _put(
        session,
        call._replace(
            running=payload["running"],
            lingers=call.lingers or payload["lingers"],
            cutoffs=call.cutoffs + payload.get("cut_off", False),
        ),
    )


def _needs_confirmation(session: SessionState, event: Event) -> None:
    call = _call(session, event, CONFIRMING)
    question = {
        "kind": "confirmation",
        "preview": call.about["arguments"],
        "reason": event.payload["reason"],
        "action_id": call.about["action_id"],
    }
    _ask(session, call, event, question)


def _cleared(session: SessionState, event: Event) -> None:
    call = _close_question(session, _call(session, event, CLEARED), event)
    call = _refunded(session, call, event)._replace(cutoffs=0)
    # A person's word does not stop a run that is still under way: the next one waits for it.
    if "answer" in event.payload:
        _put(session, call._replace(ruled=event.seq))
    else:
        _put(session, call._replace(running=False))


def _approval_requested(session: SessionState, event: Event) -> None:
    call = _call(session, event, STARTED, APPROVAL)
    question = {name: event.payload[name] for name in ("preview", "expires_at", "editable")}
    for name in ("reason", "to", "consent"):
        if name in event.payload:
            question[name] = event.payload[name]
    if question["expires_at"] is not None:
        session.timers.add(call.id, question["expires_at"])
    _ask(session, call, event, question | {"kind": "approval"})


def _approval_answered(session: SessionState, event: Event) -> None:
    _put(session, _close_question(session, _call(session, event, COMPLETED, APPROVAL), event))
    if session.turn:
        session.turn.deaths = 0


def _approval_cancelled(session: SessionState, event: Event) -> None:
    _put(session, _close_question(session, _call(session, event, CLEARED), event))


def _mark(session: SessionState, id: str, **facts: object) -> Payload:
    assert session.turn
    mark = session.turn.marks[id] = session.turn.marks.get(id, {}) | facts
    return mark


def _abandoned(session: SessionState, event: Event) -> None:
    id = event.payload["call"]
    session.timers.discard(id)
    if event.payload["kind"] == TIMER:
        session.calls.pop(id, None)
    else:
        _mark(session, id, **_whereabouts(event), abandoned=event.payload["after"])


def _joined(session: SessionState, event: Event) -> None:
    assert session.turn
    id, target = event.payload["call"], event.payload["joins"]
    if target == id:
        session.turn.marks[id] = reopening.without(session.turn.marks.get(id, {}), "abandoned")
    else:
        _mark(session, id, **_whereabouts(event), joins=target)
    _restart_clock(session, session.calls.get(target))


def _whereabouts(event: Event) -> Payload:
    return {name: event.payload[name] for name in ("task", "inside") if name in event.payload}


def _restart_clock(session: SessionState, call: Call | None) -> None:
    if call and call.status == STARTED and "due" in call.about:
        session.timers.add(call.id, call.about["due"])


def _reopened(session: SessionState, event: Event) -> None:
    assert session.turn
    for id in reopening.reopen(session.calls, session.turn.marks, event.payload["calls"]):
        _restart_clock(session, session.calls.get(id))


def _reordered(session: SessionState, event: Event) -> None:
    for id, fact in event.payload["moves"].items():
        _mark(session, id, **fact)


def _clock_read(session: SessionState, event: Event) -> None:
    assert session.turn
    session.turn.clock_reads.update(event.payload["reads"])


FOLDS: dict[str, Callable[[SessionState, Event], None]] = {
    e.ITEM_STARTED: _started,
    e.ITEM_COMPLETED: _finished,
    e.ITEM_FAILED: _finished,
    e.ITEM_UNCERTAIN: _uncertain,
    e.ITEM_NEEDS_CONFIRMATION: _needs_confirmation,
    e.ITEM_CLEARED: _cleared,
    e.ITEM_ABANDONED: _abandoned,
    e.ITEM_JOINED: _joined,
    e.ITEM_REOPENED: _reopened,
    e.TURN_REORDERED: _reordered,
    e.TURN_CLOCK_READ: _clock_read,
    e.APPROVAL_REQUESTED: _approval_requested,
    e.APPROVAL_GRANTED: _approval_answered,
    e.APPROVAL_DENIED: _approval_answered,
    e.APPROVAL_DENIED_HEADLESS: _approval_answered,
    e.APPROVAL_EXPIRED: _approval_answered,
    e.APPROVAL_CANCELLED: _approval_cancelled,
}
