"""Starting, suspending, cancelling and ending turns. A session has one turn, or none."""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.commands import End, Overdue, Resume, Run, Suspend
from tenure.kernel.events import Payload
from tenure.kernel.model import APPROVAL, CHILD, STARTED, Call, Input, SessionState
from tenure.kernel.rules import effects, outbox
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
from tenure.kernel.transaction import AttemptSpec, Signal, Transaction

CLOSED_REASON = "The session was closed."
DEATHS_TO_ISOLATE = 2
DEATHS_TO_FAIL = 5
DEATHS_MAX = 20
"""A turn fails after so many even if it never ran apart from the other suspects."""

_OF_A_CANCEL = ("cleanup", "refused")


def ready_at(session: SessionState) -> float | None:
    """From when the session could use a slot: 0 for at once, None if it has no use for one."""
    turn = session.turn
    if turn and turn.cancelling:
        return None if turn.attempt else 0
    if session.state is PAUSED or session.state in CLOSED:
        return None
    if turn:
        return None if turn.attempt or turn.idle else 0
    if session.waiting:
        return float(session.waiting[0][-1].about.get("quiet_until", 0))
    return None


def is_suspect(session: SessionState) -> bool:
    return bool(session.turn and session.turn.deaths >= DEATHS_TO_ISOLATE)


def has_question(session: SessionState) -> bool:
    """Whether the current turn is waiting for a person. Earlier turns' questions hold no one up."""
    turn = session.turn
    return turn is not None and any(
        session.calls[row["call"]].scope == turn.scope for row in session.questions.values()
    )


def question_of(session: SessionState, call: Call) -> Payload:
    """What the event that closes an approval repeats of it, so that it can be shown on its own."""
    assert call.pending
    row = session.questions[call.pending]
    return {"id": call.pending} | ({"to": row["to"]} if "to" in row else {})


def working_state(session: SessionState) -> State:
    if session.turn is None:
        return IDLE
    return WAITING_APPROVAL if session.questions and has_question(session) else RUNNING


def unpromoted(session: SessionState) -> list[Input]:
    return [part for entry in session.waiting for part in entry] + [*session.delayed.values()]


def open_children(session: SessionState) -> list[Call]:
    if session.turn is None:
        return []
    return [call for call in session.calls.values() if call.kind == CHILD and call.blocks]


def run(change: Transaction, command: Run) -> None:
    """An attempt that is still in memory goes on where it was. Any other starts from the top."""
    session, resumed = change.session, change.session.turn
    if resumed:
        payload = {"turn": resumed.number, "alone": command.alone}
        if change.in_memory:
            change.emit(e.TURN_RESUMED, payload | {"attempt": change.in_memory})
            return change.signal(Signal("resume"))
        change.emit(e.TURN_RESUMED, payload)
    else:
        if session.state is FAILED:
            change.move(IDLE, "next input")
        number = session.turns + 1
        for part in session.waiting[0][:]:
            change.emit(e.INPUT_PROMOTED, {"input_id": part.id, "turn": number})
        change.move(RUNNING, "input promoted")
        change.emit(e.TURN_STARTED, {"turn": number})
    change.in_memory = session.seq
    return change.actions.append(_spec(session, resumed=resumed is not None))


def _spec(session: SessionState, *, resumed: bool) -> AttemptSpec:
    turn, about = session.turn, session.about
    assert turn
    return AttemptSpec(
        session.key,
        about["agent"],
        about["metadata"],
        turn.number,
        turn.attempt,
        f"{about['nonce']}:{turn.nonce}:{turn.scope}",
        [part.id for part in turn.inputs],
        turn.contents,
        session.data,
        {id: call for id, call in session.calls.items() if call.scope == turn.scope},
        turn.marks.copy(),
        turn.clock_reads.copy(),
        turn.first_started_at or turn.started_at,
        resumed,
        turn.cancelled,
        "parent" in about,
        "seconds" in session.budget or "seconds" in turn.budget or about.get("metered", False),
        turn.trace_id,
        session.history_depth,
    )


def drop(change: Transaction, part: Input, reason: str) -> None:
    change.emit(e.INPUT_DROPPED, {"input_id": part.id, "reason": reason})
    outbox.tell_parent(change, part, "dropped", {"error": reason})


def suspend(change: Transaction, command: Suspend) -> None:
    """An attempt that waits stays in memory, until its actor fences it."""
    turn, reason = change.session.turn, str(command.reason)
    assert turn
    if reason in ("died", "shutdown"):
        change.signal(Signal("fence"))
    if reason == "died":
        orphan(change, blame=True)
        return after_death(change)
    if reason == "waiting" and turn.changed > command.heard:
        reason = "ready"
    waiting = {"effects": list(command.effects)} if command.effects else {}
    change.emit(e.TURN_SUSPENDED, {"turn": turn.number, "reason": reason} | waiting)
    if change.session.state is DRAINING:
        cancel(change, CLOSED_REASON)
    return None


