"""Scan, classify, mark: what a session's new owner does, whatever became of the last one."""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.commands import Recover
from tenure.kernel.model import EFFECT, STEP
from tenure.kernel.rules import effects, turns
from tenure.kernel.rules.effects import RecoveryClass, classify
from tenure.kernel.transaction import Transaction


def recover(tx: Transaction, command: Recover) -> None:
    """Logs the attempt and the effects that were cut off. A session that has none logs nothing."""
    session, turn = tx.session, tx.session.turn
    lost = [id for id in session.running if session.calls[id].run not in command.live]
    orphaned = turn is not None and bool(turn.attempt)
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
