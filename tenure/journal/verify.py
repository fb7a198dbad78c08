"""Checks a session: that its log is whole, and that all that is derived from it equals a replay."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic_core import from_json, to_json

from tenure.journal import codec, loading
from tenure.journal.reading import Reader
from tenure.journal.search import indexing
from tenure.journal.writing import encode_rows
from tenure.kernel import views
from tenure.kernel.errors import CannotStart, DependencyUnavailable
from tenure.kernel.events import SessionKey
from tenure.kernel.model import (
    ABOUT,
    INPUTS,
    ITEMS,
    SCHEDULES,
    SIGNALS,
    TURNS,
    RowKey,
    SessionState,
    dump,
)
from tenure.ports.blobs import Blobs
from tenure.ports.store import Head, Row, SessionStore, StoreDown

_TRIES = 5


class Problem(NamedTuple):
    """One thing that is wrong, in a session or in the whole store."""

    tenant: str
    session: str
    part: Literal["store", "log", "blob", "derived"]
    """A problem of the whole `store` names no tenant and no session."""
    detail: str


def verify(store: SessionStore, blobs: Blobs, key: SessionKey) -> list[Problem] | None:
    """A session's problems, or None if a host kept writing to it so that no two reads agreed."""
    for _ in range(_TRIES):
        head = store.head(key)
        problems = list(_problems(store, blobs, key, head))
        if not problems or store.head(key)[:2] == head[:2]:
            return problems
    return None


def stored_rows(store: SessionStore, key: SessionKey) -> dict[RowKey, Row]:
    """All of a session's derived rows."""
    tables = (store.rows(key, table) for table in (ABOUT, INPUTS, TURNS, ITEMS, SCHEDULES, SIGNALS))
    return {(row.table, row.id): row for rows in tables for row in rows}


def refuse_damage(reader: Reader) -> None:
    """Raises at the first log that is damaged, as the setting `recovery_strict` asks."""
    store, blobs = reader.store, reader.blobs
    for key in reader.every_key():
        if lost := loading.replay(store, blobs, key, store.head(key)).damaged:
            raise CannotStart(
                f"The log of session {key.id!r} is damaged at seq {lost[0]}, and "
                "recovery_strict is on.",
                "Run `tenure verify --repair`, or restore a backup.",
            )


def _problems(store: SessionStore, blobs: Blobs, key: SessionKey, head: Head) -> Iterator[Problem]:
    try:
        loaded = loading.replay(store, blobs, key, head)
    except StoreDown:
        raise
    except DependencyUnavailable as error:
        yield Problem(*key, "blob", str(error))
        return
    if loaded.damaged:
        first, last = loaded.damaged
        yield Problem(*key, "log", f"Event {first} of {last} is damaged or missing.")
        return
    for detail in _differences(store, blobs, loaded.session):
        yield Problem(*key, "derived", detail)


def _differences(store: SessionStore, blobs: Blobs, session: SessionState) -> Iterator[str]:
    key = session.key
    try:
        summary = views.summary(session) if session.exists else None
        of_version_1 = summary and summary._replace(substate=None)
        if store.summary(key) not in (summary, of_version_1):
            yield "Its row in the table of sessions differs from a replay."
    except (ValueError, TypeError):
        yield "Its row in the table of sessions cannot be read."
    stored = stored_rows(store, key)
    replayed = {(row.table, row.id): row for row in encode_rows(session.rows)}
    for table, id in sorted(stored.keys() | replayed.keys()):
        if _content(stored.get((table, id))) != _content(replayed.get((table, id))):
            yield f"Row {id!r} of its {table} differs from a replay."
    if not indexing.is_sound(store, blobs, key):
        yield "Its entry in the search index differs from its log."
    checkpoint = store.checkpoint(key)
    if checkpoint and not codec.intact(checkpoint):
        yield "Its checkpoint fails its checksum."
    elif checkpoint:
        resumed = loading.load(store, blobs, key).session
        if from_json(to_json(dump(resumed))) != from_json(to_json(dump(session))):
            yield "Its checkpoint differs from a replay."


def _content(row: Row | None) -> object:
    """A row in a form that can be compared, even if it cannot be parsed."""
    try:
        return row and (from_json(row.body), row.open)
    except (ValueError, TypeError):
        return row
