"""Folds events into a session's state. A live session and a replay both come through here.

The folds of sessions, inputs and turns are in this file, and those of calls in `record`.
"""

from __future__ import annotations

from itertools import chain

from msgspec import UNSET
from msgspec.structs import replace

from tenure.kernel import events as e
from tenure.kernel import record
from tenure.kernel.events import Event, Json
from tenure.kernel.identity import digest, signal_row_id
from tenure.kernel.model import (
    INPUTS,
    REWOUND,
    SCHEDULES,
    SENDERS,
    SIGNALS,
    TITLE,
    TURNS,
    Input,
    SessionState,
    TurnRanges,
    TurnRecord,
    restore,
)
from tenure.kernel.patch import patched
from tenure.kernel.record import FOLDS, folds
from tenure.kernel.results import takes_text
from tenure.kernel.states import BY_REQUEST, PAUSED

REQUESTS_REMEMBERED = 256
SENDERS_MAX = 1000

_ACTS_ONCE = frozenset(
    {
        e.StateChanged,
        e.ResumeCancelled,
        e.TurnCancelling,
        e.InputDropped,
        e.ToppedUp,
        e.SessionCreated,
        e.SessionUpdated,
        e.ChildSpent,
        e.SessionRewound,
        e.ApprovalRelayed,
        e.ScheduleSet,
    }
)
"""The events whose requests are remembered, so that a resent request does not act again."""


def apply(session: SessionState, event: Event, data: e.EventData | None = None) -> None:
    """Changes `session` as the event says. Whoever has just made the event passes its `data`."""
    data = data or e.data_of(event)
    kind = type(data)
    FOLDS[kind](session, event, data)
    session.seq = event.seq
    if event.request and kind in _ACTS_ONCE:
        session.requests[event.request] = None
        if len(session.requests) > REQUESTS_REMEMBERED:
            del session.requests[next(iter(session.requests))]


def turn_row_id(number: int) -> str:
    """A turn's id in the table of turns, which sorts as its number does."""
    return f"{number:012d}"


def place_in_queue(session: SessionState, policy: str) -> int:
    """Where a new input goes. A retry is first and steering next: each belongs with a past turn."""
    if policy == "retry":
        return 0
    if policy == "steer":
        for place, entry in enumerate(session.waiting):
            if entry[0].admitted.policy not in ("retry", "steer", "interrupt"):
                return place
    return len(session.waiting)


# ---- Sessions ----


@folds(e.SessionCreated, e.SessionConfigured)
def _created(session: SessionState, event: Event, data: e.SessionCreated) -> None:
    lasting = {name: value for name, value in event.payload.items() if name != "data"}
    session.created = e.SessionCreated.from_json(lasting)  # A fork's first state is not kept.
    session.data = {} if data.data is UNSET else data.data
    session.budget = dict(data.budget or {})
    session.created_at, session.updated_at = session.created_at or event.time, event.time


@folds(e.SessionArchived)
def _archived(session: SessionState, event: Event, data: e.SessionArchived) -> None:
    session.archived = True


@folds(e.SessionUpdated)
def _updated(session: SessionState, event: Event, data: e.SessionUpdated) -> None:
    session.updated_at = event.time
    if data.title is not None:
        session.title = data.title or None
        session.rows[TITLE] = {"title": session.title}
    if data.metadata is not None:
        old = session.created
        if turn := session.turn or session.failed:
            turn.began_with = turn.began_with or {"metadata": old.metadata}
        session.created = old.from_json(old.to_json() | {"metadata": data.metadata})


@folds(e.SessionRewound)
def _rewound(session: SessionState, event: Event, data: e.SessionRewound) -> None:
    session.rewound = _with_range(session.rewound, data.after_turn, data.last_turn)
    session.rows[REWOUND] = {"turns": session.rewound}
    if data.undone_after is not None:
        session.undone = _with_range(session.undone, data.undone_after, data.last_turn)
        session.data = patched(session.data, data.state)
    session.turns, session.updated_at = max(session.turns, data.last_turn), event.time
    session.kept_effects, session.failed = data.kept_effects, None
    record.forget(session)


def _with_range(ranges: TurnRanges, after: int, last: int) -> TurnRanges:
    """The ranges with one more at their end, which takes in those that it meets."""
    start = min([after, *(each[0] for each in ranges if each[1] >= after)])
    return [*(each for each in ranges if each[1] < after), [start, last]]


