"""The inputs and signals that a turn sends to other sessions, through its outbox.

The recipient knows a repeat by the input's or the signal's id. What it replies is the result of the
sender's call.
"""

from __future__ import annotations

from msgspec import convert, to_builtins

from tenure.kernel import events as e
from tenure.kernel.commands import OutboxMessage, Send, Signal
from tenure.kernel.errors import Conflict, InvalidArgument, RateLimited
from tenure.kernel.events import CallSpec, Payload
from tenure.kernel.identity import action_id
from tenure.kernel.model import SEND
from tenure.kernel.rules import admission, outbox, signals, turns
from tenure.kernel.rules.outbox import Message
from tenure.kernel.transaction import Transaction


def post(tx: Transaction, spec: CallSpec, command: Payload) -> None:
    """Opens the sender's call. Unless the agent gave an id, the call's own makes one."""
    tx.emit(e.ItemStarted(*spec.values()))
    field = "input_id" if spec.kind == SEND else "id"
    command = command | {field: command.get(field) or action_id(spec.call)}
    turn = tx.session.turn
    message = Message(spec.call, command, turns.senders(turn), bool(turn and turn.suspect))
    outbox.post(tx, spec.session, "send" if spec.kind == SEND else "signal", message)


def command_in(message: OutboxMessage) -> Send | Signal:
    command = message.body["command"]
    return convert(command, Send) if message.kind == "send" else convert(command, Signal)


def take(tx: Transaction, message: OutboxMessage) -> Payload:
    """Decides a message in its recipient, and returns the outcome of the sender's call."""
    command = command_in(message)
    try:
        if isinstance(command, Signal):
            signals.admit(tx, command)
            return {"value": None}
        sent = Message.from_json(message.body)
        receipt = admission.send(tx, command, sent.senders, suspect=sent.suspect)
    except (Conflict, InvalidArgument, RateLimited) as refusal:
        return _refused(refusal.code, refusal.message, refusal.suggestion)
    if receipt.code:
        return _refused(receipt.code, receipt.reason, receipt.suggestion)
    return {"value": to_builtins(receipt)}


def _refused(code: str, reason: str | None, suggestion: str | None) -> Payload:
    return {"reason": reason, "refusal": {"code": str(code), "suggestion": suggestion}}
