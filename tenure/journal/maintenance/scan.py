"""Walks a log, refusing to pass over any damage."""

from __future__ import annotations

from collections.abc import Iterator

from tenure.journal import codec, loading
from tenure.kernel.events import Event, SessionKey
from tenure.ports.blobs import Blobs
from tenure.ports.store import EventLog, StoredEvent


def walk(
    store: EventLog, blobs: Blobs, key: SessionKey, after: int, until: int
) -> Iterator[tuple[StoredEvent, Event]]:
    for sealed in loading.sealed_events(store, key, after, until):
        event = codec.read(key, sealed, blobs)
        if not loading.follows(event, after):
            raise codec.damaged(key, after + 1, "is missing")
        after = event.seq
        yield sealed, event