@folds(e.SessionSnapshot)
def _snapshot(session: SessionState, event: Event, data: e.SessionSnapshot) -> None:
    restore(session, data.session)
    session.rows.update(((table, id), row) for table, id, row in data.rows)


@folds(e.SessionTruncated)
def _truncated(session: SessionState, event: Event, data: e.SessionTruncated) -> None:
    """Whatever is unfinished may have gone on in the part that is lost, so it becomes suspect."""
    for input in chain(*session.waiting, session.delayed.values()):
        input.suspect = event.seq
    for turn in filter(None, (session.turn, session.failed)):
        turn.suspect = event.seq
    for name in session.schedules:
        _update_schedule(session, name, truncated=True, suspect_until=event.time)
    for id, message in session.outbox.items():
        if message.kind in ("start", "send"):
            session.outbox[id] = replace(message, body=message.body | {"suspect": True})


@folds(e.HistoryRead)
def _history_read(session: SessionState, event: Event, data: e.HistoryRead) -> None:
    session.history_depth = max(session.history_depth, data.depth)


@folds(e.StateChanged)
def _state_changed(session: SessionState, event: Event, data: e.StateChanged) -> None:
    session.state = data.target
    session.paused_by = data.reason if data.target is PAUSED else None
    session.resume_at, session.updated_at = data.resume_at, event.time
    if data.outages and session.turn:
        session.turn.outages = data.outages
    if data.source is PAUSED and session.turn:
        session.turn.held = None


@folds(e.ResumeCancelled)
def _resume_cancelled(session: SessionState, event: Event, data: e.ResumeCancelled) -> None:
    session.paused_by, session.resume_at = BY_REQUEST, None
    if session.turn:
        session.turn.held = None


@folds(e.ToppedUp)
def _topped_up(session: SessionState, event: Event, data: e.ToppedUp) -> None:
    record.adjust(session.budget, data.session, +1)
    if session.turn:
        record.adjust(session.turn.budget, data.input, +1)


@folds(e.LetterPosted)
def _posted(session: SessionState, event: Event, data: e.LetterPosted) -> None:
    session.outbox[data.letter] = data
    if call := session.calls.get(data.cancels):
        session.calls[call.id] = call._replace(cancelling=True)
    elif data.kind == "answer" and session.turn:
        del session.turn.relayed[data.body["id"]]


@folds(e.LetterDelivered)
def _delivered(session: SessionState, event: Event, data: e.LetterDelivered) -> None:
    del session.outbox[data.letter]


@folds(e.ApprovalRelayed)
def _relayed(session: SessionState, event: Event, data: e.ApprovalRelayed) -> None:
    if turn := session.turn:
        if data.type == e.QuestionAsked.TYPE and takes_text(data.payload["schema"]):
            turn.relayed[data.payload["id"]] = data.session
        else:
            turn.relayed.pop(data.payload["id"], None)


@folds(e.SignalAdmitted)
def _signal_admitted(session: SessionState, event: Event, data: e.SignalAdmitted) -> None:
    session.rows[SIGNALS, signal_row_id(data.name, data.id)] = {"digest": data.digest}
    session.signals.append(record.unread_signal(event.seq, data.id, data.name, data.value))
    session.updated_at = event.time


@folds(e.RecoveryScanned, e.RecoveryCompleted, e.ItemLateResult)
@folds(e.BrokerDecided, e.ToolPlanned, e.ToolFinished, e.ToolCallFailed)
def _noted(session: SessionState, event: Event, data: e.EventData) -> None:
    """These events are there for readers alone."""


# ---- Inputs ----


@folds(e.InputAdmitted)
def _admitted(session: SessionState, event: Event, data: e.InputAdmitted) -> None:
    row = {"seq": event.seq, "digest": data.digest, "receipt": data.receipt.to_json()}
    if event.request != data.input_id:
        row["request"] = event.request
    suspect = event.seq if data.suspect else 0
    input = Input(data.input_id, event.seq, data, row, event.trace_id, suspect)
    session.rows[INPUTS, input.id] = row
    if data.senders and data.policy != "retry" and event.actor not in ("agent", "runtime"):
        _note_sender(session, data.senders[0])
    session.updated_at = event.time
    if data.due is None:
        _enqueue(session, input, data.receipt.merged_into)
    else:
        session.delayed[input.id] = input


