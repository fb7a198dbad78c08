"""Questions for people, and their answers: approvals, and confirmations of uncertain effects."""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.commands import Answer, Resolve
from tenure.kernel.errors import Conflict, InvalidArgument, NotFound
from tenure.kernel.events import LOCAL, Json, Payload
from tenure.kernel.identity import digest
from tenure.kernel.model import ITEMS, Call, SessionState
from tenure.kernel.results import USER
from tenure.kernel.rules import consent, outbox, turns
from tenure.kernel.transaction import Transaction

_HEADLESS_HINT = "No one is there to ask. Set approvals to 'ask' and answer with `tenure approve`."
_ASKED_AGAIN = (
    "It is asked again, because a replay showed another preview. If that happens each time, the "
    "agent must take what varies in the preview from a step, or from turn.now() and its kin."
)
_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def request_approval(change: Transaction, about: Payload) -> None:
    about = dict(about)
    timeout, mode = about.pop("timeout"), change.rules.approvals
    for stale in filter(None, map(change.session.calls.get, about.get("replaces", ()))):
        turns.call_off(change, stale)
    if about.get("replaces"):
        about["reason"] = _ASKED_AGAIN
    if terms := about.get("consent"):
        askers = consent.senders(change.session.turn, *terms["askers"]).get("senders", [])
        about["consent"] = terms | {"askers": askers}
    if mode == "deny":
        decision = {"approved": False, "by": "runtime", "reason": _HEADLESS_HINT}
        change.emit(e.APPROVAL_DENIED_HEADLESS, about | {"hint": _HEADLESS_HINT, "value": decision})
    elif mode == "fail":
        error = f"The turn needs approval for {about['name']!r}. {_HEADLESS_HINT}"
        turns.end(change, "failed", {"error": error})
    else:
        expires_at = None if timeout is None else change.now + timeout
        change.emit(e.APPROVAL_REQUESTED, about | {"id": change.new_id(), "expires_at": expires_at})
        outbox.relay_question(change)


def expire(change: Transaction, call: Call) -> None:
    decision = {"approved": False, "by": "timeout", "reason": "No one answered in time."}
    payload = turns.question_of(change.session, call) | {"answer": "expired", "value": decision}
    change.emit_for(call, e.APPROVAL_EXPIRED, payload)
    outbox.relay_question(change)


def answer(change: Transaction, command: Answer) -> None:
    word = _word("approved" if command.approved else "denied", command.arguments)
    call = _open_question(change, command.id, "approval", word)
    if call is None:
        return
    if _timed_out(change.session, call):
        turns.call_off(change, call)
        raise Conflict(
            f"The approval {command.id} is no longer open: the agent's timeout ran out.",
            "`tenure pending` lists the open ones.",
        )
    if command.arguments is not None and not call.about["editable"]:
        raise InvalidArgument(
            f"Approval {command.id} is not editable.", "Approve or deny it as it was asked."
        )
    payload, subject = turns.question_of(change.session, call), change.origin.subject
    if command.approved and (terms := change.session.questions[command.id].get("consent")):
        consent.check_approver(subject, terms["askers"], terms["approvers"])
    if subject != LOCAL:
        payload["subject"] = subject
    decision = {
        "approved": command.approved,
        "by": change.origin.actor,
        "reason": command.reason,
        "arguments": command.arguments,
        "at": change.now,
    }
    type = e.APPROVAL_GRANTED if command.approved else e.APPROVAL_DENIED
    change.emit_for(call, type, payload | {"answer": word, "value": decision})
    outbox.relay_question(change)


def _timed_out(session: SessionState, call: Call) -> bool:
    """Whether a timeout around the question has fired, and the agent has yet to withdraw it."""
    assert session.turn
    timers = filter(None, map(session.calls.get, call.outcome.get("timers", ())))
    return any(timer.finished and timer.changed > session.turn.suspended for timer in timers)


def resolve(change: Transaction, command: Resolve) -> None:
    word = _word(command.verdict, command.result)
    call = _open_question(change, command.id, "confirmation", word)
    if call is None:
        return
    payload: Payload = {"id": command.id, "answer": word, "by": change.origin.actor}
    if command.verdict == "done":
        _check_result(call, command.result)
        change.emit_for(call, e.ITEM_COMPLETED, payload | {"value": command.result})
    elif command.verdict == "retry":
        change.emit_for(call, e.ITEM_CLEARED, payload)
    else:
        reason = f"Effect {call.name!r} was resolved as failed by {change.origin.actor}."
        reason = f"{reason} {command.reason}" if command.reason else reason
        change.emit_for(call, e.ITEM_FAILED, payload | {"reason": reason})


def _word(verdict: str, value: Json) -> str:
    """An answer in short, enough to tell the same answer from another."""
    return verdict if value is None else f"{verdict} {digest(value)}"


def _open_question(change: Transaction, id: str, kind: str, word: str) -> Call | None:
    """The call that waits for this answer, or None if it has had the same answer already."""
    row = change.session.questions.get(id) or change.row(ITEMS, id)
    if row and not change.origin.staff and row.get("to") != USER:
        row = None  # To an end user, a question for staff is as if it did not exist.
    # An open row that the session does not know is a later owner's, and this one is fenced.
    if row is None or ("answer" not in row and id not in change.session.questions):
        raise NotFound(
            f"The session has no {kind} {id!r}.", "`tenure pending` lists the open ones."
        )
    if row["kind"] != kind:
        verbs = "approve or deny" if row["kind"] == "approval" else "resolve"
        raise InvalidArgument(f"{id} is not a request for {kind}.", f"Answer it with {verbs}.")
    if "answer" not in row:
        return change.session.calls[row["call"]]
    if row["answer"] != word:
        raise Conflict(
            f"The {kind} {id} is no longer open: {row['answer'].split()[0]}.",
            "`tenure pending` lists the open ones.",
        )
    return None


def _check_result(call: Call, result: Json) -> None:
    """The agent's code may not be at hand here, so this checks the shape that the intent noted.

    The replay then checks the whole type, and asks again if the result does not fit.
    """
    shape = call.about.get("returns")
    if shape is None:
        return
    found = _JSON_TYPES.get(type(result), "number")
    missing = [name for name in shape["required"] if found == "object" and name not in result]
    if found not in shape["types"] or missing:
        wanted = " or ".join(shape["types"])
        fields = f" with {', '.join(shape['required'])}" if shape["required"] else ""
        raise InvalidArgument(
            f"Effect {call.name!r} returns a JSON {wanted}{fields}, and this result does not fit.",
            "Give the result that the effect would have returned.",
        )
