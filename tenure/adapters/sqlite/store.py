"""The `Store` port on SQLite. The home's lock makes every earlier owner a dead one."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from tenure.adapters.sql import named_statements
from tenure.adapters.sqlite import appending
from tenure.adapters.sqlite.connections import Connections
from tenure.adapters.sqlite.tombstones import Tombstones
from tenure.kernel.errors import CannotStart, Damaged
from tenure.kernel.events import SessionKey
from tenure.kernel.views import Summary
from tenure.ports.store import FIRST_KEY, Append, Head, Row, StoredEvent, require_tenant

_SQL = named_statements(Path(__file__).with_name("statements.sql"))


class SqliteStore:
    def __init__(self, path: Path, *, migrate: bool = True) -> None:
        """Only the holder of the home's lock may `migrate`, since an older host may be running.

        For anyone else an older schema stays as it is, and they must write no event to it.
        """
        self.connections = self._db = Connections(path, migrate=migrate)
        self._tombstones = Tombstones(self._db)

    def append(self, appends: Sequence[Append]) -> list[bool]:
        with self._db.committing() as (writer, number):
            return appending.append(writer, self._tombstones, appends, number)

    def head(self, key: SessionKey) -> Head:
        for row in self._read("head", *key):
            return Head(*row)
        return Head(self._tombstones.find(key)[0])

    def checkpoint(self, key: SessionKey) -> StoredEvent | None:
        return next(map(StoredEvent._make, self._read("checkpoint", *key)), None)

    def events(self, key: SessionKey, after: int, limit: int) -> list[StoredEvent]:
        return list(map(StoredEvent._make, self._read("events", *key, after, limit)))

    def events_at(self, key: SessionKey, seqs: Sequence[int]) -> list[StoredEvent]:
        return list(map(StoredEvent._make, self._read("events_at", *key, to_json(seqs).decode())))

    def row(self, key: SessionKey, table: str, id: str) -> bytes | None:
        return next((body for (body,) in self._read("row", *key, table, id)), None)

    def rows(self, key: SessionKey, table: str, last: int | None = None) -> list[Row]:
        found = self._read("rows_from_last", *key, table, -1 if last is None else last)
        return [_row(*row) for row in reversed(found)]

    def summary(self, key: SessionKey) -> Summary | None:
        return next(map(_summary, self._read("summary", *key)), None)

    def sessions(
        self, tenant: str, after: str, limit: int, state: str | None = None, archived: bool = False
    ) -> list[tuple[str, Summary]]:
        statement = "sessions" if state in (None, "IDLE") else "sessions_not_idle"
        found = self._read(statement, tenant, after, state, archived, limit)
        return [(row[1], _summary(row)) for row in found]

    def open_items(self, tenant: str, after: tuple[str, str], limit: int) -> list[tuple[str, Row]]:
        found = self._read("open_items", tenant, *after, limit)
        return [(session, _row(*row)) for session, *row in found]

    def keys(self, after: SessionKey, limit: int) -> list[SessionKey]:
        return list(map(SessionKey._make, self._db.read(_SQL["keys"], (*after, limit))))

    def unfinished(self, host: str, after: SessionKey, limit: int) -> list[SessionKey]:
        return list(map(SessionKey._make, self._db.read(_SQL["unfinished"], (*after, limit))))

    def timers(self, after: tuple[float, SessionKey], limit: int) -> list[tuple[float, SessionKey]]:
        found = self._db.read(_SQL["timers"], (after[0], *after[1], limit))
        return [(wake_at, SessionKey(*key)) for wake_at, *key in found]

    def census(self) -> list[tuple[str, int, int, int]]:
        return self._db.read(_SQL["census"], ())

    def agents(self) -> dict[str, int]:
        return dict(self._db.read(_SQL["agents"], ()))

    def deleted(self, limit: int) -> list[SessionKey]:
        return list(map(SessionKey._make, self._db.read(_SQL["deleted"], (limit,))))

    def anonymize(self, keys: Sequence[SessionKey]) -> None:
        self._tombstones.replace_heads(keys)

    def scrub(self) -> bool:
        """`secure_delete` has zeroed the rows in the newest pages. Older ones are in the log."""
        return self._db.truncate_log()

    def log_host(self, body: bytes) -> None:
        with self._db.transaction() as writer:
            writer.execute(_SQL["log_host"], (body,))

    def host_log(self, last: int) -> list[tuple[int, bytes]]:
        return self._db.read(_SQL["host_log"], (last,))[::-1]

    def set_token(self, digest: str, body: bytes | None) -> None:
        with self._db.transaction() as writer:
            writer.execute(_SQL["set_token"], {"digest": digest, "body": body})

    def token(self, digest: str) -> bytes | None:
        return next((body for (body,) in self._db.read(_SQL["token"], (digest,))), None)

    def tokens(self) -> list[tuple[str, bytes]]:
        return self._db.read(_SQL["tokens"], ())

    def probe(self) -> None:
        with self._db.transaction() as writer:
            writer.execute(_SQL["probe"])

    def check_schedule(self) -> None:
        """Refuses a store whose unfinished work or timers cannot be listed, as none would run."""
        try:
            self.unfinished("", FIRST_KEY, -1)
            self.timers((-inf, FIRST_KEY), -1)
        except Damaged as error:
            raise CannotStart(error.message, error.suggestion) from None

    def close(self) -> None:
        self._db.close()

    def _read(self, statement: str, tenant: str, *parameters: Any) -> list[Any]:
        return self._db.read(_SQL[statement], (require_tenant(tenant), *parameters))


def _summary(row: tuple[Any, ...]) -> Summary:
    summary = Summary(*row[2:])
    return summary._replace(
        archived=bool(summary.archived),
        active=bool(summary.active),
        metadata=from_json(summary.metadata),
    )


def _row(table: str, id: str, body: bytes, open: int) -> Row:
    return Row(table, id, body, bool(open))
