"""Sub-agents. Each is a session of its own, which its parent reaches by letter."""

from __future__ import annotations

import re

from tenure.kernel import events as e
from tenure.kernel.commands import Create, Letter
from tenure.kernel.errors import TenureError
from tenure.kernel.events import Payload
from tenure.kernel.identity import digest
from tenure.kernel.model import INPUTS, SPEND
from tenure.kernel.rules import admission, budgets, consent, lifecycle, outbox, turns
from tenure.kernel.transaction import Transaction

DEPTH_MAX = 8

_CALLED_OFF = "Its parent stopped waiting for it."
_CALL_DIGEST = re.compile("[0-9a-f]{24}")


def child_prefix(session_id: str) -> str:
    """How the ids of a session's sub-agents begin, and of theirs."""
    return f"{session_id[:230]}/"


def parent_by_id(session_id: str) -> str | None:
    """The parent's id, or the start of a long one, if this id has the form of a sub-agent's."""
    parent, _, call = session_id.rpartition("/")
    return parent if parent and _CALL_DIGEST.fullmatch(call) else None


def start_child(change: Transaction, about: Payload) -> None:
    session, about = change.session, dict(about)
    content, depth = about.pop("content"), session.about.get("depth", 0) + 1
    child_id = child_prefix(session.key.id) + digest(about["call"])
    change.emit(e.ITEM_STARTED, about | {"session": child_id})
    if depth > DEPTH_MAX:
        reason = f"Sub-agents nest at most {DEPTH_MAX} deep. Look for an agent that calls itself."
        return change.emit_for(session.calls[about["call"]], e.ITEM_FAILED, {"reason": reason})
    funds = budgets.remaining(session)
    body = {
        "input_id": change.new_id(),
        "call": about["call"],
        "agent": about["name"],
        "content": content,
        "metadata": session.about["metadata"],
        "lineage": {
            "parent": session.key.id,
            "depth": depth,
            "funded": bool(funds) or session.about.get("funded", False),
            "metered": "seconds" in funds or session.about.get("metered", False),
        },
    }
    if session.turn and session.turn.suspect:
        body["suspect"] = True
    return outbox.post(change, child_id, "start", body | consent.senders(session.turn))


def read(change: Transaction, letter: Letter) -> None:
    if letter.kind == "start":
        _start(change, letter.body)
    elif letter.kind == "cancel":
        for part in turns.unpromoted(change.session):
            turns.drop(change, part, _CALLED_OFF)
        turns.cancel(change, _CALLED_OFF)
    elif letter.kind == "charge":
        _charge(change, letter)
    elif letter.kind == "relay":
        _relay(change, letter)
    else:
        _settle(change, letter.body)


def _start(change: Transaction, body: Payload) -> None:
    if change.row(INPUTS, body["input_id"]):
        return
    lifecycle.create(change, Create(body["agent"], body["metadata"]), body["lineage"])
    about = {
        "input_id": body["input_id"],
        "content": body["content"],
        "digest": digest(body["content"]),
        "policy": "retry" if change.session.failed else "queue",
        "for_call": body["call"],
    }
    about |= {name: body[name] for name in ("suspect", "senders") if name in body}
    try:
        admission.admit(change, about)
    except TenureError as refusal:
        result = {"call": body["call"], "result": {"reason": str(refusal)}}
        outbox.post(change, body["lineage"]["parent"], "settle", result)


def _charge(change: Transaction, letter: Letter) -> None:
    session, body = change.session, letter.body
    if body["call"] in session.calls:
        return
    about = {
        "call": body["call"],
        "kind": SPEND,
        "name": SPEND,
        "amounts": body["amounts"],
        "used": body["used"],
        "for_session": letter.sender,
    }
    # Without its child call the parent's turn is over, and a cancel is on its way to the child.
    if session.turn and body["under"] in session.calls:
        budgets.spend(change, about)


def _relay(change: Transaction, letter: Letter) -> None:
    """A question counts only while its sub-agent is waited for. Its closing may come later."""
    session, news = change.session, letter.body
    if not session.about or change.origin.request in session.requests:
        return
    awaited = (call.about["session"] for call in turns.open_children(session))
    if news["type"] != e.APPROVAL_REQUESTED or letter.sender in awaited:
        change.emit(e.APPROVAL_RELAYED, news)
        outbox.relay(change, news)


def _settle(change: Transaction, body: Payload) -> None:
    call = change.session.calls.get(body["call"])
    if call and call.blocks and call.cancelling and "value" not in body["result"]:
        change.emit_for(call, e.ITEM_CLEARED, body["result"])
    elif call and call.blocks:
        type = e.ITEM_COMPLETED if "value" in body["result"] else e.ITEM_FAILED
        change.emit_for(call, type, body["result"])
        budgets.tell_child(change, call.about)
