"""Brings a session back from its checkpoint and the events after it, noticing any damage."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tenure.journal import codec
from tenure.kernel import events as e
from tenure.kernel.errors import Damaged
from tenure.kernel.events import Event, SessionKey
from tenure.kernel.evolve import apply
from tenure.kernel.model import SessionState, restore
from tenure.ports.blobs import Blobs
from tenure.ports.store import EventLog, Head, StoredEvent

PAGE = 512
EVENT_WEIGHT = 200
"""What folding an event costs beyond its bytes, counted in bytes."""


@dataclass(slots=True)
class Loaded:
    """A session as it was folded from the store, with its head and any damage that was found."""

    session: SessionState
    head: Head
    checkpoint_size: int = 0
    tail_weight: int = 0
    """How much there was to fold after the checkpoint."""
    mid_log_damage: bool = False
    """Sound events follow the damage, so it is more than a torn tail."""

    @property
    def damaged(self) -> tuple[int, int] | None:
        """The seqs from the first that could not be read to the last."""
        if self.session.seq < self.head.last_seq:
            return self.session.seq + 1, self.head.last_seq
        return None


def load(store: EventLog, blobs: Blobs, key: SessionKey, for_host: str | None = None) -> Loaded:
    """A host that wants to own the session gets only its head if another live host does."""
    head = store.head(key)
    if head.last_seq == 0 or (for_host and head.owned_elsewhere(for_host)):
        return Loaded(SessionState(key), head)
    if stored := store.checkpoint(key):
        if stored.seq > head.last_seq:
            head = store.head(key)
        is_anchored = any(map(codec.intact, store.events_at(key, [stored.seq])))
        if is_anchored and (loaded := resume(store, blobs, key, head, stored)):
            loaded.session.rows.clear()
            return loaded
    loaded = replay(store, blobs, key, head)
    if not loaded.damaged:
        loaded.session.rows.clear()
    return loaded


def resume(
    store: EventLog, blobs: Blobs, key: SessionKey, head: Head, checkpoint: StoredEvent | None
) -> Loaded | None:
    """The session, if this checkpoint and all the events after it are sound."""
    if not (checkpoint and (saved := codec.decode_checkpoint(checkpoint))):
        return None
    loaded = Loaded(SessionState(key), head, len(checkpoint.body))
    restore(loaded.session, saved)
    _fold(store, blobs, loaded, head.last_seq)
    return None if loaded.damaged else loaded


def replay(
    store: EventLog, blobs: Blobs, key: SessionKey, head: Head, until: int | None = None
) -> Loaded:
    """Folds the log from its start, which leaves every derived row in `session.rows`."""
    loaded = Loaded(SessionState(key), head)
    _fold(store, blobs, loaded, until or head.last_seq)
    return loaded


def follows(event: Event, seq: int) -> bool:
    """Whether an event may come straight after `seq`. Only two kinds can stand behind a gap."""
    if event.seq == seq + 1 or event.type == e.SessionSnapshot.TYPE:
        return True
    is_truncation = event.type == e.SessionTruncated.TYPE
    return is_truncation and e.SessionTruncated.from_json(event.payload).first <= seq + 1


def stored_events(
    store: EventLog, key: SessionKey, after: int, until: int
) -> Iterator[StoredEvent]:
    while after < until and (page := store.events(key, after, min(PAGE, until - after))):
        yield from (stored for stored in page if stored.seq <= until)
        after = page[-1].seq


def scan(
    store: EventLog, blobs: Blobs, key: SessionKey, after: int, until: int
) -> Iterator[tuple[StoredEvent, Event]]:
    """A range of a log, both as stored and decoded. It raises at the first damage or gap."""
    for stored in stored_events(store, key, after, until):
        event = codec.read(key, stored, blobs)
        if not follows(event, after):
            raise codec.damaged(key, after + 1, "is missing")
        after = event.seq
        yield stored, event


def events_at(store: EventLog, blobs: Blobs, key: SessionKey, seqs: list[int]) -> dict[int, Event]:
    """Those of these events that exist, by seq."""
    return {stored.seq: codec.read(key, stored, blobs) for stored in store.events_at(key, seqs)}


def first_event(store: EventLog, blobs: Blobs, key: SessionKey) -> Event | None:
    """The event that a log starts with: the session's creation, or a snapshot after a prune."""
    return next((codec.read(key, stored, blobs) for stored in store.events(key, 0, 1)), None)


def keys_after(store: EventLog, after: SessionKey) -> Iterator[SessionKey]:
    """The sessions that have a log, in order, read a page at a time."""
    while page := store.keys(after, PAGE):
        yield from page
        after = page[-1]


def _fold(store: EventLog, blobs: Blobs, loaded: Loaded, until: int) -> None:
    session = loaded.session
    unread = stored_events(store, session.key, session.seq, until)
    for stored in unread:
        try:
            body = codec.body_of(session.key, stored, blobs)
        except Damaged:
            loaded.mid_log_damage = any(map(codec.intact, unread))
            return
        event = codec.decode(session.key, stored, body)
        if not follows(event, session.seq):
            loaded.mid_log_damage = True
            return
        apply(session, event)
        loaded.tail_weight += len(body) + EVENT_WEIGHT
