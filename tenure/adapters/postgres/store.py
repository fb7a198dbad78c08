"""The `Store` and `Blobs` ports on PostgreSQL."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from pydantic_core import to_json

from tenure.adapters.listing import SqlDialect
from tenure.adapters.postgres import search
from tenure.adapters.postgres.arrays import BIGINT, BOOLEAN, BYTES, FLOAT, TEXT, USERS_TEXT, columns
from tenure.adapters.postgres.database import Database
from tenure.adapters.postgres.watermarks import Watermarks
from tenure.adapters.sql import SqlStore
from tenure.kernel.events import SessionKey
from tenure.kernel.model import RowKey
from tenure.ports.maintenance import Since
from tenure.ports.store import Append, Head, IndexEntry, StoredEvent, require_tenant

_KEY = attrgetter("key")
_HEAD = (USERS_TEXT, USERS_TEXT, TEXT, BIGINT, BIGINT, BIGINT, BIGINT, TEXT)
_REMOVAL = (BIGINT, TEXT, BIGINT, BIGINT)
_EVENT = (BIGINT, BIGINT, TEXT, BYTES, BIGINT)
_RECORD = (BIGINT, TEXT, USERS_TEXT, BYTES, BOOLEAN)
_SUMMARY = (
    BIGINT,
    TEXT,
    USERS_TEXT,
    *[BIGINT] * 3,
    FLOAT,
    FLOAT,
    BOOLEAN,
    BOOLEAN,
    FLOAT,
    BYTES,
    USERS_TEXT,
    TEXT,
)


class PostgresStore(SqlStore):
    """The store that several hosts share. Users' text is bytes, which sort by code point."""

    def __init__(self, database: Database) -> None:
        self._db, self._watermarks = database, Watermarks(database)

    def run(self, statement: str, *parameters: Any) -> list[Any]:
        return self._db.run(statement, *parameters)

    def query(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        return self._db.run_sql(sql, parameters, bulk=True)

    def dialect(self) -> SqlDialect:
        return search.DIALECT

    def index_entry(self, key: SessionKey) -> tuple[int, set[int]] | None:
        found = self._db.run("index_entry", *self.encode_key(key))
        return next(((seq, set(terms)) for seq, terms in found), None)

    def index(self, entries: Sequence[IndexEntry]) -> list[bool]:
        return search.index(self._db, entries)

    def encode(self, text: str) -> bytes:
        return text.encode()

    def decode(self, stored: bytes) -> str:
        return stored.decode()

    def append(self, appends: Sequence[Append]) -> list[bool]:
        ordered = sorted(appends, key=_KEY)
        arrays, bulk = _arrays(ordered), any(map(attrgetter("clear"), appends))
        send = partial(self._db.run, "append", *arrays, bulk=bulk)
        stored = self._watermarks.commit(ordered, send)
        by_key = dict(zip(map(_KEY, ordered), stored, strict=True))
        return [by_key[append.key] for append in appends]

    def head(self, key: SessionKey) -> Head:
        return next(map(Head._make, self._db.run("head", *self.encode_key(key))), Head())

    def events_at(self, key: SessionKey, seqs: Sequence[int]) -> list[StoredEvent]:
        found = self._db.run("events_at", *self.encode_key(key), BIGINT(seqs))
        return list(map(StoredEvent._make, found))

    def prune(
        self,
        key: SessionKey,
        old: StoredEvent,
        snapshot: StoredEvent,
        rows: Sequence[RowKey],
        unless: Since,
    ) -> bool:
        after, types = unless
        cut = *self.encode_key(key), old.checksum, *snapshot, *columns(rows, TEXT, USERS_TEXT)
        return self._db.run("prune", *cut, after, TEXT(types)) == [(True,)]

    def anonymize(self, keys: Sequence[SessionKey]) -> None:
        self._db.run("anonymize", *columns(keys, USERS_TEXT, USERS_TEXT))

    def scrub(self) -> bool:
        """Does nothing, since Tenure manages none of the server's files."""
        return True

    def set_token(self, digest: str, body: bytes | None) -> None:
        if body is None:
            self._db.run("delete_token", digest)
            self.probe()  # Sent twice, the deletion writes nothing, and so waits for no standby.
        else:
            self._db.run("put_token", digest, body)

    def probe(self) -> None:
        self.append([])

    def close(self) -> None:
        self._db.close()


class PostgresBlobs:
    """Blobs in a table of the store's own database."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def put(self, key: SessionKey, name: str, data: bytes) -> None:
        self._db.run("put_blob", *_key(key), name, data)

    def get(self, key: SessionKey, name: str) -> bytes | None:
        return next((body for (body,) in self._db.run("blob", *_key(key), name)), None)

    def names(self, key: SessionKey) -> list[str]:
        return [name for (name,) in self._db.run("blob_names", *_key(key))]

    def delete(self, key: SessionKey, names: list[str]) -> None:
        self._db.run("delete_blobs", *_key(key), TEXT(names))


def _key(key: SessionKey) -> tuple[bytes, bytes]:
    return require_tenant(key.tenant).encode(), key.id.encode()


def _arrays(appends: list[Append]) -> list[bytes]:
    """The arguments of the function `tenure.append`, and then the inputs that must be new."""
    lists: tuple[list[tuple[object, ...]], ...] = [], [], [], [], [], []
    heads, removals, events, checkpoints, summaries, inputs = lists
    records: dict[object, tuple[object, ...]] = {}
    for at, append in enumerate(appends, 1):
        key, batch, after, head, stored, rows, summary, saved, clear, aside, new_inputs = append
        heads.append((require_tenant(key.tenant), key.id, batch, *after[:2], *head[:3]))
        if clear or aside:
            removals.append((at, clear, *(aside or (None, None))))
        events += map((at,).__add__, stored)
        if saved:
            checkpoints.append((at, *saved))
        for row in rows:
            records[at, row.table, row.id] = at, *row
        if summary:
            summaries.append((at, *summary[:10], to_json(summary.metadata), *summary[11:]))
        for input_id in new_inputs:
            inputs.append((at, input_id))
    return [
        *columns(heads, *_HEAD),
        *columns(removals, *_REMOVAL),
        *columns(events, *_EVENT),
        *columns(checkpoints, *_EVENT),
        *columns([*records.values()], *_RECORD),
        *columns(summaries, *_SUMMARY),
        *columns(inputs, BIGINT, USERS_TEXT),
    ]
