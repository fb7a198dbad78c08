"""A session from its making to its deletion."""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.commands import Create, Fork
from tenure.kernel.errors import (
    Conflict,
    DependencyUnavailable,
    InvalidArgument,
    NotFound,
    TenureError,
)
from tenure.kernel.events import Payload
from tenure.kernel.identity import digest
from tenure.kernel.model import SessionState
from tenure.kernel.rules import turns
from tenure.kernel.states import COMPLETED, DRAINING, PAUSED, RUNNING
from tenure.kernel.transaction import Signal, Transaction


def create(change: Transaction, command: Create, extra: Payload | None = None) -> None:
    session, aliases = change.session, change.rules.aliases
    asked = command.agent and aliases.get(command.agent, command.agent)
    if session.about:
        if asked not in (None, aliases.get(session.agent, session.agent)):
            raise Conflict(
                f"Session {session.key.id!r} belongs to agent {session.agent!r}.",
                f"Use a new session for agent {command.agent!r}.",
            )
        return
    agents = [name for name in change.rules.agents if name not in aliases]
    agent = asked or next(iter(agents), None)
    if agent not in agents and extra is None:
        if not agents:
            raise DependencyUnavailable("No host that runs an agent is up.", "Start one.")
        raise InvalidArgument(
            f"This host has no agent {agent!r}.", f"Its agents are: {', '.join(agents)}."
        )
    nonce = digest([change.owner, change.origin.request, list(session.key)])
    about = {"agent": agent, "metadata": command.metadata, "nonce": nonce}
    if command.budget:
        about["budget"] = command.budget
    change.emit(e.CREATED, about | (extra or {}))


def fork(change: Transaction, command: Fork) -> None:
    if change.session.about:
        raise Conflict(f"Session {change.session.key.id!r} exists.", "Fork to a new id.")
    create(change, command.create, {"forked_from": command.source, "data": command.data})
    for turn in command.turns:
        change.emit(e.TURN_INHERITED, turn)


def interrupt(change: Transaction) -> bool:
    return turns.cancel(change, "The turn was interrupted.")


def pause(change: Transaction) -> None:
    change.move(PAUSED, "request")


def resume(change: Transaction) -> None:
    session = change.session
    if session.state is not PAUSED:
        raise Conflict(
            f"A session cannot resume from {session.state} to {RUNNING}.",
            f"Only a {PAUSED} session can be resumed.",
        )
    change.move(turns.working_state(session), "resumed")


def close(change: Transaction) -> None:
    """A turn that is at work may still finish, if it needs no new call and no answer."""
    session = change.session
    change.move(DRAINING, "closed")
    for part in turns.unpromoted(session):
        turns.drop(change, part, "The session was closed.")
    if session.turn and (not session.turn.attempt or turns.has_question(session)):
        turns.cancel(change, turns.CLOSED_REASON)


def archive(change: Transaction) -> None:
    session = change.session
    if session.state is not COMPLETED:
        raise Conflict(
            f"Only a {COMPLETED} session can be archived, and this one is {session.state}.",
            "Close it first.",
        )
    if not session.archived:
        change.emit(e.ARCHIVED, {})


def delete(change: Transaction) -> None:
    session = change.session
    if session.running or session.letters or turns.open_children(session):
        raise Conflict(
            "The session has an effect or a sub-agent under way.",
            "Close it, and delete it when that has ended.",
        )
    unfinished = [*turns.unpromoted(session), *(session.turn.inputs if session.turn else ())]
    if any("for_call" in part.about for part in unfinished):
        raise Conflict(
            f"Session {session.about['parent']!r} is waiting for this sub-agent.",
            "Close it, which tells its parent, and delete it when it has ended.",
        )
    cascade(change)


def cascade(change: Transaction) -> None:
    """Deletes a session whose relatives go too. A sub-agent that it starts must exist first."""
    session = change.session
    if session.running or any(letter["kind"] == "start" for letter in session.letters.values()):
        raise Conflict("The session has an effect under way, or is starting a sub-agent.")
    change.signal(Signal("fence"))
    change.erased = True
    change.session = SessionState(session.key)


def unknown_session(session_id: str) -> TenureError:
    return NotFound(f"There is no session {session_id!r}.", "A session is made by its first input.")
