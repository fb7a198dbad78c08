"""What becomes of an input: the four policies, steering, delays, withdrawal and retry."""

from __future__ import annotations

from collections.abc import Sequence

from tenure.kernel import events as e
from tenure.kernel.commands import Send
from tenure.kernel.errors import Conflict, InvalidArgument, NotFound, RateLimited, TenureError
from tenure.kernel.events import LOCAL, InputAdmitted, StoredReceipt
from tenure.kernel.evolve import place_in_queue
from tenure.kernel.identity import digest
from tenure.kernel.model import INPUTS, Input, SessionState
from tenure.kernel.results import Admission, Receipt
from tenure.kernel.rules import lifecycle, questions, turns
from tenure.kernel.states import CLOSED, PAUSED
from tenure.kernel.transaction import Directive, Transaction

DELAYED_MAX = 1024
"""Those that are due and still waiting count too, since `queue_max` does not turn them away."""

_ADMISSIONS = {status.value: status for status in Admission}


def busy(session: SessionState) -> bool:
    """Whether a new input would have to wait."""
    return bool(session.turn or session.waiting or session.state is PAUSED)


def send(
    tx: Transaction, command: Send, senders: Sequence[str] = (), *, suspect: bool = False
) -> Receipt:
    """Admits an input, making the session if need be. A refusal is a receipt too.

    An input from another session's turn has that turn's `senders`, and is `suspect` if that is.
    """
    input_id = command.input_id or tx.origin.request
    assert input_id
    policy = command.policy or tx.rules.policy
    input = InputAdmitted(input_id, command.content, digest(command.content), policy)
    if policy == "coalesce":
        input.coalesce_key = command.coalesce_key
        if tx.rules.coalesce_quiet:
            input.quiet_until = tx.now + (command.delay or 0) + tx.rules.coalesce_quiet
    if command.delay:
        input.due = tx.now + command.delay
    if command.budget:
        input.budget = command.budget
    input.priority, input.client, input.suspect = command.priority, command.client, suspect
    if tx.origin.subject != LOCAL:
        input.senders = [tx.origin.subject]
    elif senders:
        input.senders = list(senders)
    try:
        if earlier := _earlier_receipt(tx, input):
            if command.as_answer and earlier.duplicate:
                questions.answer_with_waiting(tx, input_id)
            return earlier
        if not tx.session.exists or tx.session.created.provisional:
            require_fit(tx)
        lifecycle.create(tx, command.create)
        if command.as_answer and not command.delay and questions.answer_with(tx, input):
            return _receipt(input_id, input.receipt, duplicate=False)
        return admit(tx, input)
    except (Conflict, InvalidArgument, RateLimited) as refusal:
        if isinstance(refusal, InvalidArgument) and refusal not in (tx.misfit or ()):
            raise  # The call itself is wrong, as when it names an unknown agent.
        return Receipt.rejecting(input_id, refusal)


def retry(tx: Transaction, *, turn: int | None = None) -> Receipt:
    """Admits an input that has no content, and runs the failed turn again."""
    session = tx.session
    assert tx.origin.request
    input = InputAdmitted(tx.origin.request, content=None, digest="", policy="retry")
    if earlier := _earlier_receipt(tx, input):
        return earlier
    turns.check_latest(session, turn)
    if session.failed is None:
        raise Conflict(
            f"The session is {session.state}, and its latest turn has not failed.",
            "Only the latest turn can be retried. Send the input again instead.",
        )
    if session.waiting and session.waiting[0][0].admitted.policy == "retry":
        raise Conflict("A retry of this turn is already waiting.", "Wait for its result.")
    input.senders = turns.senders(session.failed, tx.origin.subject)
    input.retry_of = session.failed.number
    input.priority = max(each.admitted.priority for each in session.failed.inputs)
    input.schedule = session.failed.inputs[0].admitted.schedule
    return admit(tx, input)


def admit(tx: Transaction, input: InputAdmitted, *, bounded: bool = True) -> Receipt:
    """Stores an input with its receipt, or raises the reason why not."""
    session = tx.session
    if session.state in CLOSED:
        raise Conflict(f"The session is {session.state} and takes no input.", "Use a new session.")
    require_fit(tx)
    if input.due is None:
        input.receipt = _apply_policy(tx, input, bounded=bounded)
    elif sum(each.admitted.due is not None for each in turns.unpromoted(session)) >= DELAYED_MAX:
        raise RateLimited(
            f"The session already holds {DELAYED_MAX} delayed inputs.", "Withdraw some of them."
        )
    tx.emit(input)
    return _receipt(input.input_id, input.receipt, duplicate=False)


