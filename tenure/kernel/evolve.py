"""Folds events into a session. A live session and a replay both come through here."""

from __future__ import annotations

from collections.abc import Callable

from tenure.kernel import events as e
from tenure.kernel import record
from tenure.kernel.errors import CannotStart
from tenure.kernel.events import Event
from tenure.kernel.identity import digest
from tenure.kernel.model import INPUTS, TURNS, Input, SessionState, TurnState, restore
from tenure.kernel.patch import patched
from tenure.kernel.states import PAUSED, State

REQUESTS_REMEMBERED = 256


def apply(session: SessionState, event: Event) -> None:
    fold = _FOLDS.get(event.type)
    if fold is None or event.version != 1:
        raise CannotStart(
            f"Event {event.seq} of session {session.key.id!r} was written by a newer Tenure.",
            "Upgrade Tenure.",
        )
    fold(session, event)
    session.seq = event.seq
    if event.request and event.type in _ACTS_ONCE:
        session.requests[event.request] = None
        if len(session.requests) > REQUESTS_REMEMBERED:
            del session.requests[next(iter(session.requests))]


def turn_row_id(number: int) -> str:
    return f"{number:012d}"


def _created(session: SessionState, event: Event) -> None:
    session.about = {name: value for name, value in event.payload.items() if name != "data"}
    session.data = event.payload.get("data", {})
    session.budget = dict(event.payload.get("budget") or {})
    session.created_at = session.updated_at = event.time


def _archived(session: SessionState, event: Event) -> None:
    session.archived = True


def _snapshot(session: SessionState, event: Event) -> None:
    restore(session, event.payload["session"])
    session.rows.update(((table, id), row) for table, id, row in event.payload["rows"])


def _truncated(session: SessionState, event: Event) -> None:
    seq = event.seq
    session.waiting = [[part._replace(suspect=seq) for part in entry] for entry in session.waiting]
    session.delayed = {id: part._replace(suspect=seq) for id, part in session.delayed.items()}
    for turn in (session.turn, session.failed):
        if turn:
            turn.suspect = seq
    for id, letter in session.letters.items():
        if letter["kind"] == "start":
            session.letters[id] = letter | {"body": letter["body"] | {"suspect": True}}


def _history_read(session: SessionState, event: Event) -> None:
    session.history_depth = max(session.history_depth, event.payload["depth"])


def _state_changed(session: SessionState, event: Event) -> None:
    session.state = _STATES[event.payload["to"]]
    session.paused_by = event.payload["reason"] if session.state is PAUSED else None
    session.updated_at = event.time


def _topped_up(session: SessionState, event: Event) -> None:
    record.adjust(session.budget, event.payload["session"], +1)
    if session.turn:
        record.adjust(session.turn.budget, event.payload["input"], +1)


def _admitted(session: SessionState, event: Event) -> None:
    about = event.payload
    row = {"seq": event.seq, "digest": about["digest"], "receipt": about["receipt"]}
    if event.request != about["input_id"]:
        row["request"] = event.request
    suspect = event.seq if "suspect" in about else 0
    part = Input(about["input_id"], event.seq, about, row, event.trace_id, suspect)
    session.rows[INPUTS, part.id] = row
    session.updated_at = event.time
    if "due" in about:
        session.delayed[part.id] = part
    else:
        _enqueue(session, part, about["receipt"].get("merged_into"))


def _due(session: SessionState, event: Event) -> None:
    part = session.delayed.pop(event.payload["input_id"])
    _enqueue(session, part, event.payload.get("merged_into"))


def _enqueue(session: SessionState, part: Input, merged_into: str | None) -> None:
    waiting = session.waiting
    if merged_into is not None:
        next(entry for entry in waiting if entry[0].id == merged_into).append(part)
    else:
        waiting.insert(place_in_queue(session, part.about["policy"]), [part])
    session.backpressure = False


def place_in_queue(session: SessionState, policy: str) -> int:
    """A retry goes first, and steering next, since each belongs with the turn before."""
    if policy == "retry":
        return 0
    if policy == "steer":
        for place, entry in enumerate(session.waiting):
            if entry[0].about["policy"] not in ("retry", "steer", "interrupt"):
                return place
    return len(session.waiting)


def _take(session: SessionState, input_id: str) -> Input:
    for place, entry in enumerate(session.waiting):
        for index, part in enumerate(entry):
            if part.id == input_id:
                del entry[index]
                if not entry:
                    del session.waiting[place]
                return part
    return session.delayed.pop(input_id)


def _dropped(session: SessionState, event: Event) -> None:
    part = _take(session, event.payload["input_id"])
    session.rows[INPUTS, part.id] = part.row | {"outcome": "dropped", "ended": event.seq}


def _backpressure(session: SessionState, event: Event) -> None:
    session.backpressure = True


def _promoted(session: SessionState, event: Event) -> None:
    part = _take(session, event.payload["input_id"])
    turn = session.turn or _open_turn(session, part, event)
    turn.inputs.append(part)
    turn.suspect = max(turn.suspect, part.suspect)
    for name, amount in part.about.get("budget", {}).items():
        turn.budget[name] = turn.budget.get(name, 0) + amount
    if part.about["policy"] != "retry":
        turn.heard.append(part.seq)
        if not event.payload.get("steering"):
            turn.contents.append(part.about["content"])


