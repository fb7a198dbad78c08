"""The kernel's entry point: `decide` runs a command's rule, and returns its reply."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, get_args

from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.command_table import TABLE
from tenure.kernel.events import RUNTIME, Origin
from tenure.kernel.identity import signal_row_id
from tenure.kernel.model import APPROVAL, INPUTS, QUESTION, RECEIVE, SIGNALS, RowKey
from tenure.kernel.rules import (
    admission,
    calls,
    children,
    effects,
    lifecycle,
    messages,
    outbox,
    questions,
    recovery,
    schedules,
    signals,
    turns,
    versions,
)
from tenure.kernel.states import COMPLETED, DRAINING, RUNNING, WAITING_APPROVAL
from tenure.kernel.transaction import Transaction

MAY_NEED_A_ROW = frozenset({c.OutboxMessage, *(kind for kind, spec in TABLE.items() if spec.reads)})
_FROM_ATTEMPTS = frozenset(get_args(c.AttemptCommand))


def decide(tx: Transaction, command: c.Command, origin: Origin = RUNTIME) -> Any:
    """Records what the command causes, and returns its reply or raises its refusal.

    A command from a fenced attempt causes nothing, and its reply is None.
    """
    session, kind = tx.session, type(command)
    if session.timers.by_call or session.delayed:
        _pass_time(tx)
    if kind in _FROM_ATTEMPTS:
        if session.turn is None or session.turn.attempt != command.attempt:  # type: ignore[union-attr]
            return None
    elif spec := TABLE.get(kind):
        # A log that has lost its start to damage can still be deleted.
        deletable = session.seq and spec.name in ("delete", "cascade")
        if not (session.exists or spec.creates or deletable):
            raise lifecycle.unknown_session(session.key.id)
        if spec.once == "by_request_id" and origin.request in session.requests:
            return True if spec.returns is bool else None
        if origin.expected and not (spec.creates and _is_stored(tx, command, origin)):
            lifecycle.check_expected(session, origin.expected)
    tx.origin = origin
    try:
        return RULES[kind](tx, command)
    finally:
        tx.origin = RUNTIME
        if kind is not c.RecordStep:
            _follow_up(tx)


def row_needed(command: c.Command, origin: Origin, *, resent: bool) -> RowKey | None:
    """The stored row that must be in `Transaction.known` before this command is decided."""
    if isinstance(command, c.OutboxMessage) and command.kind == "start":
        return INPUTS, outbox.ChildStart.from_json(command.body).input_id
    if isinstance(command, c.OutboxMessage) and command.kind in ("send", "signal"):
        command = messages.command_in(command)
    spec = TABLE.get(type(command))
    if spec is None or spec.reads is None:
        return None
    table, field = spec.reads
    # An input with no id of its own has that of its request, which only a resend can have used.
    id = getattr(command, field, None) or (resent and origin.request)
    if id and isinstance(command, c.Signal):
        return SIGNALS, signal_row_id(command.name, id)
    return (table, id) if id else None


def _is_stored(tx: Transaction, command: c.Command, origin: Origin) -> bool:
    """Whether an input or a signal is a repeat. It may itself have changed what it expects."""
    key = row_needed(command, origin, resent=True)
    return bool(key and tx.row(*key))


def _pass_time(tx: Transaction) -> None:
    """Fires what is due. It runs before every command, so no answer counts after its timeout."""
    session, before = tx.session, len(tx.events)
    while (earliest := session.timers.earliest()) and earliest[0] <= tx.now:
        call = session.calls[earliest[1]]
        if call.kind in (APPROVAL, QUESTION):
            questions.expire(tx, call)
        elif call.kind == RECEIVE:
            signals.expire(tx, call)
        else:
            tx.emit(e.ItemCompleted(*call.ref, value=None))
    admission.release_delayed(tx)
    if len(tx.events) > before:
        _follow_up(tx)


def _wake(tx: Transaction, command: c.Wake) -> None:
    """Ends an outage's pause and takes ticks, if they are due and this host runs the agent."""
    session = tx.session
    if session.agent in tx.rules.agents:
        if session.resume_at is not None and session.resume_at <= tx.now:
            lifecycle.resume(tx)
        if session.schedules:
            schedules.tick(tx)


def _follow_up(tx: Transaction) -> None:
    """Completes a drained session, or moves one to or from WAITING_APPROVAL as its turn needs."""
    session = tx.session
    if session.state is DRAINING and session.turn is None:
        tx.move(COMPLETED, "drained")
    elif session.state is WAITING_APPROVAL or (session.state is RUNNING and session.questions):
        state = turns.working_state(session)
        if state is not session.state and not (session.turn and session.turn.cancelling):
            tx.move(state, "answered" if state is RUNNING else "a person must decide")


RULES: dict[type, Callable[[Transaction, Any], object]] = {
    **{kind: spec.rule for kind, spec in TABLE.items() if spec.rule},
    c.RecordStep: calls.record_step,
    c.Begin: calls.begin,
    c.StopReceiving: signals.stop_receiving,
    c.EffectEnded: effects.ended,
    c.Reconciled: effects.reconciled,
    c.Mark: calls.mark,
    c.Doubt: effects.doubt,
    c.Hold: calls.hold,
    c.Misfit: versions.misfit,
    c.Unhold: versions.unhold,
    c.CheckOwner: lambda tx, command: True,
    c.Note: calls.note,
    c.Suspend: turns.suspend,
    c.Resume: turns.resume,
    c.Cancel: lambda tx, command: turns.cancel(tx, command.reason),
    c.End: turns.ended,
    c.Run: turns.run,
    c.Overdue: turns.overdue,
    c.Recover: recovery.recover,
    c.Evict: recovery.evict,
    c.Lost: recovery.lose_worker,
    c.Wake: _wake,
    c.OutboxMessage: children.receive,
    c.Delivered: outbox.delivered,
}
