"""Schedules, which give their session an input at set times. Each such time is a *tick*.

A schedule is part of its session's log. A tick's input and the time of the next tick are committed
together, so no tick is lost or admitted twice, whichever host owns the session.

A schedule has at most one input waiting in the queue. The ticks that pass meanwhile are *missed*,
as are those that pass while no host runs the session's agent.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tenure.kernel import events as e
from tenure.kernel.errors import Conflict, InvalidArgument
from tenure.kernel.events import LOCAL, Json, Payload
from tenure.kernel.identity import digest
from tenure.kernel.model import SessionState
from tenure.kernel.results import Missed, Schedule
from tenure.kernel.rules import admission
from tenure.kernel.states import CLOSED
from tenure.kernel.transaction import Transaction

SCHEDULES_MAX = 256
LATENESS_MAX = 60.0
"""With `missed="skip"`, a tick that is later than this has been missed."""
_ON_TIME = 5.0
_TIMING = ("cron", "every", "tz")


def check_room(tx: Transaction, name: str, content: Json) -> None:
    """Raises unless the session can take a schedule of this name and with this content."""
    session = tx.session
    admission.require_fit(tx)
    if session.state in CLOSED:
        raise Conflict(
            f"The session is {session.state} and takes no schedule.", "Use a new session."
        )
    if name not in session.schedules and len(session.schedules) >= SCHEDULES_MAX:
        raise Conflict(
            f"The session already has {SCHEDULES_MAX} schedules.",
            "Remove some of them, or use another session.",
        )


def set_schedule(
    tx: Transaction,
    name: str,
    content: Json,
    cron: str | None,
    every: float | None,
    tz: str,
    policy: str | None,
    missed: Missed,
) -> None:
    """Adds or replaces a schedule. If its timing stays the same, so does its next tick."""
    check_room(tx, name, content)
    old = tx.session.schedules.get(name, {})
    new: Payload = {"cron": cron, "every": every, "tz": tz, "policy": policy, "missed": missed}
    if not (new.items() <= old.items() and digest(content) == digest(old["content"])):
        tx.emit(_replacement(tx, old, new | {"name": name, "content": content}))


def _replacement(tx: Transaction, old: Payload, new: Payload) -> e.ScheduleSet:
    if old and all(new[key] == old[key] for key in _TIMING):
        next_at = old["next_at"]
    else:
        start = max(tx.now, old.get("last_at") or 0)  # The clock may have stepped back.
        next_at = _tick_after(tx, new | {"next_at": start}, start)
    senders = [] if tx.origin.subject == LOCAL else [tx.origin.subject]
    return e.ScheduleSet(senders=senders, next_at=next_at, **new)


def move(tx: Transaction, to: str, new: Json) -> Json:
    """Removes a schedule, and posts its replacement. The reply is that message's id and body."""
    if not (old := tx.session.schedules.get(new["name"])):
        return None
    id, moved = tx.new_id(), _replacement(tx, old, new)
    # Overdue ticks may have run before a restore, which the recipient would not know.
    if moved.next_at <= tx.now and "suspect_until" in old:
        moved.next_at = _tick_after(tx, moved.to_json(), tx.now)
    tx.emit(e.ScheduleRemoved(moved.name, f"It was moved to session {to!r}."))
    tx.emit(e.LetterPosted(id, to, "schedule", moved.to_json()))
    return [id, moved.to_json()]


def take_over(tx: Transaction, moved: Json) -> None:
    """Takes a schedule from another session, once, unless a later call has set it here."""
    session, data = tx.session, e.ScheduleSet.from_json(moved)
    is_known = tx.origin.request in session.requests or data.name in session.schedules
    if session.exists and session.state not in CLOSED and not is_known:
        tx.emit(data)


def unschedule(tx: Transaction, name: str, expected: Json = None) -> bool:
    if found := name in tx.session.schedules:
        actual = tx.session.schedules[name] | {"session": tx.session.key.id}
        if any(actual.get(key) != value for key, value in (expected or {}).items()):
            raise Conflict(
                f"The schedule {name!r} has been replaced.",
                "Nothing was removed. Look at it again.",
            )
        tx.emit(e.ScheduleRemoved(name, "It was removed."))
    return found


def next_ticks(session: SessionState) -> dict[str, float]:
    """When each schedule is next due, unless its last input is still waiting."""
    waiting = {input.admitted.schedule for entry in session.waiting for input in entry}
    return {name: row["next_at"] for name, row in session.schedules.items() if name not in waiting}


def tick(tx: Transaction) -> None:
    """Takes one tick of each schedule that is due. If more are, the session is woken again."""
    for at, name in sorted((at, name) for name, at in next_ticks(tx.session).items()):
        if at <= tx.now:
            try:
                _take_tick(tx, name, tx.session.schedules[name])
            except InvalidArgument as error:  # This host lacks a zone that another one had.
                tx.emit(e.ScheduleRemoved(name, error.message))


def listed(session_id: str, name: str, row: Payload) -> Schedule:
    """A schedule's line in a listing, from its row."""
    shown = {key: row[key] for key in Schedule.__annotations__ if key in row}
    return Schedule(name, session_id, **shown)


def _take_tick(tx: Transaction, name: str, row: Payload) -> None:
    after, first = partial(_tick_after, tx, row), row["next_at"]
    at = first if row["missed"] == "all" else _latest_tick(after, first, tx.now)
    ticked = e.ScheduleTicked(name, at, after(at), missed_from=first if at > first else None)
    if row["missed"] == "skip" and (at > first or tx.now - at > LATENESS_MAX):
        ticked.outcome = "missed"
    else:
        try:
            ticked.input_id = admission.admit(tx, _input(tx, name, row, at), bounded=False).input_id
        except Conflict:
            ticked.outcome = "rejected"
    tx.emit(ticked)


def _input(tx: Transaction, name: str, row: Payload, at: float) -> e.InputAdmitted:
    """A tick's input. No caller can foresee its id, and so none can have used it."""
    id, policy = f"{name[:200]}@{int(at)}-{tx.new_id()[:8]}", row["policy"] or tx.rules.policy
    input = e.InputAdmitted(id, row["content"], digest(row["content"]), policy)
    input.schedule, input.senders = name, row["senders"]
    if policy == "coalesce":
        input.coalesce_key = None
    # A tick that came before a restored or truncated log went on may have run in the lost part.
    input.suspect = at <= row.get("suspect_until", 0) or (
        row.get("truncated", False) and tx.now - at > _ON_TIME
    )
    return input


def _tick_after(tx: Transaction, row: Payload, time: float) -> float:
    """The first tick that is later than `time`."""
    if row["cron"]:
        assert tx.rules.next_cron_time
        return tx.rules.next_cron_time(row["cron"], row["tz"], time)
    origin: float = row["next_at"]
    every: float = row["every"]
    count = (time - origin) // every + 1
    if origin + count * every <= time:  # It was rounded down.
        count += 1
    return origin + count * every


def _latest_tick(after: Callable[[float], float], tick: float, now: float) -> float:
    """The last tick up to `now`. It bisects, since a long downtime can hold millions."""
    limit = now
    while (following := after(tick)) <= now:
        middle = (following + limit) / 2
        if (later := after(middle)) <= now:
            tick = later
        else:
            tick, limit = following, middle
    return tick