def _open_turn(session: SessionState, first: Input, event: Event) -> TurnState:
    number = session.turns = event.payload["turn"]
    turn = session.turn = TurnState(number, first.seq, [], [], [], {}, first.trace_id, event.time)
    turn.nonce, turn.first_started_at = digest(first.id), event.time
    failed, session.failed = session.failed, None
    if failed and first.about["policy"] == "retry":
        turn.scope, turn.contents, turn.heard = failed.scope, failed.contents, failed.heard[:]
        turn.budget, turn.suspect, turn.nonce = failed.budget, failed.suspect, failed.nonce
        turn.first_started_at = failed.first_started_at or failed.started_at
        record.inherit(session, turn, failed)
    elif failed:
        record.forget(session)
    return turn


def _attempted(session: SessionState, event: Event) -> None:
    assert session.turn
    session.turn.attempt = event.payload.get("attempt", event.seq)
    session.turn.alone = event.payload.get("alone", False)
    session.turn.idle, session.turn.waiting_effects = False, []


def _suspended(session: SessionState, event: Event) -> None:
    assert session.turn
    session.turn.attempt = 0
    session.turn.idle = event.payload["reason"] == "waiting"
    session.turn.suspended = event.seq if session.turn.idle else session.turn.suspended
    session.turn.waiting_effects = event.payload.get("effects", [])
    if "awaits" in event.payload:  # In stored format 1, the turn waits only if all of these do.
        awaited = [session.calls.get(id) for id in event.payload["awaits"]]
        session.turn.idle = bool(awaited) and all(call and call.blocks for call in awaited)


def _orphaned(session: SessionState, event: Event) -> None:
    if session.turn:
        session.turn.attempt = 0
        session.turn.deaths = event.payload["deaths"]


def _released(session: SessionState, event: Event) -> None:
    assert session.turn
    session.turn.alone, session.turn.deaths = False, event.payload["deaths"]


def _cancelling(session: SessionState, event: Event) -> None:
    assert session.turn
    session.turn.cancelling = event.payload["reason"]
    session.turn.cancelled = {"seq": event.seq, "time": event.time}


def _ended(session: SessionState, event: Event) -> None:
    turn, session.turn = session.turn, None
    assert turn
    outcome = event.payload["outcome"]
    if edits := event.payload.get("state"):
        session.data = patched(session.data, edits)
    for part in turn.inputs:
        session.rows[INPUTS, part.id] = part.row | {"outcome": outcome, "ended": event.seq}
    session.rows[TURNS, turn_row_id(turn.number)] = {"heard": turn.heard, "ended": event.seq}
    session.timers.clear()
    # A parent's retry asks its cancelled child again, which must then know what it already did.
    if outcome == "failed" or (outcome == "cancelled" and "parent" in session.about):
        session.failed, turn.causes = turn, event.payload.get("causes")
    else:
        record.forget(session)


def _inherited(session: SessionState, event: Event) -> None:
    session.turns = event.payload["turn"]
    session.rows[TURNS, turn_row_id(session.turns)] = {"heard": [], "ended": event.seq}


def _posted(session: SessionState, event: Event) -> None:
    letter = session.letters[event.payload["letter"]] = event.payload
    if letter["kind"] == "cancel" and (call := session.calls.get(letter["body"].get("call"))):
        session.calls[call.id] = call._replace(cancelling=True)


def _delivered(session: SessionState, event: Event) -> None:
    del session.letters[event.payload["letter"]]


def _noted(session: SessionState, event: Event) -> None:
    """For events that are there for readers alone."""


_STATES = {state.value: state for state in State}
_ACTS_ONCE = {
    e.STATE_CHANGED,
    e.TURN_CANCELLING,
    e.INPUT_DROPPED,
    e.TOPPED_UP,
    e.CREATED,
    e.APPROVAL_RELAYED,
}
_FOLDS: dict[str, Callable[[SessionState, Event], None]] = {
    e.CREATED: _created,
    e.ARCHIVED: _archived,
    e.SNAPSHOT: _snapshot,
    e.TRUNCATED: _truncated,
    e.HISTORY_READ: _history_read,
    e.STATE_CHANGED: _state_changed,
    e.TOPPED_UP: _topped_up,
    e.INPUT_ADMITTED: _admitted,
    e.INPUT_DUE: _due,
    e.INPUT_PROMOTED: _promoted,
    e.INPUT_DROPPED: _dropped,
    e.BACKPRESSURE: _backpressure,
    e.TURN_STARTED: _attempted,
    e.TURN_RESUMED: _attempted,
    e.TURN_SUSPENDED: _suspended,
    e.TURN_RELEASED: _released,
    e.TURN_CANCELLING: _cancelling,
    e.TURN_ENDED: _ended,
    e.TURN_INHERITED: _inherited,
    e.LETTER_POSTED: _posted,
    e.LETTER_DELIVERED: _delivered,
    e.ORPHAN_DETECTED: _orphaned,
    e.RECOVERY_SCANNED: _noted,
    e.RECOVERY_COMPLETED: _noted,
    e.ITEM_LATE_RESULT: _noted,
    e.APPROVAL_RELAYED: _noted,
    e.BROKER_DECIDED: _noted,
    e.TOOL_PLANNED: _noted,
    e.TOOL_FINISHED: _noted,
    e.TOOL_FAILED: _noted,
    **record.FOLDS,
}
