"""Mends what `verify` finds. Each mend is one conditional append, and destroys no event."""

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
from tenure.kernel.change import Change, Rules
from tenure.kernel.errors import Conflict, Damaged
from tenure.kernel.events import Event, SessionKey
from tenure.kernel.model import INPUTS, SessionState, dump
from tenure.ports.blobs import Blobs
from tenure.ports.store import Head, Store

_SET_ASIDE = (
    "Its part of the log was set aside after damage. It may have run: check that before you send "
    "it again under a new input_id."
)


class Release(NamedTuple):
    set_aside: tuple[int, int]
    state_kept: bool
    """A checkpoint from after the damage held the session's state, so only history is gone."""
    dropped: list[str]
    """The inputs that were admitted in the part set aside."""


def rebuild(store: Store, blobs: Blobs, key: SessionKey) -> None:
    """Makes the session's derived rows anew from its log. Its owner, if it has one, goes on."""
    head = store.head(key)
    loaded = loading.replay(store, blobs, key, head)
    if loaded.damaged:
        raise codec.damaged(key, loaded.damaged[0], "is damaged or missing")
    _replace_derived(store, blobs, loaded.session, Write(key, uuid4().hex, head, head))


def release(store: Store, blobs: Blobs, key: SessionKey, now: float) -> Release | None:
    """Sets the log aside from its first damage on, so that the session can go on."""
    head = store.head(key)
    sound = loading.replay(store, blobs, key, head)
    if not (lost := sound.damaged):
        return None
    change, dropped = Change(sound.session, Rules(), now, {}), []
    checkpointed = loading.load(store, blobs, key)
    sound.session.seq = lost[1]
    if checkpointed.damaged:
        dropped = _truncate(change, lost, list(_still_readable(store, blobs, key, lost)))
    else:
        rows = [[*at, from_json(row.body)] for at, row in stored_rows(store, key).items()]
        change.emit(e.SNAPSHOT, {"session": dump(checkpointed.session), "rows": rows})
    after = Head(head.epoch + 1, change.session.seq)
    write = Write(key, uuid4().hex, head, after, change.events, set_aside=lost)
    _replace_derived(store, blobs, change.session, write)
    return Release(lost, not checkpointed.damaged, dropped)


def _truncate(change: Change, lost: tuple[int, int], readable: list[Event]) -> list[str]:
    """Each input whose admission can still be read gets an outcome, and keeps its id taken."""
    change.emit(e.TRUNCATED, {"from": lost[0], "to": lost[1]})
    dropped = []
    for event in readable if change.session.about else ():
        input_id = event.payload.get("input_id")
        if event.type == e.INPUT_ADMITTED and not change.row(INPUTS, str(input_id)):
            about = {name: event.payload[name] for name in ("input_id", "content", "digest")}
            change.emit(
                e.INPUT_ADMITTED, about | {"policy": "queue", "receipt": {"status": "queued"}}
            )
            change.emit(e.INPUT_DROPPED, {"input_id": input_id, "reason": _SET_ASIDE})
            dropped.append(str(input_id))
    return dropped


def _still_readable(
    store: Store, blobs: Blobs, key: SessionKey, lost: tuple[int, int]
) -> Iterator[Event]:
    for sealed in loading.sealed_events(store, key, lost[0] - 1, lost[1]):
        with suppress(Damaged):
            yield codec.read(key, sealed, blobs)


def _replace_derived(store: Store, blobs: Blobs, session: SessionState, write: Write) -> None:
    write.clear, write.rows = "derived", session.take_rows()
    write.summary = views.summary(session) if session.about else None
    if commit(store, blobs, [write]) != [True]:
        raise Conflict(f"A host wrote to session {write.key.id!r} meanwhile.", "Run it again.")