@folds(e.InputDue)
def _due(session: SessionState, event: Event, data: e.InputDue) -> None:
    _enqueue(session, session.delayed.pop(data.input_id), data.merged_into)


@folds(e.InputDropped)
def _dropped(session: SessionState, event: Event, data: e.InputDropped) -> None:
    input = _dequeue(session, data.input_id)
    session.rows[INPUTS, input.id] = input.row | {"outcome": "dropped", "ended": event.seq}
    if input.admitted.schedule in session.schedules:
        _update_schedule(session, input.admitted.schedule, last_outcome="dropped")


@folds(e.Backpressure)
def _backpressure(session: SessionState, event: Event, data: e.Backpressure) -> None:
    session.backpressure = True


@folds(e.InputPromoted)
def _promoted(session: SessionState, event: Event, data: e.InputPromoted) -> None:
    input = _dequeue(session, data.input_id)
    turn = session.turn or _open_turn(session, input, data.turn, event.time)
    turn.inputs.append(input)
    if input.suspect > turn.suspect:
        turn.suspect = input.suspect
    admitted = input.admitted
    if admitted.budget:
        for name, amount in admitted.budget.items():
            turn.budget[name] = turn.budget.get(name, 0) + amount
    if admitted.policy != "retry":
        turn.heard.append(input.seq)
        if not data.steering:
            turn.contents.append(admitted.content)
            turn.client = admitted.client or turn.client


def _note_sender(session: SessionState, subject: str) -> None:
    """Only a caller's own input counts. One that an agent passes on may be for staff to read."""
    if subject not in session.senders and len(session.senders) < SENDERS_MAX:
        session.senders = [*session.senders, subject]
        session.rows[SENDERS] = {"subjects": session.senders}


def _enqueue(session: SessionState, input: Input, merged_into: str | None) -> None:
    waiting = session.waiting
    if merged_into is not None:
        next(entry for entry in waiting if entry[0].id == merged_into).append(input)
    else:
        waiting.insert(place_in_queue(session, input.admitted.policy), [input])
    session.backpressure = False


def _dequeue(session: SessionState, input_id: str) -> Input:
    for place, entry in enumerate(session.waiting):
        for index, input in enumerate(entry):
            if input.id == input_id:
                del entry[index]
                if not entry:
                    del session.waiting[place]
                return input
    return session.delayed.pop(input_id)


# ---- Schedules ----


@folds(e.ScheduleSet)
def _schedule_set(session: SessionState, event: Event, data: e.ScheduleSet) -> None:
    _update_schedule(session, data.name, **{k: v for k, v in event.payload.items() if k != "name"})


@folds(e.ScheduleTicked)
def _ticked(session: SessionState, event: Event, data: e.ScheduleTicked) -> None:
    change = {"last_outcome": data.outcome} if data.outcome else {"last_input_id": data.input_id}
    _update_schedule(session, data.name, last_at=data.at, next_at=data.next_at, **change)
    if session.schedules[data.name].get("truncated"):  # From here on, the ticks are this log's.
        _update_schedule(session, data.name, truncated=False, suspect_until=event.time)


@folds(e.ScheduleRemoved)
def _schedule_removed(session: SessionState, event: Event, data: e.ScheduleRemoved) -> None:
    del session.schedules[data.name]
    session.rows[SCHEDULES, data.name] = {}


def _update_schedule(session: SessionState, name: str, /, **changes: Json) -> None:
    row = session.schedules.get(name, {}) | changes
    session.schedules[name] = session.rows[SCHEDULES, name] = row


# ---- Turns ----


def _open_turn(session: SessionState, first: Input, number: int, now: float) -> TurnRecord:
    """A retry takes over from the turn that failed. Any other input lets that turn's record go."""
    session.turns = number
    turn = session.turn = TurnRecord(number, first.seq, [], [], [], {}, first.trace_id, now)
    turn.nonce, turn.first_started_at = digest(first.id), now
    failed, session.failed = session.failed, None
    if failed and first.admitted.policy == "retry":
        turn.scope, turn.contents, turn.heard = failed.scope, failed.contents, failed.heard[:]
        turn.budget, turn.suspect, turn.nonce = failed.budget, failed.suspect, failed.nonce
        turn.first_started_at = failed.first_started_at or failed.started_at
        turn.patches, turn.client = failed.patches, failed.client
        turn.began_with = failed.began_with
        record.inherit(session, turn, failed)
    elif failed:
        record.forget(session)
    return turn