def resume(change: Transaction, command: Resume) -> None:
    if (turn := change.session.turn) and turn.idle:
        change.emit(e.TURN_SUSPENDED, {"turn": turn.number, "reason": "ready"})


def orphan(change: Transaction, *, blame: bool) -> None:
    """Clears the claim of an attempt that started and will never end."""
    turn = change.session.turn
    assert turn
    payload = {"turn": turn.number, "attempt": turn.attempt, "deaths": turn.deaths + blame}
    change.emit(e.ORPHAN_DETECTED, payload)


def after_death(change: Transaction) -> None:
    """The turn replays, unless it has been shown to take down whatever runs it."""
    session, turn = change.session, change.session.turn
    assert turn
    if session.state is DRAINING or turn.cancelling:
        cancel(change, CLOSED_REASON)
    if session.turn is None or turn.deaths < (DEATHS_TO_FAIL if turn.alone else DEATHS_MAX):
        return
    if turn.cancelling:
        _end_uncleanly(change)
    elif has_question(session):
        # At the crash limit, a turn with an open question is suspended until the answer.
        change.emit(e.TURN_SUSPENDED, {"turn": turn.number, "reason": "waiting"})
    else:
        who = "The turn" if turn.alone else "The turn, or one that ran beside it,"
        error = (
            f"{who} took its actor or process down {turn.deaths} times in a row with no new "
            "result. Mend the agent, then retry the turn."
        )
        end(change, "failed", {"error": error})


def cancel(change: Transaction, reason: str) -> bool:
    """Returns whether there was a turn to cancel. The first reason wins.

    A turn that is out of memory is replayed, so that it can clean up. A host that runs no agent
    leaves that to one that does.
    """
    session, turn = change.session, change.session.turn
    if turn is None:
        return False
    if not turn.cancelling:
        change.emit(e.TURN_CANCELLING, {"turn": turn.number, "reason": reason})
        change.signal(Signal("cancel", cancelled=turn.cancelled))
        for call in list(session.calls.values()):
            if "in_cleanup" not in call.about:
                call_off(change, call)
    if not turn.attempt and change.rules.agents and session.agent not in change.rules.agents:
        _end_uncleanly(change)
    return True


def _end_uncleanly(change: Transaction) -> None:
    assert change.session.turn
    end(change, "cancelled", {"error": change.session.turn.cancelling, "cleanup": "incomplete"})


def overdue(change: Transaction, command: Overdue) -> None:
    turn = change.session.turn
    if turn is None or turn.attempt != command.attempt:
        return
    if turn.cancelling:
        _end_uncleanly(change)
    else:
        cancel(change, CLOSED_REASON)


def ended(change: Transaction, command: End) -> None:
    turn = change.session.turn
    assert turn
    if turn.cancelling:
        kept = {name: command.details[name] for name in _OF_A_CANCEL if name in command.details}
        end(change, "cancelled", {"error": turn.cancelling} | kept, fence=False)
    else:
        end(change, command.outcome, command.details, fence=False)


def end(change: Transaction, outcome: str, details: Payload, *, fence: bool = True) -> None:
    session, turn = change.session, change.session.turn
    assert turn
    if fence:
        change.signal(Signal("fence", cancelled=turn.cancelled))
    change.in_memory = 0
    for call in list(session.calls.values()):
        if call.unsettled:
            effects.abandon(change, call)
        elif call.status == STARTED:
            call_off(change, call)
    if outcome == "failed" or (outcome == "cancelled" and "parent" in session.about):
        details = {"causes": []} | details
    input_ids = [part.id for part in turn.inputs]
    if outcome == "cancelled" and change.said and (said := change.said(session.key, input_ids[0])):
        details = details | {"said": said}
    change.emit(
        e.TURN_ENDED, {"turn": turn.number, "input_ids": input_ids, "outcome": outcome} | details
    )
    for part in turn.inputs:
        outbox.tell_parent(change, part, outcome, details)
    if session.state in (RUNNING, WAITING_APPROVAL):
        change.move(FAILED if outcome == "failed" else IDLE, f"turn {outcome}")


def call_off(change: Transaction, call: Call) -> None:
    """Withdraws an open approval, or tells a child to stop."""
    if call.kind == APPROVAL and call.status == STARTED:
        change.emit(e.APPROVAL_CANCELLED, {"call": call.id} | question_of(change.session, call))
        outbox.relay_question(change)
    elif call.kind == CHILD and call.status == STARTED and not call.cancelling:
        outbox.post(change, call.about["session"], "cancel", {"call": call.id})
