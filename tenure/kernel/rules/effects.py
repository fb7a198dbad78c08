"""Effects: when one may run, and what is done when no one knows whether it ran."""

from __future__ import annotations

from enum import Enum, StrEnum, auto

from tenure.kernel import events as e
from tenure.kernel.commands import Begin, Doubt, EffectEnded, Reconciled
from tenure.kernel.events import Payload
from tenure.kernel.identity import action_id, digest
from tenure.kernel.model import CLEARED, CONFIRMING, EFFECT, STARTED, UNCERTAIN, Call
from tenure.kernel.rules import budgets
from tenure.kernel.transaction import Transaction

CUTOFFS_MAX = 3
"""How often an idempotent effect may time out or raise `Uncertain` before a person is asked."""

NEVER_STARTED = "It never started."
_LOG_DAMAGED = "Part of the log is damaged or is newer than this copy. It may have run there."
_PARKED = {"reason": "It was only waiting when its turn left memory.", "parked": True}


class Verdict(Enum):
    """What an attempt is to do about a call."""

    READ = auto()
    RUN = auto()
    RECONCILE = auto()
    WAIT = auto()
    ASK_AGAIN = auto()


class RecoveryClass(StrEnum):
    REUSED = "reused"
    REPLAYABLE = "replayable"
    RECONCILED = "reconciled"
    NEEDS_CONFIRMATION = "needs_confirmation"
    RUNNING = "running"


def classify(call: Call) -> RecoveryClass:
    """What a replay does on meeting this call."""
    if call.finished:
        return RecoveryClass.REUSED
    if call.kind != EFFECT:
        return RecoveryClass.REPLAYABLE
    if call.status == CONFIRMING:
        return RecoveryClass.NEEDS_CONFIRMATION
    if call.status in (STARTED, CLEARED):
        return RecoveryClass.RUNNING if call.running else RecoveryClass.REPLAYABLE
    if call.about["idempotent"] and not call.running and call.cutoffs < CUTOFFS_MAX:
        return RecoveryClass.REPLAYABLE
    if call.about["reconcilable"]:
        return RecoveryClass.RECONCILED
    return RecoveryClass.NEEDS_CONFIRMATION


def begin(change: Transaction, command: Begin, call: Call | None) -> Verdict:
    if call is None:
        return _begin_new(change, command)
    kind = classify(call)
    about = {"call": call.id, "kind": EFFECT, "name": call.name}
    if kind is RecoveryClass.RUNNING or call.status == CONFIRMING:
        return Verdict.WAIT
    if _older_than_damage(change, call):
        return _doubt(change, about, _LOG_DAMAGED)
    if kind is RecoveryClass.REPLAYABLE:
        return _start(change, command, about, paid=call.paid)
    if kind is RecoveryClass.RECONCILED and (not call.running or _same_attempt(call, command)):
        return Verdict.RECONCILE
    ask(change, call)
    return Verdict.WAIT


def _older_than_damage(change: Transaction, call: Call) -> bool:
    """Whether the lost part of the log may have held a run that no person has ruled on since."""
    suspect = change.session.turn.suspect if change.session.turn else 0
    return bool(suspect) and call.ruled < suspect


def _same_attempt(call: Call, command: Begin) -> bool:
    return str(call.run).startswith(f"{command.attempt}.")


def _begin_new(change: Transaction, command: Begin) -> Verdict:
    session, about = change.session, command.about
    assert session.turn
    earlier = session.calls.get(about.get("repeats", ""))
    about = about | {
        "action_id": earlier.about["action_id"] if earlier else action_id(about["call"])
    }
    about.pop("cost", None)
    if session.turn.suspect:
        return _doubt(change, about, _LOG_DAMAGED)
    if command.doubt:
        return _doubt(change, about, command.doubt)
    return _start(change, command, about, paid=None)


def _start(change: Transaction, command: Begin, about: Payload, *, paid: Payload | None) -> Verdict:
    """An effect's cost is held in the commit that lets it run, and only once."""
    if not paid and (cost := command.about.get("cost")):
        if not budgets.affordable(change, cost):
            return Verdict.ASK_AGAIN
        about = about | {"cost": cost}
    change.emit(e.ITEM_STARTED, about | {"run": command.run})
    return Verdict.RUN


def _doubt(change: Transaction, about: Payload, reason: str) -> Verdict:
    change.emit(e.ITEM_UNCERTAIN, about | {"reason": reason, "running": False, "lingers": True})
    _ask(change, change.session.calls[about["call"]], reason)
    return Verdict.WAIT


