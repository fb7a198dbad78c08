"""When an effect may run, and what is done when no one knows whether it ran.

These rules choose an effect's next event. `effect_states` has the moves that the events make.
"""

from __future__ import annotations

from enum import Enum, StrEnum, auto

from msgspec import UNSET
from msgspec.structs import replace

from tenure.kernel import events as e
from tenure.kernel.commands import Begin, Doubt, EffectEnded, Reconciled
from tenure.kernel.events import Amounts, CallSpec
from tenure.kernel.identity import action_id, digest
from tenure.kernel.model import CLEARED, CONFIRMING, EFFECT, STARTED, UNCERTAIN, Call
from tenure.kernel.rules import budgets
from tenure.kernel.transaction import Transaction

AMBIGUOUS_FAILURES_MAX = 3
"""How often an idempotent effect may time out or raise `Uncertain` before a person is asked."""

NEVER_STARTED = "It never started."
_LOG_DAMAGED = "Part of the log is damaged or is newer than this copy. It may have run there."


class Instruction(Enum):
    """What an attempt is to do about a call."""

    READ = auto()
    RUN = auto()
    RECONCILE = auto()
    WAIT = auto()
    ASK_AGAIN = auto()


class RecoveryClass(StrEnum):
    """What a replay does on meeting a call that is on record."""

    REUSED = "reused"
    REPLAYABLE = "replayable"
    RECONCILED = "reconciled"
    NEEDS_CONFIRMATION = "needs_confirmation"
    RUNNING = "running"


def classify(call: Call) -> RecoveryClass:
    if call.finished:
        return RecoveryClass.REUSED
    if call.kind != EFFECT:
        return RecoveryClass.REPLAYABLE
    if call.status == CONFIRMING:
        return RecoveryClass.NEEDS_CONFIRMATION
    if call.status in (STARTED, CLEARED):
        return RecoveryClass.RUNNING if call.running else RecoveryClass.REPLAYABLE
    has_tries_left = call.ambiguous_failures < AMBIGUOUS_FAILURES_MAX
    if call.spec.idempotent and not call.running and has_tries_left:
        return RecoveryClass.REPLAYABLE
    if call.spec.reconcilable:
        return RecoveryClass.RECONCILED
    return RecoveryClass.NEEDS_CONFIRMATION


# ---- Before a run ----


def begin(tx: Transaction, command: Begin, call: Call | None) -> Instruction:
    """Decides whether an unfinished effect may run now. If so, its intent is in this commit."""
    if call is None:
        return _begin_new(tx, command)
    kind, spec = classify(call), CallSpec(*call.ref)
    if kind is RecoveryClass.RUNNING or call.status == CONFIRMING:
        return Instruction.WAIT
    if _older_than_damage(tx, call):
        return _doubt(tx, spec, _LOG_DAMAGED)
    if kind is RecoveryClass.REPLAYABLE:
        return _start(tx, command, spec, paid=call.paid)
    if kind is RecoveryClass.RECONCILED and (not call.running or _same_attempt(call, command)):
        return Instruction.RECONCILE
    _ask_if_uncertain(tx, call)
    return Instruction.WAIT


def _older_than_damage(tx: Transaction, call: Call) -> bool:
    """Whether the lost part of the log may have held a run that no person has resolved since."""
    suspect = tx.session.turn.suspect if tx.session.turn else 0
    return bool(suspect) and call.resolved_at < suspect


def _same_attempt(call: Call, command: Begin) -> bool:
    return str(call.run).startswith(f"{command.attempt}.")


def _begin_new(tx: Transaction, command: Begin) -> Instruction:
    session, spec = tx.session, CallSpec(*command.spec.values())
    assert session.turn
    earlier = session.calls.get(spec.repeats or "")
    spec.action_id, spec.cost = earlier.spec.action_id if earlier else action_id(spec.call), None
    if session.turn.suspect:
        return _doubt(tx, spec, _LOG_DAMAGED)
    if command.doubt:
        return _doubt(tx, spec, command.doubt)
    return _start(tx, command, spec, paid=None)


def _start(tx: Transaction, command: Begin, spec: CallSpec, *, paid: Amounts | None) -> Instruction:
    """Logs the intent. An effect's cost is held in the commit that lets it run, and only once."""
    started = e.ItemStarted(*spec.values(), run=command.run)
    if not paid and (cost := command.spec.cost):
        if not budgets.affordable(tx, cost):
            return Instruction.ASK_AGAIN
        started.cost = cost
    tx.emit(started)
    return Instruction.RUN


def _doubt(tx: Transaction, spec: CallSpec, reason: str) -> Instruction:
    """Keeps an effect from running until a person has said that it has not run already."""
    tx.emit(e.ItemUncertain(*spec.values(), reason=reason, running=False, may_still_land=True))
    _ask(tx, tx.session.calls[spec.call], reason)
    return Instruction.WAIT


# ---- After a run ----