@folds(e.TurnStarted)
def _started(session: SessionState, event: Event, data: e.TurnStarted) -> None:
    assert session.turn
    session.turn.attempt, session.turn.app_version = event.seq, data.app_version


@folds(e.TurnResumed)
def _resumed(session: SessionState, event: Event, data: e.TurnResumed) -> None:
    turn = session.turn
    assert turn
    turn.attempt, turn.alone = data.attempt or event.seq, data.alone
    turn.idle, turn.waiting_effects = False, []


@folds(e.TurnSuspended)
def _suspended(session: SessionState, event: Event, data: e.TurnSuspended) -> None:
    turn = session.turn
    assert turn
    turn.attempt, turn.idle, turn.waiting_effects = 0, data.reason == "waiting", data.effects
    turn.limits = data.limits
    turn.suspended = event.seq if turn.idle else turn.suspended
    if data.awaits is not None:  # In stored format 1, the turn waits only if all of these do.
        awaited = [session.calls.get(id) for id in data.awaits]
        turn.idle = bool(awaited) and all(call and call.blocks for call in awaited)


@folds(e.TurnHeld)
def _held(session: SessionState, event: Event, data: e.TurnHeld) -> None:
    turn = session.turn
    assert turn
    record.forget_attempt(session, turn)
    turn.attempt, turn.held = 0, data.reason
    if data.app_version not in turn.misfits:
        turn.misfits.append(data.app_version)


@folds(e.TurnAdopted)
def _adopted(session: SessionState, event: Event, data: e.TurnAdopted) -> None:
    turn = session.turn
    assert turn
    turn.adopted_by = data.app_version
    turn.misfits = [each for each in turn.misfits if each != data.app_version]


@folds(e.TurnPatched)
def _patched(session: SessionState, event: Event, data: e.TurnPatched) -> None:
    assert session.turn
    session.turn.patches.setdefault(data.name, data.value)


@folds(e.OrphanDetected)
def _orphaned(session: SessionState, event: Event, data: e.OrphanDetected) -> None:
    if session.turn:
        session.turn.attempt, session.turn.deaths = 0, data.deaths


@folds(e.TurnReleased)
def _released(session: SessionState, event: Event, data: e.TurnReleased) -> None:
    assert session.turn
    session.turn.alone, session.turn.deaths = False, data.deaths


@folds(e.TurnCancelling)
def _cancelling(session: SessionState, event: Event, data: e.TurnCancelling) -> None:
    assert session.turn
    session.turn.cancelling = data.reason
    session.turn.cancelled = {"seq": event.seq, "time": event.time}


@folds(e.TurnEnded)
def _ended(session: SessionState, event: Event, data: e.TurnEnded) -> None:
    turn, session.turn = session.turn, None
    assert turn
    if data.state:
        session.data = patched(session.data, data.state)
    for input in turn.inputs:
        session.rows[INPUTS, input.id] = input.row | {"outcome": data.outcome, "ended": event.seq}
        if input.admitted.schedule in session.schedules:
            _update_schedule(session, input.admitted.schedule, last_outcome=data.outcome)
    session.rows[TURNS, turn_row_id(turn.number)] = {"heard": turn.heard, "ended": event.seq}
    session.timers.clear()
    if data.kept_effects:
        session.kept_effects = []
    if can_be_retried(session, data.outcome):
        session.failed, turn.causes = turn, data.causes
    else:
        record.forget(session)


def can_be_retried(session: SessionState, outcome: str) -> bool:
    """A parent's retry asks its cancelled child again, which must then know what it already did."""
    return outcome == "failed" or (outcome == "cancelled" and session.created.parent is not None)


@folds(e.TurnInherited)
def _inherited(session: SessionState, event: Event, data: e.TurnInherited) -> None:
    session.turns = data.turn
    session.rows[TURNS, turn_row_id(data.turn)] = {"heard": [], "ended": event.seq}
