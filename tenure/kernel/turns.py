"""Starting, suspending, cancelling and ending turns. A session has one turn, or none."""

from __future__ import annotations

from tenure.kernel import effects, letters
from tenure.kernel import events as e
from tenure.kernel.change import Change, Plan, Signal
from tenure.kernel.commands import End, Overdue, Run, Suspend
from tenure.kernel.events import Payload
from tenure.kernel.model import APPROVAL, CHILD, STARTED, Call, Input, SessionState
from tenure.kernel.states import (
    CLOSED,
    DRAINING,
    FAILED,
    IDLE,
    PAUSED,
    RUNNING,
    WAITING_APPROVAL,
    State,
)

CLOSED_REASON = "The session was closed."
DEATHS_TO_ISOLATE = 2
DEATHS_TO_FAIL = 5


def ready_at(session: SessionState) -> float | None:
    """From when the session could use a slot: 0 for at once, None if it has no use for one."""
    if session.state is PAUSED or session.state in CLOSED:
        return None
    if turn := session.turn:
        if turn.attempt:
            return None
        awaited = [session.calls.get(id) for id in turn.awaits]
        return None if awaited and all(call and call.blocks for call in awaited) else 0
    if session.waiting:
        return float(session.waiting[0][-1].about.get("quiet_until", 0))
    return None


def must_run_alone(session: SessionState) -> bool:
    return bool(session.turn and session.turn.deaths >= DEATHS_TO_ISOLATE)


def has_question(session: SessionState) -> bool:
    """Whether the current turn is waiting for a person. Earlier turns' questions hold no one up."""
    turn = session.turn
    return turn is not None and any(
        session.calls[row["call"]].scope == turn.scope for row in session.questions.values()
    )


def working_state(session: SessionState) -> State:
    if session.turn is None:
        return IDLE
    return WAITING_APPROVAL if session.questions and has_question(session) else RUNNING


def unpromoted(session: SessionState) -> list[Input]:
    return [part for entry in session.waiting for part in entry] + [*session.delayed.values()]


def open_children(session: SessionState) -> list[Call]:
    if session.turn is None:
        return []
    return [call for call in session.calls.values() if call.kind == CHILD and call.blocks]


def run(change: Change, command: Run) -> None:
    session = change.session
    if session.turn:
        change.emit(e.TURN_RESUMED, {"turn": session.turn.number, "alone": command.alone})
    else:
        if session.state is FAILED:
            change.move(IDLE, "next input")
        number = session.turns + 1
        for part in session.waiting[0][:]:
            change.emit(e.INPUT_PROMOTED, {"input_id": part.id, "turn": number})
        change.move(RUNNING, "input promoted")
        change.emit(e.TURN_STARTED, {"turn": number})
    change.actions.append(_plan(session))


def _plan(session: SessionState) -> Plan:
    turn, about = session.turn, session.about
    assert turn
    return Plan(
        session.key,
        about["agent"],
        about["metadata"],
        turn.number,
        turn.attempt,
        f"{about['nonce']}:{turn.nonce}:{turn.scope}",
        [part.id for part in turn.inputs],
        turn.contents,
        session.data,
        {id: call for id, call in session.calls.items() if call.scope == turn.scope},
        "seconds" in session.budget or "seconds" in turn.budget or about.get("metered", False),
        turn.trace_id,
    )


def drop(change: Change, part: Input, reason: str) -> None:
    change.emit(e.INPUT_DROPPED, {"input_id": part.id, "reason": reason})
    letters.tell_parent(change, part, "dropped", {"error": reason})


def suspend(change: Change, command: Suspend) -> None:
    turn = change.session.turn
    assert turn
    change.signal(Signal("fence"))
    if turn.cancelling or change.session.state is DRAINING:
        end(change, "cancelled", {"error": turn.cancelling or CLOSED_REASON})
    elif command.reason == "died":
        orphan(change, blame=True)
        fail_if_poison(change)
    else:
        payload = {"turn": turn.number, "reason": command.reason, "awaits": command.awaits}
        change.emit(e.TURN_SUSPENDED, payload)


def orphan(change: Change, *, blame: bool) -> None:
    """Clears the claim of an attempt that started and will never end."""
    turn = change.session.turn
    assert turn
    payload = {"turn": turn.number, "attempt": turn.attempt, "deaths": turn.deaths + blame}
    change.emit(e.ORPHAN_DETECTED, payload)


def fail_if_poison(change: Change) -> None:
    session, turn = change.session, change.session.turn
    assert turn
    if turn.deaths < DEATHS_TO_FAIL or not turn.alone:
        return
    if has_question(session):
        # A wait for a person is no crime, so the turn is only kept from running until the answer.
        awaits = [row["call"] for row in session.questions.values()]
        change.emit(e.TURN_SUSPENDED, {"turn": turn.number, "reason": "waiting", "awaits": awaits})
        return
    error = (
        f"The turn took its actor or process down {turn.deaths} times in a row with no new "
        "result. Mend the agent, then retry the turn."
    )
    end(change, "failed", {"error": error})


def cancel(change: Change, reason: str) -> bool:
    """Returns whether there was a turn to cancel. The first reason wins."""
    turn = change.session.turn
    if turn is None:
        return False
    if not turn.cancelling:
        change.emit(e.TURN_CANCELLING, {"turn": turn.number, "reason": reason})
        if turn.attempt:
            _withdraw_approvals(change)
            change.signal(Signal("cancel"))
        else:
            end(change, "cancelled", {"error": reason})
    return True


def overdue(change: Change, command: Overdue) -> None:
    turn = change.session.turn
    if turn is None or turn.attempt != command.attempt:
        return
    if turn.cancelling:
        end(change, "cancelled", {"error": turn.cancelling, "cleanup": "incomplete"})
    else:
        cancel(change, CLOSED_REASON)


def ended(change: Change, command: End) -> None:
    turn = change.session.turn
    assert turn
    if turn.cancelling:
        end(change, "cancelled", {"error": turn.cancelling}, fence=False)
    else:
        end(change, command.outcome, command.details, fence=False)


def end(change: Change, outcome: str, details: Payload, *, fence: bool = True) -> None:
    session, turn = change.session, change.session.turn
    assert turn
    if fence:
        change.signal(Signal("fence"))
    if session.questions:
        _withdraw_approvals(change)
    for call in list(session.calls.values()):
        if call.kind == CHILD and call.blocks:
            letters.post(change, call.about["session"], "cancel", {})
        elif call.unsettled:
            effects.abandon(change, call)
    input_ids = [part.id for part in turn.inputs]
    if outcome == "cancelled" and change.said and (said := change.said(session.key, input_ids[0])):
        details = details | {"said": said}
    change.emit(
        e.TURN_ENDED, {"turn": turn.number, "input_ids": input_ids, "outcome": outcome} | details
    )
    for part in turn.inputs:
        letters.tell_parent(change, part, outcome, details)
    if session.state in (RUNNING, WAITING_APPROVAL):
        change.move(FAILED if outcome == "failed" else IDLE, f"turn {outcome}")


def _withdraw_approvals(change: Change) -> None:
    for row in list(change.session.questions.values()):
        call = change.session.calls[row["call"]]
        if call.kind == APPROVAL and call.status == STARTED:
            change.emit(e.APPROVAL_CANCELLED, {"call": call.id, "id": call.pending})