def ended(tx: Transaction, command: EffectEnded) -> Call | None:
    """Logs how a run ended, and returns its effect. Only the latest run can settle the effect."""
    call = tx.session.calls.get(command.call)
    if call is None or call.run != command.run or call.finished:
        is_logged = call and call.run == command.run and call.outcome.by is None
        if tx.session.exists and not is_logged and command.how in ("completed", "failed"):
            tx.emit(e.ItemLateResult.from_json({"call": command.call} | command.outcome))
        return call
    if command.how == "completed":
        tx.emit(call.event(e.ItemCompleted, command.outcome))
    elif command.how == "failed":
        failed = call.event(e.ItemFailed, command.outcome)
        tx.emit(replace(failed, refund=_refund(call)) if failed.not_done else failed)
    elif command.how == "parked":
        _park(tx, call)
    elif command.how == "unstarted":
        if call.running or call.status != CLEARED:
            tx.emit(e.ItemCleared(*call.ref, reason=NEVER_STARTED, refund=_refund(call)))
    else:
        uncertain = call.event(e.ItemUncertain, command.outcome)
        if call.running and (call.status == STARTED or not uncertain.running):
            tx.emit(uncertain)
            if unsettled := _needing_a_person(tx, call.id):
                _ask(tx, unsettled, _why(unsettled))
    return tx.session.calls.get(call.id)


def _refund(call: Call) -> Amounts | None:
    """A run that did nothing gives its cost back, unless an earlier run may have used it."""
    return None if call.ambiguous_failures else call.paid


def _park(tx: Transaction, call: Call) -> None:
    reason = "It was only waiting when its turn left memory."
    tx.emit(e.ItemCleared(*call.ref, reason=reason, parked=True))


def lose(tx: Transaction, call: Call, *, may_still_land: bool) -> None:
    """Marks an effect whose process is gone."""
    if tx.session.turn and call.id in tx.session.turn.waiting_effects:
        _park(tx, call)
    else:
        why = "Its process stopped while it was running."
        tx.emit(
            e.ItemUncertain(*call.ref, reason=why, running=False, may_still_land=may_still_land)
        )


def abandon(tx: Transaction, call: Call) -> None:
    """Lists an effect that its turn leaves unsettled. No replay will come to reconcile it."""
    if call.status == STARTED:
        reason = "Its turn ended while it was running."
        tx.emit(e.ItemUncertain(*call.ref, reason=reason, running=True, may_still_land=True))
    _ask_if_uncertain(tx, tx.session.calls[call.id])


# ---- Finding out ----


def reconciled(tx: Transaction, command: Reconciled) -> None:
    """Acts on what the effect's reconcile read has found."""
    call = tx.session.calls[command.call]
    if call.status != UNCERTAIN:
        return
    found = call.event(e.ItemCompleted, command.outcome)
    if command.finding == "done":
        tx.emit(replace(found, by="reconcile").ending_with("by"))
    elif command.finding == "unknown":
        _ask(tx, call, f"{_why(call)} Its reconcile read {found.reason}")
    elif call.may_still_land or call.running:
        _ask(tx, call, f"{_why(call)} No trace of it was found, but it may yet land.")
    else:
        tx.emit(e.ItemCleared(*call.ref, by="reconcile"))


def doubt(tx: Transaction, command: Doubt) -> Call:
    """Asks a person about an effect whose record a replay cannot use."""
    call = tx.session.calls[command.call]
    if call.status != CONFIRMING:
        _ask(tx, call, command.reason)
    return tx.session.calls[command.call]


def ask_about_lost(tx: Transaction, call_id: str) -> None:
    """Asks a person in recovery, if nothing else can settle the effect.

    The question's id depends on the lost run, not on the time. So a reader of a crashed home can
    list the id that a later recovery will commit.
    """
    if call := _needing_a_person(tx, call_id):
        _ask(tx, call, _why(call), digest([tx.session.created.nonce, call.id, call.run])[:16])


def _needing_a_person(tx: Transaction, call_id: str) -> Call | None:
    """The effect, if it is uncertain, and can be neither run again nor reconciled."""
    call = tx.session.calls.get(call_id)
    if call and call.status == UNCERTAIN and classify(call) is RecoveryClass.NEEDS_CONFIRMATION:
        return call
    return None


def _ask_if_uncertain(tx: Transaction, call: Call) -> None:
    if call.status == UNCERTAIN:
        _ask(tx, call, _why(call))


def _why(call: Call) -> str:
    return call.outcome.reason or "It failed, but may have taken place all the same."


def _ask(tx: Transaction, call: Call, reason: str, id: str | None = None) -> None:
    if call.spec.key is not UNSET:
        reason = f"{reason} Its key is {call.spec.key!r:.200}."
    id = id or tx.new_id()
    tx.emit(e.ItemNeedsConfirmation(call.id, id, call.name, call.spec.action_id, reason))
