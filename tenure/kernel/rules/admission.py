"""What becomes of an input: the four policies, steering, delays, withdrawal and retry."""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.commands import Send, Withdraw
from tenure.kernel.errors import Conflict, NotFound, RateLimited, TenureError
from tenure.kernel.events import LOCAL, Payload
from tenure.kernel.evolve import place_in_queue
from tenure.kernel.identity import digest
from tenure.kernel.model import INPUTS, Input, SessionState
from tenure.kernel.results import Admission, Receipt
from tenure.kernel.rules import consent, lifecycle, turns
from tenure.kernel.states import CLOSED, PAUSED
from tenure.kernel.transaction import Transaction

DELAYED_MAX = 1024
"""Those that are due and still waiting count too, since `queue_max` does not turn them away."""


def busy(session: SessionState) -> bool:
    return bool(session.turn or session.waiting or session.state is PAUSED)


def send(change: Transaction, command: Send) -> Receipt:
    input_id = command.input_id or change.origin.request
    assert input_id
    policy = command.policy or change.rules.policy
    about = {
        "input_id": input_id,
        "content": command.content,
        "digest": digest(command.content),
        "policy": policy,
    }
    if policy == "coalesce":
        about["coalesce_key"] = command.coalesce_key
        if change.rules.coalesce_quiet:
            about["quiet_until"] = change.now + (command.delay or 0) + change.rules.coalesce_quiet
    if command.delay:
        about["due"] = change.now + command.delay
    if command.budget:
        about["budget"] = command.budget
    if change.origin.subject != LOCAL:
        about["senders"] = [change.origin.subject]
    try:
        if earlier := _earlier_receipt(change, about):
            return earlier
        lifecycle.create(change, command.create)
        return admit(change, about)
    except (Conflict, RateLimited) as refusal:
        return Receipt.rejecting(input_id, refusal)


def retry(change: Transaction) -> Receipt:
    session = change.session
    about = {"input_id": change.origin.request, "content": None, "digest": "", "policy": "retry"}
    if earlier := _earlier_receipt(change, about):
        return earlier
    if session.failed is None:
        raise Conflict(
            f"The session is {session.state}, and its latest turn has not failed.",
            "Only the latest turn can be retried. Send the input again instead.",
        )
    if session.waiting and session.waiting[0][0].about["policy"] == "retry":
        raise Conflict("A retry of this turn is already waiting.", "Wait for its result.")
    about |= consent.senders(session.failed, change.origin.subject)
    return admit(change, about | {"retry_of": session.failed.number})


def admit(change: Transaction, about: Payload) -> Receipt:
    """Stores an input, or raises the reason why not."""
    session = change.session
    if session.state in CLOSED:
        raise Conflict(f"The session is {session.state} and takes no input.", "Use a new session.")
    if "due" not in about:
        receipt = _make_room(change, about)
    elif sum("due" in part.about for part in turns.unpromoted(session)) < DELAYED_MAX:
        receipt = {"status": "queued"}
    else:
        raise RateLimited(
            f"The session already holds {DELAYED_MAX} delayed inputs.", "Withdraw some of them."
        )
    change.emit(e.INPUT_ADMITTED, about | {"receipt": receipt})
    return _receipt(about["input_id"], receipt, duplicate=False)


def release_delayed(change: Transaction) -> None:
    """Inputs whose delay is over meet their policy now."""
    due = [part for part in change.session.delayed.values() if part.about["due"] <= change.now]
    for part in sorted(due, key=lambda part: part.about["due"]):
        try:
            merged_into = _make_room(change, part.about, bounded=False).get("merged_into")
        except Conflict:
            turns.drop(change, part, "The session was busy when its delay ended.")
        else:
            change.emit(e.INPUT_DUE, {"input_id": part.id, "merged_into": merged_into})


def withdraw(change: Transaction, command: Withdraw) -> None:
    for part in turns.unpromoted(change.session):
        if part.id == command.input_id:
            return turns.drop(change, part, "It was withdrawn.")
    row = change.row(INPUTS, command.input_id)
    if row is None:
        raise unknown_input(command.input_id)
    raise Conflict(
        f"Input {command.input_id!r} is no longer waiting: it is {row.get('outcome', 'running')}.",
        "Interrupt the session to stop a turn that is running.",
    )


def unknown_input(input_id: str) -> TenureError:
    return NotFound(
        f"The session has no input {input_id!r}.",
        "Use the input_id of a receipt that was not rejected.",
    )


def overloaded() -> TenureError:
    return RateLimited(
        "Too many sessions are waiting for a slot.",
        "Send it again shortly, or raise max_active or backlog_max.",
    )


def _make_room(change: Transaction, about: Payload, *, bounded: bool = True) -> Payload:
    """Applies the input's policy, and returns its receipt."""
    session, rules, policy = change.session, change.rules, about["policy"]
    if not busy(session):
        if bounded and change.overloaded:
            raise overloaded()
        return {"status": "admitted"}
    if policy == "reject":
        raise Conflict(
            "The session is busy.", "Send it again when the turn has ended, or use policy 'queue'."
        )
    if policy == "interrupt":
        for part in [part for entry in session.waiting for part in entry]:
            turns.drop(change, part, "A later input interrupted it.")
        turns.cancel(change, "A later input interrupted the turn.")
        return {"status": "queued", "position": 1}
    if policy == "coalesce" and (entry := _entry_to_join(session, about["coalesce_key"])):
        if bounded and len(entry) >= rules.coalesce_max:
            raise _full(change, "coalesce_max", rules.coalesce_max)
        return {"status": "coalesced", "merged_into": entry[0].id}
    if bounded and policy != "retry" and len(session.waiting) >= rules.queue_max:
        raise _full(change, "queue_max", rules.queue_max)
    return {"status": "queued", "position": place_in_queue(session, policy) + 1}


def _entry_to_join(session: SessionState, key: str | None) -> list[Input] | None:
    for entry in reversed(session.waiting):
        if entry[0].about["policy"] == "coalesce" and entry[0].about["coalesce_key"] == key:
            return entry
    return None


def _full(change: Transaction, setting: str, limit: int) -> RateLimited:
    if not change.session.backpressure:
        change.emit(e.BACKPRESSURE, {"setting": setting, "limit": limit})
    return RateLimited(
        f"The session already has {limit} inputs waiting.",
        f"Send it again after a turn has ended, or raise {setting}.",
    )


def _earlier_receipt(change: Transaction, about: Payload) -> Receipt | None:
    input_id = about["input_id"]
    row = change.row(INPUTS, input_id)
    if row is None:
        return None
    if row["digest"] != about["digest"]:
        raise Conflict(
            f"Input {input_id!r} was already admitted with other content.",
            "Give new content a new input_id.",
        )
    # A request that is only being heard again, after a restart, is not its own duplicate.
    duplicate = row.get("request", input_id) != change.origin.request
    return _receipt(input_id, row["receipt"], duplicate=duplicate)


def _receipt(input_id: str, stored: Payload, *, duplicate: bool) -> Receipt:
    status = Admission(stored["status"])
    return Receipt(status, input_id, duplicate, stored.get("position"), stored.get("merged_into"))
