"""Scan, classify, mark: what a session's new owner does, whatever became of the last one."""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.commands import Recover
from tenure.kernel.model import EFFECT, STEP
from tenure.kernel.rules import effects, turns
from tenure.kernel.rules.effects import RecoveryClass, classify
from tenure.kernel.transaction import Transaction


def recover(change: Transaction, command: Recover) -> None:
    session, turn = change.session, change.session.turn
    lost = [id for id in session.running if session.calls[id].run not in command.live]
    orphaned = turn is not None and bool(turn.attempt)
    if not orphaned and not lost:
        return
    if orphaned:
        turns.orphan(change, blame=command.blame)
    for id in lost:
        effects.lose(change, session.calls[id], lingers=command.lingers)

    counts = {kind.value: 0 for kind in RecoveryClass} | {"orphan": int(orphaned)}
    for call in session.calls.values():
        if call.kind in (STEP, EFFECT) and (call.id in lost or (turn and call.scope == turn.scope)):
            counts[classify(call)] += 1
    change.emit(e.RECOVERY_SCANNED, counts)

    for id in lost:
        effects.ask_about_lost(change, session.calls.get(id))
    if turn and orphaned:
        turns.after_death(change)
    change.emit(e.RECOVERY_COMPLETED, {})
