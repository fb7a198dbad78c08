"""Starting, suspending, cancelling and ending turns. A session has one turn, or none."""

from __future__ import annotations

from msgspec.structs import replace

from tenure.kernel import events as e
from tenure.kernel.commands import End, Overdue, Resume, Run, Suspend
from tenure.kernel.errors import Conflict
from tenure.kernel.evolve import can_be_retried
from tenure.kernel.model import (
    APPROVAL,
    CHILD,
    QUESTION,
    RECEIVE,
    STARTED,
    STEP,
    Call,
    Input,
    SessionState,
    TurnRecord,
)
from tenure.kernel.results import text_of
from tenure.kernel.rules import budgets, effects, outbox
from tenure.kernel.states import (
    CLOSED,
    DRAINING,
    FAILED,
    IDLE,
    PAUSED,
    RUNNING,
    WAITING_APPROVAL,
    State,
)
from tenure.kernel.transaction import AttemptSpec, Directive, Transaction

CLOSED_REASON = "The session was closed."
DROPPED_TEXT_MAX = 200
DEATHS_TO_QUARANTINE = 2
"""A turn that was running in so many crashes, with no result between them, goes in quarantine."""
DEATHS_TO_FAIL = 5
"""It fails after so many, if no other turn in quarantine was running at the last."""
DEATHS_MAX = 20
"""A turn fails after so many even if it never ran apart from the others in quarantine."""


def ready_at(session: SessionState) -> float | None:
    """From when the session could use a slot: 0 for at once, None if it has no use for one."""
    turn = session.turn
    if turn and turn.cancelling:
        return None if turn.attempt or turn.held else 0
    if session.state is PAUSED or session.state in CLOSED:
        return None
    if turn:
        return None if turn.attempt or turn.idle else 0
    if session.waiting:
        return session.waiting[0][-1].admitted.quiet_until or 0.0
    return None


def awaited_limits(session: SessionState) -> list[str]:
    """The shared limits that hold its turn up. Only its host knows when they have room."""
    turn = session.turn
    waits = turn and turn.idle and not turn.cancelling and session.state is not PAUSED
    return turn.limits if turn and waits else []


def priority(session: SessionState) -> int:
    """The highest of its inputs' priorities, since an urgent input waits for those before it."""
    running = session.turn.inputs if session.turn else []
    inputs = (input for entry in (running, *session.waiting) for input in entry)
    return max((input.admitted.priority for input in inputs), default=0)


def in_quarantine(session: SessionState) -> bool:
    """Whether its turn is in quarantine."""
    return bool(session.turn and session.turn.deaths >= DEATHS_TO_QUARANTINE)


def waits_in_quarantine(session: SessionState) -> bool:
    return ready_at(session) == 0 and in_quarantine(session)


def check_latest(session: SessionState, turn: int | None) -> None:
    """Refuses a command that names a turn, unless that is the session's latest."""
    if turn is not None and turn != session.turns:
        raise Conflict(
            f"This was meant for turn {turn}, but the session's latest is turn {session.turns}.",
            "Nothing was done. Look at the session again.",
        )


def has_question(session: SessionState) -> bool:
    """Whether the current turn is waiting for a person. Earlier turns' questions hold no one up."""
    turn = session.turn
    return turn is not None and any(
        session.calls[row["call"]].scope == turn.scope for row in session.questions.values()
    )


def question_of(session: SessionState, call: Call) -> tuple[str, str | None]:
    """The id of an open question, and whom it is put to. The event that closes it repeats both."""
    assert call.pending
    return call.pending, session.questions[call.pending].get("to")


def working_state(session: SessionState) -> State:
    """The state that its turn calls for, unless it is paused or closed."""
    if session.turn is None:
        return IDLE
    return WAITING_APPROVAL if session.questions and has_question(session) else RUNNING


def unpromoted(session: SessionState) -> list[Input]:
    """The inputs that no turn has yet: the queue, and then the delayed ones."""
    return [input for entry in session.waiting for input in entry] + [*session.delayed.values()]


def senders(turn: TurnRecord | None, *others: str) -> list[str]:
    """The subjects behind a turn's inputs, and `others`, without the owner."""
    inputs = turn.inputs if turn else []
    return sorted({*others}.union(*(input.admitted.senders for input in inputs)) - {e.LOCAL})


def open_children(session: SessionState) -> list[Call]:
    if session.turn is None:
        return []
    return [call for call in session.calls.values() if call.kind == CHILD and call.blocks]


