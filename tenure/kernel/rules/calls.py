"""What an attempt asks of its session, call by call."""

from __future__ import annotations

from collections.abc import Callable

from tenure.kernel import events as e
from tenure.kernel.commands import Begin, Hold, Mark, Note, RecordStep
from tenure.kernel.events import Payload
from tenure.kernel.model import (
    APPROVAL,
    CHILD,
    CLEARED,
    EFFECT,
    SLEEP,
    SPEND,
    STEERING,
    TIMER,
    Call,
    SessionState,
)
from tenure.kernel.rules import budgets, children, effects, questions, turns
from tenure.kernel.rules.effects import Verdict
from tenure.kernel.states import CLOSED, DRAINING, PAUSED
from tenure.kernel.transaction import Transaction


def record_step(change: Transaction, command: RecordStep) -> None:
    about, outcome = command.about, command.outcome
    known = change.session.calls.get(about["call"])
    if outcome is None:
        if known is None or known.status == CLEARED:
            change.emit(e.ITEM_STARTED, about)
    elif known is None or not known.finished:
        change.emit(e.ITEM_FAILED if "error" in outcome else e.ITEM_COMPLETED, about | outcome)
        change.steps += 1


def begin(change: Transaction, command: Begin) -> tuple[Verdict, Call | None]:
    session, about = change.session, command.about
    call = session.calls.get(about["call"])
    if call and call.finished:
        return Verdict.READ, call
    if not _may_start(session, about):
        return Verdict.ASK_AGAIN, None
    if about["kind"] == EFFECT:
        return effects.begin(change, command, call), session.calls.get(about["call"])
    if call is None or call.status == CLEARED:
        _OPENERS[about["kind"]](change, about)
    call = session.calls.get(about["call"])
    return Verdict.READ if call and call.finished else Verdict.WAIT, call


def _may_start(session: SessionState, about: Payload) -> bool:
    """Clean-up goes on after a cancel and a close, and so does the clock."""
    assert session.turn
    if session.turn.cancelling or session.state is DRAINING:
        return about["kind"] == TIMER or "in_cleanup" in about
    return about["kind"] == TIMER or session.state is not PAUSED


def mark(change: Transaction, command: Mark) -> None:
    """A question or a child that the agent has abandoned is called off. An effect goes on."""
    session = change.session
    assert session.turn
    change.emit(command.type, command.payload)
    if command.type == e.ITEM_ABANDONED:
        id = command.payload["call"]
        if call := session.calls.get(str(session.turn.marks.get(id, {}).get("joins", id))):
            turns.call_off(change, call)


def hold(change: Transaction, command: Hold) -> None:
    if change.session.state not in (PAUSED, *CLOSED):
        change.move(PAUSED, command.reason)


def note(change: Transaction, command: Note) -> bool:
    if change.session.about:
        change.emit(command.type, command.payload)
    return bool(change.session.about)


def _read_steering(change: Transaction, about: Payload) -> None:
    session = change.session
    assert session.turn
    parts = [entry[0] for entry in session.waiting if entry[0].about["policy"] == "steer"]
    for part in parts:
        promotion = {"input_id": part.id, "turn": session.turn.number, "steering": True}
        change.emit(e.INPUT_PROMOTED, promotion)
    read = {"value": [part.about["content"] for part in parts], "input_ids": [p.id for p in parts]}
    change.emit(e.ITEM_COMPLETED, about | read)


def _sleep(change: Transaction, about: Payload) -> None:
    change.emit(e.ITEM_STARTED, about | {"due": change.now + about["seconds"]})


def _set_timer(change: Transaction, about: Payload) -> None:
    assert change.session.turn
    due = change.session.turn.deadlines.get(about.get("shares", ""), change.now + about["seconds"])
    change.emit(e.ITEM_STARTED, about | {"due": due})


_OPENERS: dict[str, Callable[[Transaction, Payload], None]] = {
    APPROVAL: questions.request_approval,
    STEERING: _read_steering,
    SLEEP: _sleep,
    TIMER: _set_timer,
    CHILD: children.start_child,
    SPEND: budgets.spend,
}
