"""A session from its making to its deletion."""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.commands import Create, Fork, Metadata, Rewind, Title
from tenure.kernel.errors import (
    Conflict,
    DependencyUnavailable,
    InvalidArgument,
    NotFound,
    TenureError,
)
from tenure.kernel.events import Amounts, Payload
from tenure.kernel.identity import digest
from tenure.kernel.model import SessionState
from tenure.kernel.rules import budgets, turns
from tenure.kernel.states import (
    BY_REQUEST,
    CLOSED,
    COMPLETED,
    DRAINING,
    FAILED,
    IDLE,
    PAUSED,
    RUNNING,
)
from tenure.kernel.transaction import Directive, Transaction

EXPECTABLE = {
    "created_at": "has been deleted",
    "turns": "has gone on to another turn",
    "updated_at": "has changed",
}
"""The fields of a session that a command may depend on, with what another value means."""


def check_expected(session: SessionState, expected: Payload) -> None:
    for name, change in EXPECTABLE.items():
        if name in expected and expected[name] != getattr(session, name):
            raise Conflict(
                f"The session {session.key.id!r} that this was meant for {change}.",
                "Nothing was done. Look at the session again.",
            )


def create(
    tx: Transaction, command: Create, extra: Payload | None = None, *, provisional: bool = False
) -> None:
    """Makes the session unless it exists. A child or a fork has `extra` fields in its event.

    The sender of an early signal need not know what the session is to be made with. So it makes a
    `provisional` one, and leaves that choice to whoever comes next.
    """
    session, aliases = tx.session, tx.rules.aliases
    asked = command.agent and aliases.get(command.agent, command.agent)
    if session.exists and not (session.created.provisional and session.state not in CLOSED):
        if asked is not None and asked != aliases.get(session.agent, session.agent):
            raise Conflict(
                f"Session {session.key.id!r} belongs to agent {session.agent!r}.",
                f"Use a new session for agent {command.agent!r}.",
            )
        return
    agents = [name for name in tx.rules.agents if name not in aliases]
    agent = asked or next(iter(agents), None)
    if provisional:
        agent = agent or "default"
    elif agent not in agents and extra is None:
        if not agents:
            raise DependencyUnavailable("No host that runs an agent is up.", "Start one.")
        raise InvalidArgument(
            f"This host has no agent {agent!r}.", f"Its agents are: {', '.join(agents)}."
        )
    nonce = session.created.nonce or digest([tx.owner, tx.origin.request, list(session.key)])
    assert agent
    kind = e.SessionConfigured if session.exists else e.SessionCreated
    metadata = session.created.metadata if command.metadata is None else command.metadata
    created = kind(agent, metadata, nonce, command.budget or None, provisional=provisional)
    tx.emit(created.from_json(created.to_json() | extra) if extra else created)


def fork(tx: Transaction, command: Fork) -> None:
    if tx.session.exists:
        raise Conflict(f"Session {tx.session.key.id!r} exists.", "Fork to a new id.")
    create(tx, command.create, {"forked_from": command.source, "data": command.data})
    for turn in command.turns:
        tx.emit(e.TurnInherited.from_json(turn))
    for after, last in command.rewound:
        kept = command.kept_effects if last == command.rewound[-1][1] else ()
        tx.emit(e.SessionRewound(after, last, kept_effects=list(kept)))
    if command.title:
        tx.emit(e.SessionUpdated(command.title))


def update(tx: Transaction, *, title: Title | None = None, metadata: Metadata = None) -> None:
    if title is not None or metadata is not None:
        tx.emit(e.SessionUpdated(title, metadata))


def rewind(tx: Transaction, command: Rewind) -> None:
    """Takes turns out of the history, unless it has changed since the command was made."""
    session, rewound = tx.session, e.SessionRewound.from_json(command.event)
    check_rewindable(session)
    now = session.created.nonce, session.turns, session.rewound[-1:]
    if now != (command.nonce, rewound.last_turn, command.rewound):
        raise Conflict("The session's history changed meanwhile.", "Read it again, then rewind.")
    tx.emit(rewound)
    if session.state is FAILED:
        tx.move(IDLE, "rewound")


