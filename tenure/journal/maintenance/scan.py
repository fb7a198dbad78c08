"""Reads a range of a log, and raises at the first damage or gap."""

from __future__ import annotations

from collections.abc import Iterator

from tenure.journal import codec, loading
from tenure.kernel.events import Event, SessionKey
from tenure.ports.blobs import Blobs
from tenure.ports.store import EventLog, StoredEvent


def scan(
    store: EventLog, blobs: Blobs, key: SessionKey, after: int, until: int
) -> Iterator[tuple[StoredEvent, Event]]:
    for stored in loading.sealed_events(store, key, after, until):
        event = codec.read(key, stored, blobs)
        if not loading.follows(event, after):
            raise codec.damaged(key, after + 1, "is missing")
        after = event.seq
        yield stored, event
