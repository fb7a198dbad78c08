"""Signals: what the world sends to a session, for a turn to `receive`.

A signal is unread until the session gives it to a `receive`. That call's result then holds it. If
the agent stops waiting before the result has had its place in the order, the attempt says so, and
the signal is unread again.
"""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.commands import Create, Signal, StopReceiving
from tenure.kernel.errors import Conflict, RateLimited
from tenure.kernel.events import CallSpec
from tenure.kernel.identity import digest, signal_row_id
from tenure.kernel.model import COMPLETED, SIGNALS, STARTED, Call
from tenure.kernel.rules import lifecycle
from tenure.kernel.states import CLOSED
from tenure.kernel.transaction import Transaction

UNREAD_MAX = 1024


def admit(tx: Transaction, command: Signal) -> None:
    """Stores a signal, making the session if need be. The same one again changes nothing."""
    session, name, id = tx.session, command.name, command.id or tx.origin.request
    assert id
    fingerprint = digest(command.value)
    if row := tx.row(SIGNALS, signal_row_id(name, id)):
        if row["digest"] != fingerprint:
            raise Conflict(
                f"Signal {name!r} was already sent as {id!r} with another value.",
                "Give a new signal a new id.",
            )
        return
    if command.create != Create():
        lifecycle.create(tx, command.create)
    elif not session.exists:
        lifecycle.create(tx, command.create, provisional=True)
    if name not in session.receivers.values():
        _check_room(tx)
    tx.emit(e.SignalAdmitted(id, name, command.value, fingerprint))
    _match(tx, name)


def receive(tx: Transaction, spec: CallSpec, timeout: float | None) -> None:
    """Opens a `receive`. A signal that is there already comes before any timeout."""
    started = e.ItemStarted(*spec.values())
    started.due = None if timeout is None else tx.now + timeout
    tx.emit(started)
    _match(tx, spec.name)
    if timeout == 0 and spec.call in tx.session.receivers:
        expire(tx, tx.session.calls[spec.call])


def expire(tx: Transaction, call: Call) -> None:
    tx.emit(e.ItemFailed(*call.ref, reason=f"No signal {call.name!r} came in time."))


def stop_receiving(tx: Transaction, command: StopReceiving) -> None:
    """Closes a `receive` that the agent has given up on, and takes back any signal that it holds.

    A turn that has come to wait since then has had every result, so that signal is spent.
    """
    call, turn = tx.session.calls.get(command.call), tx.session.turn
    assert turn
    if call and (
        call.status == STARTED or (call.status == COMPLETED and call.changed > turn.suspended)
    ):
        tx.emit(e.ItemCleared(*call.ref))
        _match(tx, call.name)


def _check_room(tx: Transaction) -> None:
    session = tx.session
    if session.state in CLOSED:
        raise Conflict(f"The session is {session.state} and takes no signal.", "Use a new session.")
    if len(session.signals) >= UNREAD_MAX:
        raise RateLimited(
            f"The session already holds {UNREAD_MAX:,} unread signals.",
            "Send it again once its agent has received some.",
        )


def _match(tx: Transaction, name: str) -> None:
    """Gives the oldest unread signal of a name to the oldest `receive` that waits for it.

    One is enough, since no name has both unread signals and open calls between two commands.
    """
    session = tx.session
    signal = next((each for each in session.signals if each["name"] == name), None)
    call = signal and next((id for id, each in session.receivers.items() if each == name), None)
    if signal and call:
        given = {"id": signal["id"], "seq": signal["seq"]}
        tx.emit(e.ItemCompleted(*session.calls[call].ref, value=signal["value"], signal=given))