def check_rewindable(session: SessionState) -> None:
    if session.state in CLOSED:
        raise Conflict(f"The session is {session.state} and cannot be rewound.", "Fork it instead.")
    if session.created.parent:
        raise Conflict(
            "A sub-agent's session cannot be rewound.", "Rewind the session that started it."
        )
    if session.turn or session.waiting:
        raise Conflict(
            "The session is busy, and cannot be rewound.",
            "Withdraw its waiting inputs, interrupt its turn, and wait for that turn's result.",
        )


def interrupt(tx: Transaction, *, turn: int | None = None) -> bool:
    turns.check_latest(tx.session, turn)
    return turns.cancel(tx, "The turn was interrupted.")


def pause(tx: Transaction) -> None:
    """Pauses the session until a person resumes it, even one that was to resume by itself."""
    session = tx.session
    if session.resume_at is not None or (session.turn and session.turn.held):
        tx.emit(e.ResumeCancelled())
    else:
        tx.move(PAUSED, BY_REQUEST)


def resume(tx: Transaction) -> None:
    session = tx.session
    if session.state is not PAUSED:
        raise Conflict(
            f"A session cannot resume from {session.state} to {RUNNING}.",
            f"Only a {PAUSED} session can be resumed.",
        )
    has_failed = session.failed and not (session.failed.cancelling or session.waiting)
    tx.move(FAILED if has_failed else turns.working_state(session), "resumed")
    budgets.pay_what_waits(tx)


def top_up(tx: Transaction, amounts: Amounts) -> None:
    """Adds to the budget, and resumes a session that was paused for the lack of it."""
    budgets.top_up(tx, amounts)
    if tx.session.state is PAUSED and str(tx.session.paused_by).startswith(budgets.SPENT):
        resume(tx)


def close(tx: Transaction) -> None:
    """Drops what waits. A turn at work may still finish, if it needs no new call or answer."""
    session = tx.session
    tx.move(DRAINING, "closed")
    for name in list(session.schedules):
        tx.emit(e.ScheduleRemoved(name, turns.CLOSED_REASON))
    for input in turns.unpromoted(session):
        turns.drop(tx, input, "The session was closed.")
    if session.turn and (not session.turn.attempt or turns.has_question(session)):
        turns.cancel(tx, turns.CLOSED_REASON)


def archive(tx: Transaction) -> None:
    session = tx.session
    if session.state is not COMPLETED:
        raise Conflict(
            f"Only a {COMPLETED} session can be archived, and this one is {session.state}.",
            "Close it first.",
        )
    if not session.archived:
        tx.emit(e.SessionArchived())


def delete(tx: Transaction) -> None:
    """Deletes a session, unless it has work under way that another would miss."""
    session = tx.session
    if session.running or session.outbox or turns.open_children(session):
        raise Conflict(
            "The session has an effect, a sub-agent or a message under way.",
            "Close it, and delete it when that has ended.",
        )
    unfinished = [*turns.unpromoted(session), *(session.turn.inputs if session.turn else ())]
    if any(input.admitted.for_call for input in unfinished):
        raise Conflict(
            f"Session {session.created.parent!r} is waiting for this sub-agent.",
            "Close it, which tells its parent, and delete it when it has ended.",
        )
    cascade(tx)


def cascade(tx: Transaction) -> None:
    """Deletes a session whose relatives go too. A session that it starts must exist first."""
    session = tx.session
    kinds = {message.kind for message in session.outbox.values()}
    if session.running or kinds & {"start", "send", "signal", "schedule"}:
        raise Conflict("The session has an effect under way, or is starting another session.")
    tx.direct(Directive("fence"))
    tx.erased = True
    tx.session = SessionState(session.key)


def unknown_session(session_id: str) -> TenureError:
    return NotFound(f"There is no session {session_id!r}.", "A session is made by its first input.")