def require_fit(tx: Transaction) -> None:
    """Refuses the command if its content has not passed the check of the agent's input type."""
    if tx.misfit and tx.misfit[0] == tx.origin.request:
        raise tx.misfit[1]


def release_delayed(tx: Transaction) -> None:
    """Inputs whose delay is over meet their policy now."""

    def due(input: Input) -> float:
        return input.admitted.due or 0

    for input in sorted((i for i in tx.session.delayed.values() if due(i) <= tx.now), key=due):
        try:
            receipt = _apply_policy(tx, input.admitted, bounded=False)
        except Conflict:
            turns.drop(tx, input, "The session was busy when its delay ended.")
        else:
            tx.emit(e.InputDue(input.id, receipt.merged_into))


def withdraw(tx: Transaction, input_id: str) -> None:
    for input in turns.unpromoted(tx.session):
        if input.id == input_id:
            return turns.drop(tx, input, "It was withdrawn.")
    row = tx.row(INPUTS, input_id)
    if row is None:
        raise unknown_input(input_id)
    raise Conflict(
        f"Input {input_id!r} is no longer waiting: it is {row.get('outcome', 'running')}.",
        "Interrupt the session to stop a turn that is running.",
    )


def unknown_input(input_id: str) -> TenureError:
    return NotFound(
        f"The session has no input {input_id!r}.",
        "Use the input_id of a receipt that was not rejected.",
    )


def overloaded() -> TenureError:
    return RateLimited(
        "Too many sessions are waiting for a slot or a limit.",
        "Send it again shortly, or raise max_active or backlog_max.",
    )


def _apply_policy(tx: Transaction, input: InputAdmitted, *, bounded: bool = True) -> StoredReceipt:
    """Finds the input its place, or raises. The limits on the queue hold only if `bounded`."""
    session, rules, policy = tx.session, tx.rules, input.policy
    if not busy(session):
        if bounded and tx.overloaded:
            raise overloaded()
        return StoredReceipt("admitted")
    if policy == "reject":
        raise Conflict(
            "The session is busy.", "Send it again when the turn has ended, or use policy 'queue'."
        )
    if policy == "interrupt":
        for earlier in [each for entry in session.waiting for each in entry]:
            turns.drop(tx, earlier, "A later input interrupted it.")
        turns.cancel(tx, "A later input interrupted the turn.")
        return StoredReceipt("queued", position=1)
    if policy == "coalesce" and (entry := _entry_to_join(session, input)):
        if bounded and len(entry) >= rules.coalesce_max:
            raise _full(tx, "coalesce_max", rules.coalesce_max)
        return StoredReceipt("coalesced", merged_into=entry[0].id)
    if bounded and policy != "retry" and len(session.waiting) >= rules.queue_max:
        raise _full(tx, "queue_max", rules.queue_max)
    if policy == "steer":
        tx.direct(Directive("steer"))
    return StoredReceipt("queued", position=place_in_queue(session, policy) + 1)


def _entry_to_join(session: SessionState, input: InputAdmitted) -> list[Input] | None:
    for entry in reversed(session.waiting):
        first = entry[0].admitted
        if first.policy == "coalesce" and first.coalesce_key == input.coalesce_key:
            return entry
    return None


def _full(tx: Transaction, setting: str, limit: int) -> RateLimited:
    if not tx.session.backpressure:
        tx.emit(e.Backpressure(setting, limit))
    return RateLimited(
        f"The session already has {limit} inputs waiting.",
        f"Send it again after a turn has ended, or raise {setting}.",
    )


def _earlier_receipt(tx: Transaction, input: InputAdmitted) -> Receipt | None:
    """What the sender was told before, if an input with this id is already admitted."""
    input_id = input.input_id
    row = tx.row(INPUTS, input_id)
    if row is None:
        return None
    if row["digest"] != input.digest:
        raise Conflict(
            f"Input {input_id!r} was already admitted with other content.",
            "Give new content a new input_id.",
        )
    # A request that is only being decided again, after a restart, is not its own duplicate.
    duplicate = row.get("request", input_id) != tx.origin.request
    return _receipt(input_id, StoredReceipt.from_json(row["receipt"]), duplicate=duplicate)


def _receipt(input_id: str, stored: StoredReceipt, *, duplicate: bool) -> Receipt:
    status = _ADMISSIONS[stored.status]
    return Receipt(status, input_id, duplicate, stored.position, stored.merged_into)
