"""A session as others see it: its row in the table of sessions, its snapshot and its results."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from msgspec import UNSET, convert

from tenure.kernel import events as e
from tenure.kernel.events import Event, Json, Payload
from tenure.kernel.model import QUESTION, SEND, SIGNAL, STARTED, TIMER, SessionState, TurnRecord
from tenure.kernel.results import Outcome, Pending, Result, Snapshot
from tenure.kernel.rules import budgets, questions, schedules, turns
from tenure.kernel.states import BY_REQUEST, COMPLETED, DRAINING, FAILED, HELD, PAUSED, QUARANTINED

_OUTCOMES = {outcome.value: outcome for outcome in Outcome}


class Summary(NamedTuple):
    """A session's row in the table of sessions, from which listings and recovery are served."""

    state: str
    agent: str
    turns: int
    queued: int
    pending: int
    created_at: float
    updated_at: float
    archived: bool
    active: bool
    """It has work that goes on with no one's help, which recovery must pick up.

    A held turn counts, so that a scan lets it see whether a new version of the app has come.
    """
    wake_at: float | None
    """When it next has something to do of its own accord."""
    metadata: Json
    app_version: str | None = None
    """The version of the app that began its unfinished turn."""
    substate: str | None = None
    """`HELD`, `QUARANTINED` or None."""


def summary(session: SessionState) -> Summary:
    ready_at, turn = turns.ready_at(session), session.turn
    open_work = turn and (turn.attempt or turns.awaited_limits(session) or turn.held)
    times = [ready_at] if ready_at else []
    if session.delayed:
        times += [input.admitted.due or 0 for input in session.delayed.values()]
    if session.timers.by_call and (earliest := session.timers.earliest()):
        times.append(earliest[0])
    if session.resume_at is not None:
        times.append(session.resume_at)
    if session.schedules:
        times += schedules.next_ticks(session).values()
    return Summary(
        str(session.state),
        session.created.agent,
        session.turns,
        len(session.waiting),
        len(session.questions),
        session.created_at,
        session.updated_at,
        session.archived,
        bool(ready_at == 0 or open_work or session.running or session.outbox),
        min(times) if times else None,
        session.created.metadata,
        first_version(turn),
        _substate(session) if turn and not turn.attempt else None,
    )


def _substate(session: SessionState) -> str | None:
    if session.turn and session.turn.held:
        return HELD
    return QUARANTINED if turns.waits_in_quarantine(session) else None


def first_version(turn: TurnRecord | None) -> str | None:
    """The version that began a turn's record, and whose path the turn may therefore still need."""
    return (turn.inherited_from or turn.app_version) if turn else None


def snapshot(session: SessionState, epoch: int) -> Snapshot:
    id = session.key.id
    return Snapshot(
        session_id=id,
        state=session.state,
        last_seq=session.seq,
        epoch=epoch,
        queue=[input.id for input in turns.unpromoted(session)],
        pending=open_questions(session),
        running=[input.id for input in session.turn.inputs] if session.turn else [],
        agent=session.agent,
        metadata=session.created.metadata,
        turns=session.turns,
        waiting_for=waiting_for(session),
        budget=budgets.remaining(session),
        archived=session.archived,
        children=[call.spec.session for call in turns.open_children(session)],
        parent=session.created.parent,
        resume_at=session.resume_at,
        text_question=questions.next_to_answer(session),
        awaited_signals=list(dict.fromkeys(session.receivers.values())),
        unread_signals=dict(Counter(signal["name"] for signal in session.signals)),
        app_version=first_version(session.turn),
        held=session.turn.held if session.turn else None,
        title=session.title,
        spent=dict(session.spent),
        created_at=session.created_at,
        updated_at=session.updated_at,
        quarantined=turns.waits_in_quarantine(session),
    )


def open_questions(session: SessionState) -> list[Pending]:
    found = []
    for id, row in session.questions.items():
        if row["kind"] == "confirmation":
            row = row | {"runs_again": questions.runs_again(session, session.calls[row["call"]])}
        found.append(pending(session.key.id, id, row))
    return found


def pending(session_id: str, id: str, row: Payload) -> Pending:
    """An open question, from its row."""
    return Pending(id, session_id, **{name: row[name] for name in row if name != "call"})


def result(event: Event) -> Result:
    """The result in the event that ended an input."""
    if event.type == e.InputDropped.TYPE:
        return Result(Outcome.DROPPED, error=e.InputDropped.from_json(event.payload).reason)
    ended = convert(event.payload, e.TurnEnded)  # A turn that a fork inherits has these fields too.
    return Result(_OUTCOMES[ended.outcome], _or_none(ended.output), ended.error, ended.spent)


def waiting_for(session: SessionState) -> str:
    """What must happen before the session goes on, in one sentence."""
    turn = session.turn
    if session.state is COMPLETED:
        return "Nothing: it is closed."
    if turn and turn.held:
        return f"A version of the app that fits turn {turn.number}, which is held. {turn.held}"
    if session.resume_at is not None:
        return f"Its own next try, or a resume: it is paused ({session.paused_by})."
    if session.state is PAUSED:
        way_out = "A top-up" if str(session.paused_by).startswith(budgets.SPENT) else "A resume"
        why = "by a person or a program" if session.paused_by == BY_REQUEST else session.paused_by
        return f"{way_out}: it is paused ({why})."
    if turn is None:
        if session.waiting:
            return f"A free slot on a host that runs agent {session.agent!r}."
        if session.state is FAILED:
            return "A retry or a new input: its last turn failed."
        if session.schedules:
            return "A schedule's next tick, or a new input."
        return "A delayed input's time, or a new input." if session.delayed else "An input."
    if turn.cancelling or session.state is DRAINING:
        return f"Turn {turn.number} to stop."
    for id, row in session.questions.items():
        if session.calls[row["call"]].scope == turn.scope:
            if row["kind"] == "approval":
                return f"A person to approve or deny {row['name']!r} ({id})."
            if row["kind"] == QUESTION:
                return f"A person to answer a question ({id})."
            return f"A person to say whether effect {row['name']!r} took place ({id})."
    if limits := turns.awaited_limits(session):
        return f"A share of limit {' or '.join(map(repr, limits))}, in turn {turn.number}."
    if turns.waits_in_quarantine(session):
        return (
            f"Its round in quarantine: turn {turn.number} was running in "
            f"{turn.deaths} crashes, and such turns resume in groups until the cause is found."
        )
    if turns.ready_at(session) == 0:
        return f"A free slot on a host that runs agent {session.agent!r}."
    for name in session.receivers.values():
        return f"The signal {name!r}."
    for call in session.calls.values():
        awaited = call.kind != TIMER and "abandoned" not in turn.marks.get(call.id, ())
        if call.status == STARTED and call.scope == turn.scope and awaited:
            if call.spec.site in (SEND, SIGNAL):  # It sleeps between two offers of a message.
                return f"Room in the session that turn {turn.number} is sending to."
            return f"The end of {call.kind} {call.name!r} in turn {turn.number}."
    return f"The agent's own code, in turn {turn.number}."


def _or_none(value: Json) -> Json:
    return None if value is UNSET else value
