"""What waits for a person: approvals, questions, and confirmations of uncertain effects."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, Literal

from tenure.kernel import events as e
from tenure.kernel.errors import Conflict, InvalidArgument, NotFound, PermissionDenied
from tenure.kernel.events import LOCAL, CallSpec, Event, Json
from tenure.kernel.identity import digest
from tenure.kernel.model import ITEMS, QUESTION, Call, SessionState
from tenure.kernel.results import USER, Answered, Pending, RunsAgain, takes_text, text_of
from tenure.kernel.rules import outbox, turns
from tenure.kernel.states import CLOSED
from tenure.kernel.transaction import Directive, Transaction

_HEADLESS_HINT = "No one is there to ask. Set approvals to 'ask' and answer with `tenure approve`."
_ASKED_AGAIN = (
    "It is asked again, because a replay showed another preview. If that happens each time, the "
    "agent must take what varies in the preview from a step, or from turn.now() and its kin."
)
_ANSWERED_WITH = {"approval": "approve or deny", QUESTION: "answer", "confirmation": "resolve"}
_TOO_LATE = "No one answered in time."
_SEE_PENDING = "`tenure pending` lists the open ones."
_VERDICTS: dict[str, Any] = {
    e.ApprovalGranted.TYPE: "approved",
    e.ApprovalDenied.TYPE: "denied",
    e.QuestionAnswered.TYPE: "answered",
    e.ItemCompleted.TYPE: "done",
    e.ItemCleared.TYPE: "retry",
    e.ItemFailed.TYPE: "fail",
    e.ApprovalExpired.TYPE: "expired",
    e.QuestionExpired.TYPE: "expired",
}
_JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def request_approval(tx: Transaction, spec: CallSpec, timeout: float | None) -> None:
    """Opens a question, unless the setting `approvals` says that no one is there to answer it."""
    spec, mode = CallSpec(*spec.values()), tx.rules.approvals
    why = _ASKED_AGAIN if spec.replaces else None
    if terms := spec.consent:
        spec.consent = terms | {"askers": turns.senders(tx.session.turn, *terms["askers"])}
    if mode == "deny":
        no = {"approved": False, "by": "runtime", "reason": _HEADLESS_HINT}
        tx.emit(e.ApprovalDeniedHeadless(*spec.values(), reason=why, hint=_HEADLESS_HINT, value=no))
    elif mode == "fail":
        error = f"The turn needs approval for {spec.name!r}. {_HEADLESS_HINT}"
        turns.end(tx, e.TurnEnded(outcome="failed", error=error))
    else:
        id, expires_at = tx.new_id(), None if timeout is None else tx.now + timeout
        asked = e.ApprovalRequested(*spec.values(), reason=why, id=id, expires_at=expires_at)
        outbox.emit_and_relay(tx, asked)


def ask(tx: Transaction, spec: CallSpec, timeout: float | None) -> None:
    asked = e.QuestionAsked(*spec.values(), id=tx.new_id())
    asked.due = None if timeout is None else tx.now + timeout
    outbox.emit_and_relay(tx, asked)


def expire(tx: Transaction, call: Call) -> None:
    """Closes a question, or denies an approval, whose timeout has run out."""
    id, to = turns.question_of(tx.session, call)
    if call.kind == QUESTION:
        closed = e.QuestionExpired(*call.ref, id=id, to=to, answer="expired", reason=_TOO_LATE)
        return outbox.emit_and_relay(tx, closed)
    decision = {"approved": False, "by": "timeout", "reason": _TOO_LATE}
    expired = e.ApprovalExpired(*call.ref, id=id, to=to, answer="expired", value=decision)
    return outbox.emit_and_relay(tx, expired)


def answer(tx: Transaction, id: str, value: Json) -> Answered | None:
    """Answers a question. The same answer again changes nothing.

    The service has checked the value against the question's schema, which takes a library.
    """
    call = _open_question(tx, id, QUESTION, _in_short("answered", value))
    if call is None:
        return None
    _refuse_if_late(tx, call)
    _answered(tx, call, value, tx.origin.actor)
    return _counted(tx)


def answer_with(tx: Transaction, input: e.InputAdmitted) -> bool:
    """Admits a new input as the answer to a text question for the user, if one is open."""
    if id := next_to_answer(tx.session):
        input.policy, input.receipt = "steer", e.StoredReceipt("admitted")
        tx.emit(input)
        _promote_as_answer(tx, input, id)
    return id is not None


def answer_with_waiting(tx: Transaction, input_id: str) -> None:
    """The same for an input that is sent again, and has been in the queue since before."""
    queue = {input.id: input for entry in tx.session.waiting for input in entry}
    if input_id in queue and (id := next_to_answer(tx.session)):
        _promote_as_answer(tx, queue[input_id].admitted, id)


def next_to_answer(session: SessionState) -> str | None:
    """The id of the oldest text question for the user. The turn's own come before a sub-agent's."""
    turn = session.turn
    if turn is None or turn.cancelling:
        return None
    own = (id for id in session.questions if _awaiting_text(session, id))
    return next(chain(own, turn.relayed), None)


def _promote_as_answer(tx: Transaction, input: e.InputAdmitted, id: str) -> None:
    """The input joins the turn, as steering does, and its text is the answer."""
    turn, text, by = tx.session.turn, text_of([input.content]), tx.origin.actor
    assert turn
    tx.emit(e.InputPromoted(input.input_id, turn.number, steering=True))
    if input.budget:
        tx.direct(Directive("steer"))
    if call := _awaiting_text(tx.session, id):
        _answered(tx, call, text, by, input.input_id)
    else:
        outbox.post(tx, turn.relayed[id], "answer", outbox.Answer(id, text, by))


def take_answer(tx: Transaction, given: outbox.Answer) -> None:
    """Gives a sub-agent the message that the user sent to the session at the top."""
    if call := _awaiting_text(tx.session, given.id):
        _answered(tx, call, given.text, given.by)


def _awaiting_text(session: SessionState, id: str) -> Call | None:
    row = session.questions.get(id, {})
    if row.get("to") != USER or not takes_text(row.get("schema")):
        return None
    call = session.calls[row["call"]]
    return None if _timed_out(session, call) else call


def _answered(
    tx: Transaction, call: Call, value: Json, by: str, input_id: str | None = None
) -> None:
    (id, to), word = turns.question_of(tx.session, call), _in_short("answered", value)
    answered = e.QuestionAnswered(*call.ref, id=id, to=to, answer=word, by=by, value=value)
    answered.input_id = input_id
    outbox.emit_and_relay(tx, answered)


def respond(
    tx: Transaction,
    id: str,
    decision: Literal["approve", "deny"],
    reason: str | None = None,
    arguments: Json = None,
) -> Answered | None:
    """Grants or denies an approval. The same answer again changes nothing."""
    approved = decision == "approve"
    word = _in_short("approved" if approved else "denied", arguments)
    call = _open_question(tx, id, "approval", word)
    if call is None:
        return None
    _refuse_if_late(tx, call)
    if arguments is not None and not call.spec.editable:
        raise InvalidArgument(
            f"Approval {id} is not editable.", "Approve or deny it as it was asked."
        )
    (_, to), subject = turns.question_of(tx.session, call), tx.origin.subject
    if approved and (terms := tx.session.questions[id].get("consent")):
        check_approver(subject, terms["askers"], terms["approvers"])
    value = {
        "approved": approved,
        "by": tx.origin.actor,
        "reason": reason,
        "arguments": arguments,
        "at": tx.now,
    }
    kind = e.ApprovalGranted if approved else e.ApprovalDenied
    answered = kind(*call.ref, id=id, to=to, answer=word, value=value)
    if subject != LOCAL:
        answered.subject = subject
    outbox.emit_and_relay(tx, answered)
    return _counted(tx)


def check_approver(subject: str, askers: Collection[str], approvers: Collection[list[str]]) -> None:
    """Raises unless `subject` may grant a consent, which is an approval that the policy asks for.

    `approvers` has the patterns of each rule that names any, and every rule must be met.
    """
    for patterns in approvers:
        if not any(fnmatchcase(subject, pattern) for pattern in patterns):
            raise PermissionDenied(
                f"The policy does not name {subject} among the approvers of this consent.",
                f"Answer as one of: {', '.join(patterns)}.",
            )
    if subject != LOCAL and subject in askers:
        raise PermissionDenied(
            f"{subject} asked for this consent, and so cannot grant it.",
            "Have another of the policy's approvers answer, or deny it."
            if approvers
            else "Answer with a token of another name, or as the home's owner.",
        )


def seen_by(subject: str, item: Pending) -> Pending:
    """An open item. If it is a consent that `subject` may not grant, its terms say why."""
    if terms := item.consent:
        try:
            check_approver(subject, terms["askers"], terms["approvers"])
        except PermissionDenied as refusal:
            why = f"{refusal.message} {refusal.suggestion}"
            return replace(item, consent=terms | {"refusal": why})
    return item


def not_open(kind: str, id: str | None, why: str) -> Conflict:
    """The refusal of an answer that has come too late."""
    return Conflict(f"The {kind} {id} is no longer open: {why}.", _SEE_PENDING)


def _refuse_if_late(tx: Transaction, call: Call) -> None:
    if _timed_out(tx.session, call):
        tx.origin = tx.origin._replace(actor="agent")  # It is not the late caller who withdraws it.
        turns.call_off(tx, call)
        raise not_open(call.kind, call.pending, "the agent's timeout ran out")


def _timed_out(session: SessionState, call: Call) -> bool:
    """Whether a timeout around the question has fired, and the agent has yet to withdraw it."""
    assert session.turn
    timers = filter(None, map(session.calls.get, call.outcome.timers))
    return any(timer.finished and timer.changed > session.turn.suspended for timer in timers)


def resolve(
    tx: Transaction,
    id: str,
    verdict: Literal["done", "retry", "fail"],
    result: Json = None,
    *,
    reason: str | None = None,
) -> Answered | None:
    """Settles an uncertain effect on a person's word. The same answer again changes nothing."""
    if result is not None and verdict != "done":
        raise InvalidArgument("Only 'done' takes a result.", "Leave the result out.")
    word = _in_short(verdict, result)
    call = _open_question(tx, id, "confirmation", word)
    if call is None:
        return None
    by = tx.origin.actor
    said: Any = {"id": id, "answer": word, "by": by, "note": reason}
    said["action_id"] = call.spec.action_id
    if verdict == "done":
        _check_result(call, result)
        tx.emit(e.ItemCompleted(*call.ref, **said, value=result))
    elif verdict == "retry":
        tx.emit(e.ItemCleared(*call.ref, **said, runs_again=runs_again(tx.session, call)))
    else:
        failed = f"Effect {call.name!r} was resolved as failed by {by}."
        tx.emit(e.ItemFailed(*call.ref, **said, reason=f"{failed} {reason}" if reason else failed))
    return _counted(tx)