def ended(change: Transaction, command: EffectEnded) -> Call | None:
    call = change.session.calls.get(command.call)
    if call is None or call.run != command.run or call.finished:
        ours = call and call.run == command.run and "by" not in call.outcome
        if change.session.about and not ours and command.how in ("completed", "failed"):
            change.emit(e.ITEM_LATE_RESULT, {"call": command.call} | command.outcome)
        return call
    if command.how == "completed":
        change.emit_for(call, e.ITEM_COMPLETED, command.outcome)
    elif command.how == "failed":
        refund = _refund(call) if command.outcome.get("not_done") else {}
        change.emit_for(call, e.ITEM_FAILED, command.outcome | refund)
    elif command.how == "parked":
        change.emit_for(call, e.ITEM_CLEARED, _PARKED)
    elif command.how == "unstarted":
        if call.running or call.status != CLEARED:
            change.emit_for(call, e.ITEM_CLEARED, {"reason": NEVER_STARTED} | _refund(call))
    elif call.running and (call.status == STARTED or not command.outcome["running"]):
        change.emit_for(call, e.ITEM_UNCERTAIN, command.outcome)
        ask_if_needed(change, change.session.calls.get(call.id))
    return change.session.calls.get(call.id)


def _refund(call: Call) -> Payload:
    """A run that did nothing gives its cost back, unless an earlier run may have used it."""
    return {"refund": call.paid} if call.paid and not call.cutoffs else {}


def reconciled(change: Transaction, command: Reconciled) -> None:
    call = change.session.calls[command.call]
    if call.status != UNCERTAIN:
        return
    if command.finding == "done":
        change.emit_for(call, e.ITEM_COMPLETED, command.outcome | {"by": "reconcile"})
    elif command.finding == "unknown":
        _ask(change, call, f"{_why(call)} Its reconcile read {command.outcome['reason']}")
    elif call.lingers or call.running:
        _ask(change, call, f"{_why(call)} No trace of it was found, but it may yet land.")
    else:
        change.emit_for(call, e.ITEM_CLEARED, {"by": "reconcile"})


def doubt(change: Transaction, command: Doubt) -> Call:
    call = change.session.calls[command.call]
    if call.status != CONFIRMING:
        _ask(change, call, command.reason)
    return change.session.calls[command.call]


def lose(change: Transaction, call: Call, *, lingers: bool) -> None:
    """Marks an effect whose process is gone."""
    if change.session.turn and call.id in change.session.turn.waiting_effects:
        change.emit_for(call, e.ITEM_CLEARED, _PARKED)
    else:
        reason = "Its process stopped while it was running."
        outcome = {"reason": reason, "running": False, "lingers": lingers}
        change.emit_for(call, e.ITEM_UNCERTAIN, outcome)


def abandon(change: Transaction, call: Call) -> None:
    """Lists an effect that its turn leaves unsettled. No replay will come to reconcile it."""
    if call.status == STARTED:
        reason = "Its turn ended while it was running."
        change.emit_for(
            call, e.ITEM_UNCERTAIN, {"reason": reason, "running": True, "lingers": True}
        )
    ask(change, change.session.calls[call.id])


def ask_if_needed(change: Transaction, call: Call | None) -> None:
    if call and classify(call) is RecoveryClass.NEEDS_CONFIRMATION:
        ask(change, call)


def ask_about_lost(change: Transaction, call: Call | None) -> None:
    """As `ask_if_needed`, in recovery. The question's id depends on the lost run, not on the time.

    So a reader of a crashed home can list the id that a later recovery will commit.
    """
    if call and call.status == UNCERTAIN and classify(call) is RecoveryClass.NEEDS_CONFIRMATION:
        id = digest([change.session.about["nonce"], call.id, call.run])[:16]
        _ask(change, call, _why(call), id)


def ask(change: Transaction, call: Call) -> None:
    if call.status == UNCERTAIN:
        _ask(change, call, _why(call))


def _why(call: Call) -> str:
    return str(call.outcome.get("reason", "It failed, but may have taken place all the same."))


def _ask(change: Transaction, call: Call, reason: str, id: str | None = None) -> None:
    if "key" in call.about:
        reason = f"{reason} Its key is {call.about['key']!r:.200}."
    payload = {
        "call": call.id,
        "id": id or change.new_id(),
        "name": call.name,
        "action_id": call.about["action_id"],
        "reason": reason,
    }
    change.emit(e.ITEM_NEEDS_CONFIRMATION, payload)
