"""Repairs what `verify` finds. Each repair is one conditional append, and destroys no event."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from uuid import uuid4

from pydantic_core import from_json

from tenure.journal import codec, loading
from tenure.journal.verify import stored_rows
from tenure.journal.writing import Write, commit
from tenure.kernel import events as e
from tenure.kernel import views
from tenure.kernel.errors import Conflict, Damaged, MissingBlob
from tenure.kernel.events import Event, Payload, SessionKey
from tenure.kernel.model import INPUTS, RowKey, SessionState, dump
from tenure.kernel.rules import turns
from tenure.kernel.transaction import Rules, Transaction
from tenure.ports.blobs import Blobs
from tenure.ports.store import Head, SessionStore

_SET_ASIDE = (
    "Its part of the log was set aside after damage. It may have run: check that before you send "
    "it again under a new input_id."
)


class _SetAside(NamedTuple):
    set_aside: tuple[int, int]
    state_kept: bool
    """A checkpoint from after the damage held the session's state, so only history is gone."""
    dropped: list[str]
    """The inputs that were admitted in the part set aside."""


def rebuild(store: SessionStore, blobs: Blobs, key: SessionKey) -> None:
    """Makes the session's derived rows anew from its log. Its owner, if it has one, goes on."""
    head = store.head(key)
    loaded = loading.replay(store, blobs, key, head)
    if loaded.damaged:
        raise codec.damaged(key, loaded.damaged[0], "is damaged or missing")
    _replace_derived(store, blobs, loaded.session, Write(key, uuid4().hex, head, head))


def set_aside_damage(
    store: SessionStore, blobs: Blobs, key: SessionKey, now: float
) -> _SetAside | None:
    """Sets the log aside from its first damage on, so that the session can go on."""
    head = store.head(key)
    sound = loading.replay(store, blobs, key, head)
    if not (lost := sound.damaged):
        return None
    tx, dropped = Transaction(sound.session, Rules(), now, {}), []
    checkpointed = loading.resume(store, blobs, key, head, store.checkpoint(key))
    readable = list(_readable_events(store, blobs, key, lost))
    stored = _named_inputs(sound.session, readable) | _readable_rows(store, key)
    sound.session.seq = lost[1]
    if checkpointed:
        _restore(tx, checkpointed.session, lost, stored)
    elif sound.session.exists:
        dropped = _truncate(tx, lost, _admissions(readable, stored))
    else:
        dropped = _start_afresh(tx, lost, stored)
    after = Head(head.epoch + 1, tx.session.seq)
    write = Write(key, uuid4().hex, head, after, tx.events, set_aside=lost)
    _replace_derived(store, blobs, tx.session, write)
    return _SetAside(lost, checkpointed is not None, dropped)


def has_unfinished_inputs(session: SessionState) -> bool:
    """A schedule's ticks count, and so do inputs that are on their way to other sessions."""
    to_come = session.waiting or session.delayed or session.schedules
    is_sending = any(message.kind == "send" for message in session.outbox.values())
    return bool(session.turn or session.failed or to_come or is_sending)


def lost_tail(key: SessionKey, last_seq: int, reason: str, now: float) -> Event:
    """A truncation of no known length, for a log that went on somewhere that is out of reach."""
    lost = e.SessionTruncated(last_seq + 1, last_seq, reason)
    return Event(key.id, last_seq + 1, lost.TYPE, lost.to_json(), now, e.RUNTIME.actor)


def mark_lost_tail(
    store: SessionStore, blobs: Blobs, key: SessionKey, reason: str, now: float
) -> bool:
    """Makes the effects of its unfinished inputs need confirmation. False if it has none."""
    with suppress(MissingBlob):  # Then it may have some.
        if not has_unfinished_inputs(loading.load(store, blobs, key).session):
            return False
    head = store.head(key)
    mark = lost_tail(key, head.last_seq, reason, now)
    _commit(store, blobs, Write(key, uuid4().hex, head, Head(head.epoch + 1, mark.seq), [mark]))
    return True


def _restore(
    tx: Transaction, saved: SessionState, lost: tuple[int, int], rows: dict[RowKey, Payload]
) -> None:
    """Goes on from a checkpoint. An input that it does not hold has ended, if no row says how."""
    held = [*turns.unpromoted(saved), *(saved.turn.inputs if saved.turn else ())]
    rows = rows | {(INPUTS, id): row for id, row in _as_ended(rows, lost).items()}
    rows |= {(INPUTS, part.id): part.row for part in held} | saved.rows
    tx.emit(e.SessionSnapshot(dump(saved), [[*at, rows[at]] for at in rows]))