def runs_again(session: SessionState, effect: Call) -> RunsAgain:
    """Whether the agent will come to this effect again, once it is cleared."""
    turn = session.turn or session.failed
    if turn is None or turn.scope != effect.scope:
        return "no"
    is_stopping = bool(turn.cancelling) or session.state in CLOSED
    if session.turn and (effect.spec.in_cleanup or not is_stopping):
        return "if_retried" if "abandoned" in turn.marks.get(effect.id, ()) else "yes"
    is_for_good = session.state in CLOSED or (turn.cancelling and not session.created.parent)
    return "no" if is_for_good else "if_retried"


def answered_by(event: Event, *, counted: bool = False) -> Answered:
    """What the event that closed a question says of it."""
    about, verdict = event.payload, _VERDICTS.get(event.type, "withdrawn")
    if verdict in ("approved", "denied"):
        about = about["value"]
        reason, value = about["reason"], about.get("arguments")
    else:
        reason, value = about.get("note"), None if verdict == "expired" else about.get("value")
    by = about.get("by", event.actor)
    return Answered(verdict, by, event.time, reason, value, about.get("runs_again"), counted)


def _counted(tx: Transaction) -> Answered:
    """The reply to the answer that was just logged. A repeat has none: the service reads it."""
    closing = next(event for event in reversed(tx.events) if "answer" in event.payload)
    return answered_by(closing, counted=True)