def run(tx: Transaction, command: Run) -> None:
    """Starts the next turn, or resumes the open one.

    An attempt that is still in memory goes on where it was. Any other starts from the top.
    """
    session, resumed = tx.session, tx.session.turn
    if resumed:
        tx.emit(e.TurnResumed(resumed.number, command.alone, tx.in_memory or None))
        if tx.in_memory:
            return tx.direct(Directive("resume"))
    else:
        if session.state is FAILED:
            tx.move(IDLE, "next input")
        number = session.turns + 1
        for input in session.waiting[0][:]:
            tx.emit(e.InputPromoted(input.id, number))
        tx.move(RUNNING, "input promoted")
        tx.emit(e.TurnStarted(number, command.app_version))
    tx.in_memory = session.seq
    tx.actions.append(_spec(session, command.app_version, resumed=resumed is not None))
    return budgets.renew(tx) if session.calls and not resumed else None


def _spec(session: SessionState, run_on: str | None, *, resumed: bool) -> AttemptSpec:
    turn, created = session.turn, session.created
    assert turn
    return AttemptSpec(
        session.key,
        created.agent,
        session.turn_metadata,
        turn.number,
        turn.attempt,
        f"{created.nonce}:{turn.nonce}:{turn.scope}",
        [input.id for input in turn.inputs],
        turn.contents,
        session.data,
        {id: call for id, call in session.calls.items() if call.scope == turn.scope},
        turn.marks.copy(),
        turn.clock_reads.copy(),
        turn.first_started_at or turn.started_at,
        resumed,
        turn.cancelled,
        created.parent is not None,
        "seconds" in session.budget or "seconds" in turn.budget or bool(created.metered),
        turn.trace_id,
        session.history_depth,
        session.rewound,
        session.undone,
        session.kept_effects,
        turn.client,
        turn.app_version,
        turn.adopted_by,
        turn.patches.copy(),
        run_on,
        turn.deaths,
        turn.inputs[0].admitted.limits if created.parent else None,
        bool(session.budget or turn.budget or created.funded),
        bool(session.waiting and unread_steering(session)),
    )


def unread_steering(session: SessionState) -> list[Input]:
    return [entry[0] for entry in session.waiting if entry[0].admitted.policy == "steer"]


def drop(tx: Transaction, input: Input, reason: str) -> None:
    content = input.admitted.content
    text = "" if content is None else text_of([content])[:DROPPED_TEXT_MAX]
    tx.emit(e.InputDropped(input.id, reason, text))
    outbox.tell_parent(tx, input, e.TurnEnded(outcome="dropped", error=reason))


def suspend(tx: Transaction, command: Suspend) -> None:
    """Takes the turn's slot away. An attempt that waits stays in memory, until it is fenced."""
    turn, reason = tx.session.turn, str(command.reason)
    assert turn
    if reason in ("died", "shutdown", "moved"):
        tx.direct(Directive("fence"))
    if reason == "died":
        orphan(tx, blame=True)
        return after_death(tx)
    if reason == "waiting" and turn.changed > command.seen:
        reason = "ready"
    limits = list(command.limits) if reason == "waiting" else []
    tx.emit(e.TurnSuspended(turn.number, reason, list(command.effects), limits=limits))
    if tx.session.state is DRAINING:
        cancel(tx, CLOSED_REASON)
    return None


def resume(tx: Transaction, command: Resume) -> None:
    """Has a turn that was waiting ask for a slot again."""
    if (turn := tx.session.turn) and turn.idle:
        tx.emit(e.TurnSuspended(turn.number, "ready"))


def orphan(tx: Transaction, *, blame: bool) -> None:
    """Clears the claim of an attempt that started and will never end."""
    turn = tx.session.turn
    assert turn
    tx.emit(e.OrphanDetected(turn.number, turn.attempt, turn.deaths + blame))


def after_death(tx: Transaction) -> None:
    """Leaves an orphaned turn to replay, unless it has been shown to crash whatever runs it."""
    session, turn = tx.session, tx.session.turn
    assert turn
    if session.state is DRAINING or turn.cancelling:
        cancel(tx, CLOSED_REASON)
    if session.turn is None or turn.deaths < (DEATHS_TO_FAIL if turn.alone else DEATHS_MAX):
        return
    if turn.cancelling:
        end_uncleanly(tx)
    elif has_question(session):
        # At the crash limit, a turn with an open question is suspended until the answer.
        tx.emit(e.TurnSuspended(turn.number, "waiting"))
    else:
        who = "The turn" if turn.alone else "The turn, or one that ran beside it,"
        error = (
            f"{who} took its actor or process down {turn.deaths} times in a row with no new "
            "result. Mend the agent, then retry the turn."
        )
        end(tx, e.TurnEnded(outcome="failed", error=error))


