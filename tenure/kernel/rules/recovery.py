"""Scan, classify, mark: what a session's new owner does, whatever became of the last one."""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.commands import Evict, Lost, Recover, Suspend
from tenure.kernel.model import EFFECT, STEP
from tenure.kernel.rules import effects, turns
from tenure.kernel.rules.effects import RecoveryClass, classify
from tenure.kernel.transaction import Directive, Transaction


def recover(tx: Transaction, command: Recover) -> None:
    """Logs the attempt and the effects that were cut off. A session that has none logs nothing."""
    session, turn = tx.session, tx.session.turn
    lost = [id for id in session.running if session.calls[id].run not in command.live]
    _recover(tx, command, lost, orphaned=turn is not None and bool(turn.attempt))


def lose_worker(tx: Transaction, command: Lost) -> None:
    """As `recover`, for only the attempt and the effects that one worker had."""
    session, turn = tx.session, tx.session.turn
    if tx.in_memory == command.attempt:
        tx.direct(Directive("fence"))
    lost = [id for id in session.running if session.calls[id].run in command.runs]
    _recover(tx, command, lost, orphaned=turn is not None and turn.attempt == command.attempt)


def evict(tx: Transaction, command: Evict) -> None:
    """Fences the attempt. A turn that was running is ready to go on, and one that waited waits."""
    if (turn := tx.session.turn) and turn.attempt == command.attempt:
        turns.suspend(tx, Suspend(command.attempt, "moved"))
    elif tx.in_memory == command.attempt:
        tx.direct(Directive("fence"))


def _recover(tx: Transaction, command: Recover | Lost, lost: list[str], *, orphaned: bool) -> None:
    session, turn = tx.session, tx.session.turn
    if not orphaned and not lost:
        return
    if orphaned:
        turns.orphan(tx, blame=command.blame)
    for id in lost:
        effects.lose(tx, session.calls[id], may_still_land=command.may_still_land)

    counts = {kind.value: 0 for kind in RecoveryClass}
    for call in session.calls.values():
        if call.kind in (STEP, EFFECT) and (call.id in lost or (turn and call.scope == turn.scope)):
            counts[classify(call)] += 1
    tx.emit(e.RecoveryScanned(**counts, orphan=int(orphaned)))

    for id in lost:
        effects.ask_about_lost(tx, id)
    if turn and orphaned:
        turns.after_death(tx)
    tx.emit(e.RecoveryCompleted())