def _in_short(verdict: str, value: Json) -> str:
    """An answer in short, enough to tell the same answer from another."""
    return verdict if value is None else f"{verdict} {digest(value)}"


def _open_question(tx: Transaction, id: str, kind: str, word: str) -> Call | None:
    """The call that waits for this answer, or None if it has had the same answer already."""
    row = tx.session.questions.get(id) or tx.row(ITEMS, id)
    if row and not tx.origin.staff and row.get("to") != USER:
        row = None  # To an end user, a question for staff is as if it did not exist.
    # An open row that the session does not know is a later owner's, and this one is fenced.
    if row is None or ("answer" not in row and id not in tx.session.questions):
        raise NotFound(f"The session has no {kind} {id!r}.", _SEE_PENDING)
    if row["kind"] != kind:
        raise InvalidArgument(
            f"{id} is of the kind {row['kind']}, not {kind}.", f"Use {_ANSWERED_WITH[row['kind']]}."
        )
    if "answer" not in row:
        return tx.session.calls[row["call"]]
    if row["answer"] != word:
        raise not_open(kind, id, row["answer"].split()[0])
    return None


def _check_result(call: Call, result: Json) -> None:
    """Raises unless a person's result has the JSON shape that the effect's intent noted.

    The agent's code may not be at hand here. The replay checks the whole type, and asks again if
    the result does not fit.
    """
    shape = call.spec.returns
    if not shape:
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
