"""Which version of the app runs a turn, and the holding of a turn that other code does not fit."""

from __future__ import annotations

from collections.abc import Sequence

from tenure.kernel import events as e
from tenure.kernel.commands import Misfit, Unhold
from tenure.kernel.errors import Conflict
from tenure.kernel.model import TurnRecord
from tenure.kernel.rules import budgets, turns
from tenure.kernel.states import DRAINING, PAUSED, RUNNING
from tenure.kernel.transaction import Directive, Transaction


def choose(turn: TurnRecord | None, versions: Sequence[str]) -> str | None:
    """Which of these versions, given newest first, is to run a turn: its own, or else the newest.

    One that has left the turn's path is chosen only if all have.
    """
    if turn:
        versions = [each for each in versions if each not in turn.misfits] or versions
        for own in (turn.adopted_by, turn.app_version):
            if own in versions:
                return own
    return versions[0] if versions else None


def misfit(tx: Transaction, command: Misfit) -> None:
    """Holds the turn. If the session is paused or closing already, that comes first."""
    session, turn = tx.session, tx.session.turn
    assert turn
    if turn.cancelling or session.state is DRAINING:
        turns.cancel(tx, turns.CLOSED_REASON)
        return turns.end_uncleanly(tx)
    tx.direct(Directive("fence"))
    if session.state is PAUSED:
        return tx.emit(e.TurnSuspended(turn.number, "paused"))
    tx.emit(e.TurnHeld(turn.number, command.app_version, command.reason))
    return tx.move(PAUSED, "the turn is held")


def unhold(tx: Transaction, command: Unhold) -> None:
    tx.move(turns.working_state(tx.session), "another version of the app has come")
    budgets.pay_what_waits(tx)


def fail(tx: Transaction, reason: str | None = None, *, turn: int | None = None) -> None:
    turns.check_latest(tx.session, turn)
    held = tx.session.turn and tx.session.turn.held
    if not held:
        raise Conflict(
            f"The session is {tx.session.state}, and has no held turn.",
            "To stop a turn that is not held, interrupt it.",
        )
    error = f"An operator failed the held turn{f' ({reason})' if reason else ''}. {held}"
    tx.move(RUNNING, "the held turn was failed")
    turns.end(tx, e.TurnEnded(outcome="failed", error=error))
