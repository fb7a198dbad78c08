"""Sub-agents. Each is a session of its own, which its parent reaches through the outbox."""

from __future__ import annotations

import re

from msgspec import UNSET

from tenure.kernel import events as e
from tenure.kernel.commands import Create, OutboxMessage
from tenure.kernel.errors import RateLimited, TenureError
from tenure.kernel.events import CallSpec, Json, Payload
from tenure.kernel.identity import digest
from tenure.kernel.model import INPUTS, SPEND
from tenure.kernel.record import turn_of
from tenure.kernel.rules import (
    admission,
    budgets,
    lifecycle,
    messages,
    outbox,
    questions,
    schedules,
    turns,
)
from tenure.kernel.rules.outbox import Answer, Charge, ChildStart, Settlement
from tenure.kernel.transaction import Transaction

DEPTH_MAX = 8

_CALLED_OFF = "Its parent stopped waiting for it."
_CALL_DIGEST = re.compile("[0-9a-f]{24}")


def child_prefix(session_id: str) -> str:
    """How the ids of a session's sub-agents begin, and of theirs."""
    return f"{session_id[:230]}/"


def child_id(session_id: str, call: str) -> str:
    return child_prefix(session_id) + digest(call)


def parent_by_id(session_id: str) -> str | None:
    """The parent's id, or the start of a long one, if this id has the form of a sub-agent's."""
    parent, _, call = session_id.rpartition("/")
    return parent if parent and _CALL_DIGEST.fullmatch(call) else None


def start_child(tx: Transaction, spec: CallSpec, content: Json, limits: tuple[str, ...]) -> None:
    """Opens the parent's call, and posts the message that makes the child with its input."""
    session, created = tx.session, tx.session.created
    started = e.ItemStarted(*spec.values())
    started.session = child_id(session.key.id, spec.call)
    tx.emit(started)
    if created.depth >= DEPTH_MAX:
        reason = f"Sub-agents nest at most {DEPTH_MAX} deep. Look for an agent that calls itself."
        return tx.emit(e.ItemFailed(*session.calls[spec.call].ref, reason=reason))
    funds = budgets.remaining(session)
    lineage = {
        "parent": session.key.id,
        "depth": created.depth + 1,
        "funded": bool(funds or created.funded),
        "metered": bool("seconds" in funds or created.metered),
    }
    start = ChildStart(tx.new_id(), spec.call, spec.name, content, session.turn_metadata, lineage)
    start.suspect = bool(session.turn and session.turn.suspect)
    start.senders, start.priority = turns.senders(session.turn), turns.priority(session)
    start.limits = list(limits)
    return outbox.post(tx, started.session, "start", start)


def receive(tx: Transaction, message: OutboxMessage) -> Payload | None:
    """Acts on a message from another session. Each may arrive more than once."""
    if message.kind in ("send", "signal"):
        return messages.take(tx, message)
    if message.kind == "start":
        _start(tx, ChildStart.from_json(message.body))
    elif message.kind == "cancel":
        _cancel(tx)
    elif message.kind == "charge":
        _charge(tx, Charge.from_json(message.body), message.sender)
    elif message.kind == "relay":
        _relay(tx, e.ApprovalRelayed.from_json(message.body), message.sender)
    elif message.kind == "answer":
        questions.take_answer(tx, Answer.from_json(message.body))
    elif message.kind == "schedule":
        schedules.take_over(tx, message.body)
    else:
        _settle(tx, Settlement.from_json(message.body))
    return None


def _start(tx: Transaction, start: ChildStart) -> None:
    if tx.row(INPUTS, start.input_id):
        return
    if tx.misfit and isinstance(unchecked := tx.misfit[1], RateLimited):
        raise unchecked  # The parent's outbox sends it again.
    lifecycle.create(tx, Create(start.agent, start.metadata), start.lineage)
    policy = "retry" if tx.session.failed else "queue"
    input = e.InputAdmitted(start.input_id, start.content, digest(start.content), policy)
    input.for_call, input.suspect, input.senders = start.call, start.suspect, start.senders
    input.priority, input.limits = start.priority, start.limits or None
    try:
        admission.admit(tx, input)
    except TenureError as refusal:
        refused = Settlement(start.call, {"reason": str(refusal)})
        outbox.post(tx, start.lineage["parent"], "settle", refused)


def _cancel(tx: Transaction) -> None:
    """A copy from a host that has lost the parent may arrive after the child's next start."""
    if tx.origin.request not in tx.session.requests:
        for input in turns.unpromoted(tx.session):
            turns.drop(tx, input, _CALLED_OFF)
        turns.cancel(tx, _CALLED_OFF)


def _charge(tx: Transaction, charge: Charge, child: str) -> None:
    session = tx.session
    # Without its child call the parent's turn is over, and a cancel is on its way to the child.
    if charge.call not in session.calls and session.turn and charge.under in session.calls:
        spec = CallSpec(charge.call, SPEND, SPEND, for_session=child)
        spec.amounts, spec.used = charge.amounts, charge.used
        budgets.spend(tx, spec)


def _relay(tx: Transaction, relayed: e.ApprovalRelayed, child: str) -> None:
    """A question counts only while its sub-agent is waited for. Its closing may come later."""
    session = tx.session
    if not session.exists or tx.origin.request in session.requests:
        return
    awaited = (call.spec.session for call in turns.open_children(session))
    if relayed.type not in (e.ApprovalRequested.TYPE, e.QuestionAsked.TYPE) or child in awaited:
        tx.emit(relayed)
        outbox.post_to_parent(tx, "relay", relayed)


def _count_spent(tx: Transaction, settlement: Settlement) -> None:
    """What comes after its turn has ended is in no result, and so goes up by itself."""
    session = tx.session
    if session.exists and tx.origin.request not in session.requests:
        tx.emit(e.ChildSpent(settlement.call, settlement.spent))
        if not turn_of(session, settlement.call):
            outbox.post_to_parent(tx, "settle", Settlement("", {}, settlement.spent))


def _settle(tx: Transaction, settlement: Settlement) -> None:
    if settlement.spent:
        _count_spent(tx, settlement)
    call, turn = tx.session.calls.get(settlement.call), tx.session.turn or tx.session.failed
    if not (call and call.blocks):
        return
    if turn and tx.origin.request in turn.marks.get(call.id, {}).get("settled_by", ()):
        return  # It is about an earlier run of the child.
    completed = call.event(e.ItemCompleted, settlement.result)
    if completed.value is UNSET and call.cancelling:
        tx.emit(e.ItemCleared(*call.ref, reason=completed.reason))
    else:
        failed = completed.value is UNSET
        tx.emit(e.ItemFailed(*call.ref, reason=completed.reason) if failed else completed)
        budgets.tell_child(tx, call.spec)