def cancel(tx: Transaction, reason: str) -> bool:
    """Tells the turn to stop, and returns whether there was one. The first reason wins.

    A turn that is out of memory is replayed, so that it can clean up. A host that runs no agent
    leaves that to one that does.
    """
    session, turn = tx.session, tx.session.turn
    if turn is None:
        return False
    if not turn.cancelling:
        tx.emit(e.TurnCancelling(turn.number, reason))
        if turn.held:
            tx.move(RUNNING, "the held turn was cancelled")
        tx.direct(Directive("cancel", cancelled=turn.cancelled))
        for call in list(session.calls.values()):
            if not call.spec.in_cleanup:
                call_off(tx, call)
    if not turn.attempt and tx.rules.agents and session.agent not in tx.rules.agents:
        end_uncleanly(tx)
    return True


def end_uncleanly(tx: Transaction) -> None:
    assert tx.session.turn
    end(
        tx, e.TurnEnded(outcome="cancelled", error=tx.session.turn.cancelling, cleanup="incomplete")
    )


def overdue(tx: Transaction, command: Overdue) -> None:
    """Cancels a turn that has outlasted a close, and ends one that has outlasted its cancel."""
    turn = tx.session.turn
    if turn is None or turn.attempt != command.attempt:
        return
    if turn.cancelling:
        end_uncleanly(tx)
    else:
        cancel(tx, CLOSED_REASON)


def ended(tx: Transaction, command: End) -> None:
    """Ends the turn as its attempt reports, unless a cancel was committed first."""
    turn, data = tx.session.turn, replace(command.data)
    assert turn
    if turn.cancelling:
        data = e.TurnEnded(
            outcome="cancelled", error=turn.cancelling, cleanup=data.cleanup, refused=data.refused
        )
    end(tx, data, fence=False)


def end(tx: Transaction, data: e.TurnEnded, *, fence: bool = True) -> None:
    """Closes what the turn has left open, completes `data` and logs it, and tells any parent."""
    session, turn, outcome = tx.session, tx.session.turn, data.outcome
    assert turn
    if fence:
        tx.direct(Directive("fence", cancelled=turn.cancelled))
    tx.in_memory = 0
    for call in list(session.calls.values()):
        if call.kind == STEP:
            continue
        if call.unsettled:
            effects.abandon(tx, call)
        elif call.status == STARTED:
            call_off(tx, call)
    data.turn, data.input_ids = turn.number, [input.id for input in turn.inputs]
    data.kept_effects, data.spent = session.kept_effects, turn.spent
    if can_be_retried(session, outcome):
        data.causes = data.causes or []
    if outcome != "succeeded":
        took = ((call.name, call.outcome.signal) for call in session.calls.values())
        data.signals = [{"name": name, "id": signal["id"]} for name, signal in took if signal]
    if outcome == "cancelled" and tx.kept_text:
        data.said = tx.kept_text(session.key, data.input_ids[0])
    if data.refused and not turn.cancelling:
        data = data.ending_with("cleanup", "said")
    tx.emit(data)
    for input in turn.inputs:
        outbox.tell_parent(tx, input, data)
    if session.state in (RUNNING, WAITING_APPROVAL):
        tx.move(FAILED if outcome == "failed" else IDLE, f"turn {outcome}")


def call_off(tx: Transaction, call: Call) -> None:
    """Withdraws an open approval, question or `receive`, or tells a child to stop."""
    if call.kind == APPROVAL and call.status == STARTED:
        id, to = question_of(tx.session, call)
        outbox.emit_and_relay(tx, e.ApprovalCancelled(call.id, id=id, to=to))
    elif call.kind == QUESTION and call.status == STARTED:
        id, to = question_of(tx.session, call)
        outbox.emit_and_relay(tx, e.QuestionCancelled(*call.ref, id=id, to=to))
    elif call.kind == RECEIVE and call.status == STARTED:
        tx.emit(e.ItemCleared(*call.ref))
    elif call.kind == CHILD and call.status == STARTED and not call.cancelling:
        outbox.post(tx, call.spec.session, "cancel", e.CallEvent(call.id))
