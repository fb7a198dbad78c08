"""What an attempt asks of its session, call by call."""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.commands import Begin, Hold, Mark, Note, RecordStep
from tenure.kernel.events import CallSpec
from tenure.kernel.model import (
    APPROVAL,
    CHILD,
    CLEARED,
    EFFECT,
    QUESTION,
    RECEIVE,
    SEND,
    SIGNAL,
    SLEEP,
    SPEND,
    TIMER,
    Call,
    SessionState,
)
from tenure.kernel.rules import budgets, children, effects, messages, questions, signals, turns
from tenure.kernel.rules.effects import Instruction
from tenure.kernel.states import CLOSED, DRAINING, PAUSED
from tenure.kernel.transaction import Transaction

RESUME_DELAYS = (60.0, 120.0, 240.0, 480.0, 600.0)
"""Each is drawn out by up to half, so that the sessions of one outage do not come back together."""


def record_step(tx: Transaction, command: RecordStep) -> None:
    """Logs a step's start or its end, unless the log has it already."""
    data = command.data
    known = tx.session.calls.get(data.call)
    if type(data) is e.ItemStarted:
        if known is None or known.status == CLEARED:
            tx.emit(data)
    elif known is None or not known.finished:
        tx.emit(data)
        tx.steps += 1


def begin(tx: Transaction, command: Begin) -> tuple[Instruction, Call | None]:
    """Opens a call other than a step if it is new, and says what the attempt is to do about it."""
    session, spec = tx.session, command.spec
    call = session.calls.get(spec.call)
    if call and call.finished:
        return Instruction.READ, call
    if not _may_start(session, spec):
        return Instruction.ASK_AGAIN, None
    if spec.kind == EFFECT:
        return effects.begin(tx, command, call), session.calls.get(spec.call)
    if call is None or call.status == CLEARED:
        _open(tx, command)
    call = session.calls.get(spec.call)
    return Instruction.READ if call and call.finished else Instruction.WAIT, call


def _may_start(session: SessionState, spec: CallSpec) -> bool:
    """Clean-up goes on after a cancel and a close, and so do the clock and detached calls."""
    assert session.turn
    if spec.detached:
        return True
    if session.turn.cancelling or session.state is DRAINING:
        return spec.kind == TIMER or spec.in_cleanup
    return spec.kind == TIMER or session.state is not PAUSED


def mark(tx: Transaction, command: Mark) -> None:
    """Logs the event. An abandoned question or child is called off, and an effect goes on."""
    session, data = tx.session, command.data
    assert session.turn
    tx.emit(data)
    if isinstance(data, e.ItemAbandoned):
        id = session.turn.marks.get(data.call, {}).get("joins", data.call)
        if call := session.calls.get(id):
            turns.call_off(tx, call)


def hold(tx: Transaction, command: Hold) -> None:
    """Pauses the session. After an outage it resumes by itself, later each time for one turn."""
    session = tx.session
    assert session.turn
    if session.state in (PAUSED, *CLOSED):
        return
    if command.retry_after is None:
        tx.move(PAUSED, command.reason)
    else:
        outages = session.turn.outages
        delay = max(RESUME_DELAYS[min(outages, len(RESUME_DELAYS) - 1)], command.retry_after)
        jitter = int(tx.new_id()[:4], 16) / 0x10000 * min(delay, RESUME_DELAYS[-1]) / 2
        tx.move(PAUSED, command.reason, tx.now + delay + jitter, outages + 1)


def note(tx: Transaction, command: Note) -> bool:
    """Logs the event, and returns whether the session is still there to take it."""
    if tx.session.exists:
        tx.emit(command.data)
        tx.audited |= isinstance(command.data, e.BrokerDecided)
    return tx.session.exists


def _open(tx: Transaction, command: Begin) -> None:
    spec = command.spec
    for outdated in filter(None, map(tx.session.calls.get, spec.replaces or ())):
        turns.call_off(tx, outdated)
    if spec.kind == APPROVAL:
        questions.request_approval(tx, spec, command.timeout)
    elif spec.kind == QUESTION:
        questions.ask(tx, spec, command.timeout)
    elif spec.kind == RECEIVE:
        signals.receive(tx, spec, command.timeout)
    elif spec.kind in (SEND, SIGNAL):
        messages.post(tx, spec, command.content)
    elif spec.kind == CHILD:
        children.start_child(tx, spec, command.content, command.limits)
    elif spec.kind == SPEND:
        budgets.spend(tx, spec)
    elif spec.kind in (SLEEP, TIMER):
        _start_clock(tx, spec)
    else:
        _read_steering(tx, spec)


def _start_clock(tx: Transaction, spec: CallSpec) -> None:
    assert tx.session.turn
    started = e.ItemStarted(*spec.values())
    started.due = tx.session.turn.deadlines.get(spec.shares or "", tx.now + (spec.seconds or 0))
    if spec.kind == TIMER:
        started = started.ending_with("inside", "shares", "seconds", "due")
    tx.emit(started)


def _read_steering(tx: Transaction, spec: CallSpec) -> None:
    """A read that a replay adds to the turn's past gets none, since its path may be a wrong one."""
    session = tx.session
    assert session.turn
    inputs = [] if spec.ahead else turns.unread_steering(session)
    for input in inputs:
        tx.emit(e.InputPromoted(input.id, session.turn.number, steering=True))
    contents, ids = [input.admitted.content for input in inputs], [input.id for input in inputs]
    tx.emit(e.ItemCompleted(*spec.values(), value=contents, input_ids=ids))