def _truncate(
    tx: Transaction, lost: tuple[int, int], admissions: list[e.InputAdmitted]
) -> list[str]:
    """Goes on from before the damage. Each input admitted since is dropped, and keeps its id."""
    tx.emit(e.SessionTruncated(*lost))
    dropped = []
    for input in admissions:
        if not tx.row(INPUTS, input.input_id):
            tx.emit(e.InputAdmitted(input.input_id, input.content, input.digest, "queue"))
            tx.emit(e.InputDropped(input.input_id, _SET_ASIDE))
            dropped.append(input.input_id)
    return dropped


def _start_afresh(tx: Transaction, lost: tuple[int, int], rows: dict[RowKey, Payload]) -> list[str]:
    """Empties a session whose first event is lost. Only the ids of its inputs stay taken."""
    tx.emit(e.SessionTruncated(*lost))
    kept = [[INPUTS, id, row] for id, row in _as_ended(rows, lost).items()]
    tx.emit(e.SessionSnapshot(dump(tx.session), kept))
    return [id for (table, id), row in rows.items() if table == INPUTS and "ended" not in row]


def _as_ended(rows: dict[RowKey, Payload], lost: tuple[int, int]) -> dict[str, Payload]:
    """The inputs' rows by id, each as dropped unless it has an outcome."""
    dropped: Payload = {"outcome": "dropped", "ended": lost[1]}
    return {id: dropped | row for (table, id), row in rows.items() if table == INPUTS}


def _named_inputs(sound: SessionState, readable: list[Event]) -> dict[RowKey, Payload]:
    """A row for each input that a readable event names, since its stored row may be lost too.

    One whose admission is lost has no digest, so its resend is refused as other content.
    """
    rows = {at: dict(row) for at, row in sound.rows.items() if at[0] == INPUTS}
    for event in readable:
        payload = event.payload
        if event.type == e.TurnEnded.TYPE:
            ids, found = payload["input_ids"], {"outcome": payload["outcome"], "ended": event.seq}
        elif event.type == e.InputAdmitted.TYPE:
            ids, found = [payload["input_id"]], {"digest": payload["digest"]}
        else:
            ids, found = [payload["input_id"]], {}
        for id in ids:
            unknown = {"digest": None, "receipt": {"status": "queued"}}
            rows[INPUTS, id] = rows.get((INPUTS, id), unknown) | found
    return rows


def _admissions(readable: list[Event], rows: dict[RowKey, Payload]) -> list[e.InputAdmitted]:
    """The admissions in the lost part: from readable events, then without content from rows."""
    found = [
        e.InputAdmitted.from_json(event.payload)
        for event in readable
        if event.type == e.InputAdmitted.TYPE
    ]
    return found + [
        e.InputAdmitted(id, None, row["digest"], "queue")
        for (table, id), row in rows.items()
        if table == INPUTS and "digest" in row
    ]


def _readable_events(
    store: SessionStore, blobs: Blobs, key: SessionKey, lost: tuple[int, int]
) -> Iterator[Event]:
    """The events of the lost part that tell of inputs, and can still be read."""
    for stored in loading.stored_events(store, key, lost[0] - 1, lost[1]):
        if stored.type in (e.InputAdmitted.TYPE, e.InputPromoted.TYPE, e.TurnEnded.TYPE):
            with suppress(Damaged, MissingBlob):
                yield codec.read(key, stored, blobs)


def _readable_rows(store: SessionStore, key: SessionKey) -> dict[RowKey, Payload]:
    rows = {}
    for at, row in stored_rows(store, key).items():
        with suppress(ValueError, TypeError):
            rows[at] = dict(from_json(row.body))
    return rows


def _replace_derived(
    store: SessionStore, blobs: Blobs, session: SessionState, write: Write
) -> None:
    write.clear, write.rows = "derived", session.take_rows()
    write.summary = views.summary(session) if session.exists else None
    _commit(store, blobs, write)


def _commit(store: SessionStore, blobs: Blobs, write: Write) -> None:
    if commit(store, blobs, [write]) != [True]:
        raise Conflict(f"A host wrote to session {write.key.id!r} meanwhile.", "Run it again.")
