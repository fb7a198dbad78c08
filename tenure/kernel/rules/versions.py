"""Which version of the app runs a turn, and the holding of a turn that other code does not fit."""

from __future__ import annotations

from collections.abc import Sequence

from tenure.kernel import events as e
from tenure.kernel.commands import Misfit, Suspend, Unhold
from tenure.kernel.errors import Conflict
from tenure.kernel.model import TurnRecord
from tenure.kernel.rules import budgets, turns
from tenure.kernel.states import DRAINING, PAUSED, RUNNING
from tenure.kernel.transaction import Directive, Transaction

_HELD = "the turn is held"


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
    """Holds the turn. If the session is paused or closing already, that comes first.

    A cancelled turn is held too, for its clean-up, if its attempt began with the cancel known.
    """
    session, turn = tx.session, tx.session.turn
    assert turn
    if session.state is DRAINING:
        turns.cancel(tx, turns.CLOSED_REASON)
        return turns.end_uncleanly(tx)
    if turn.cancelled and turn.cancelled["seq"] > command.attempt:
        return turns.suspend(tx, Suspend(command.attempt, "moved"))
    tx.direct(Directive("fence"))
    if session.state is PAUSED and not turn.cancelling:
        return tx.emit(e.TurnSuspended(turn.number, "paused"))
    tx.emit(e.TurnHeld(turn.number, command.app_version, command.reason))
    return None if session.state is PAUSED else tx.move(PAUSED, _HELD)


def unhold(tx: Transaction, command: Unhold) -> None:
    if tx.session.paused_by != _HELD:  # Its clean-up may run, and the session stays paused.
        return tx.emit(e.ResumeCancelled())
    tx.move(turns.working_state(tx.session), "another version of the app has come")
    return budgets.pay_what_waits(tx)


def fail(tx: Transaction, reason: str | None = None, *, turn: int | None = None) -> None:
    turns.check_latest(tx.session, turn)
    held = tx.session.turn and tx.session.turn.held
    if not held:
        raise Conflict(
            f"The session is {tx.session.state}, and has no held turn.",
            "To stop a turn that is not held, interrupt it.",
        )
    error = f"An operator failed the held turn{f' ({reason})' if reason else ''}. {held}"
    if tx.session.paused_by == _HELD:
        tx.move(RUNNING, "the held turn was failed")
    if tx.session.turn and tx.session.turn.cancelling:
        return turns.end_uncleanly(tx)
    return turns.end(tx, e.TurnEnded(outcome="failed", error=error))
