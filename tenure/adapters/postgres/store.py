"""The `Store` and `Blobs` ports on PostgreSQL."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from tenure.adapters.postgres.arrays import (
    BIGINT,
    BOOLEAN,
    BYTES,
    FLOAT,
    TEXT,
    USERS_TEXT,
    Array,
    columns,
)
from tenure.adapters.postgres.database import Database
from tenure.adapters.postgres.keys import decode_key, encode_cursor, encode_key
from tenure.adapters.postgres.watermarks import Watermarks
from tenure.kernel.events import SessionKey
from tenure.kernel.views import Summary
from tenure.ports.store import Append, Head, Row, StoredEvent, require_tenant

_HEAD = (USERS_TEXT, USERS_TEXT, TEXT, BIGINT, BIGINT, BIGINT, BIGINT, TEXT)
_REMOVAL = (BIGINT, TEXT, BIGINT, BIGINT)
_SEALED = (BIGINT, BIGINT, TEXT, BYTES, BIGINT)
_RECORD = (BIGINT, TEXT, USERS_TEXT, BYTES, BOOLEAN)
_SUMMARY = (BIGINT, TEXT, USERS_TEXT, *[BIGINT] * 3, FLOAT, FLOAT, BOOLEAN, BOOLEAN, FLOAT, BYTES)


class PostgresStore:
    def __init__(self, database: Database) -> None:
        self._db, self._watermarks = database, Watermarks(database)

    def append(self, appends: Sequence[Append]) -> list[bool]:
        for a in appends:
            require_tenant(a.key.tenant)
        ordered = sorted(appends, key=lambda a: a.key)
        arrays, bulk = _arrays(ordered), any(a.clear for a in appends)
        send = partial(self._db.run, "append", *arrays, bulk=bulk)
        stored = self._watermarks.commit(ordered, send)
        by_key = {a.key: outcome for a, outcome in zip(ordered, stored, strict=True)}
        return [by_key[a.key] for a in appends]

    def head(self, key: SessionKey) -> Head:
        return next(map(Head._make, self._db.run("head", *encode_key(key))), Head())

    def checkpoint(self, key: SessionKey) -> StoredEvent | None:
        return next(
            map(StoredEvent._make, self._db.run("checkpoint", *encode_key(key), bulk=True)), None
        )

    def events(self, key: SessionKey, after: int, limit: int) -> list[StoredEvent]:
        return list(
            map(
                StoredEvent._make, self._db.run("events", *encode_key(key), after, limit, bulk=True)
            )
        )

    def events_at(self, key: SessionKey, seqs: Sequence[int]) -> list[StoredEvent]:
        found = self._db.run("events_at", *encode_key(key), BIGINT(seqs), bulk=True)
        return list(map(StoredEvent._make, found))

    def row(self, key: SessionKey, table: str, id: str) -> bytes | None:
        return next(
            (body for (body,) in self._db.run("row", *encode_key(key), table, id.encode())), None
        )

    def rows(self, key: SessionKey, table: str, last: int | None = None) -> list[Row]:
        found = self._db.run("rows_from_last", *encode_key(key), table, last, bulk=True)
        return [_row(*row) for row in reversed(found)]

    def summary(self, key: SessionKey) -> Summary | None:
        return next(map(_summary, self._db.run("summary", *encode_key(key))), None)

    def sessions(
        self, tenant: str, after: str, limit: int, state: str | None = None, archived: bool = False
    ) -> list[tuple[str, Summary]]:
        found = self._db.run("sessions", *encode_key((tenant, after)), state, archived, limit)
        return [(row[1].decode(), _summary(row)) for row in found]

    def open_items(self, tenant: str, after: tuple[str, str], limit: int) -> list[tuple[str, Row]]:
        found = self._db.run(
            "open_items", *encode_key((tenant, after[0])), after[1].encode(), limit
        )
        return [(session.decode(), _row(*row)) for session, *row in found]

    def keys(self, after: SessionKey, limit: int) -> list[SessionKey]:
        return [decode_key(*row) for row in self._db.run("keys", *encode_cursor(after), limit)]

    def unfinished(self, host: str, after: SessionKey, limit: int) -> list[SessionKey]:
        found = self._db.run("unfinished", *encode_cursor(after), host, limit)
        return [decode_key(*row) for row in found]

    def timers(self, after: tuple[float, SessionKey], limit: int) -> list[tuple[float, SessionKey]]:
        found = self._db.run("timers", float(after[0]), *encode_cursor(after[1]), limit)
        return [(wake_at, decode_key(*key)) for wake_at, *key in found]

    def census(self) -> list[tuple[str, int, int, int]]:
        return self._db.run("census")

    def agents(self) -> dict[str, int]:
        return {agent.decode(): count for agent, count in self._db.run("agents", bulk=True)}

    def deleted(self, limit: int) -> list[SessionKey]:
        return [decode_key(*row) for row in self._db.run("deleted", limit, bulk=True)]

    def anonymize(self, keys: Sequence[SessionKey]) -> None:
        self._db.run("anonymize", *columns(keys, USERS_TEXT, USERS_TEXT))

    def scrub(self) -> bool:
        """The server's files are the server's to clear."""
        return True

    def log_host(self, body: bytes) -> None:
        self._db.run("log_host", body)

    def host_log(self, last: int) -> list[tuple[int, bytes]]:
        return self._db.run("host_log", last)[::-1]

    def set_token(self, digest: str, body: bytes | None) -> None:
        if body is None:
            self._db.run("delete_token", digest)
            self.probe()  # Sent twice, the deletion writes nothing, and so waits for no standby.
        else:
            self._db.run("put_token", digest, body)

    def token(self, digest: str) -> bytes | None:
        return next((body for (body,) in self._db.run("token", digest)), None)

    def tokens(self) -> list[tuple[str, bytes]]:
        return self._db.run("tokens")

    def probe(self) -> None:
        self.append([])

    def close(self) -> None:
        self._db.close()


class PostgresBlobs:
    def __init__(self, database: Database) -> None:
        self._db = database

    def put(self, key: SessionKey, name: str, data: bytes) -> None:
        self._db.run("put_blob", *encode_key(key), name, data)

    def get(self, key: SessionKey, name: str) -> bytes | None:
        return next(
            (body for (body,) in self._db.run("blob", *encode_key(key), name, bulk=True)), None
        )

    def names(self, key: SessionKey) -> list[str]:
        return [name for (name,) in self._db.run("blob_names", *encode_key(key))]

    def delete(self, key: SessionKey, names: list[str]) -> None:
        self._db.run("delete_blobs", *encode_key(key), TEXT(names), bulk=True)


def _arrays(appends: list[Append]) -> list[Array]:
    """The arguments of the function `tenure.append`."""
    placed = list(enumerate(appends, 1))
    removing = [(at, a) for at, a in placed if a.clear or a.set_aside]
    removals = [(at, a.clear, *(a.set_aside or (None, None))) for at, a in removing]
    records = {(at, row.table, row.id): (at, *row) for at, a in placed for row in a.rows}
    summaries = [(at, a.summary) for at, a in placed if a.summary]
    return [
        *columns([(*a.key, a.batch, *a.after[:2], *a.head[:3]) for a in appends], *_HEAD),
        *columns(removals, *_REMOVAL),
        *columns([(at, *event) for at, a in placed for event in a.events], *_SEALED),
        *columns([(at, *a.checkpoint) for at, a in placed if a.checkpoint], *_SEALED),
        *columns(list(records.values()), *_RECORD),
        *columns([(at, *row[:-1], to_json(row.metadata)) for at, row in summaries], *_SUMMARY),
    ]


def _summary(row: tuple[Any, ...]) -> Summary:
    _, _, state, agent, *plain, metadata = row
    return Summary._make((state, agent.decode(), *plain, from_json(metadata)))


def _row(table: str, id: bytes, body: bytes, open: bool) -> Row:
    return Row(table, id.decode(), body, open)
