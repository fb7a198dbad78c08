"""What the SQLite and PostgreSQL stores share: each method runs the statement of its name.

Each database keeps its own statements in a `.sql` file, each under a line `-- name: ...`.
Statements of one name take the same parameters and give the same columns.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from tenure.kernel.events import SessionKey
from tenure.kernel.results import TenantInfo
from tenure.kernel.views import Summary
from tenure.ports.maintenance import Tail
from tenure.ports.store import (
    AFTER_ALL_IDS,
    AuditQuery,
    ItemPlace,
    Row,
    SessionQuery,
    StoredEvent,
    require_tenant,
)

if TYPE_CHECKING:
    from tenure.adapters.listing import ListingSql, SqlDialect


def named_statements(path: Path) -> dict[str, str]:
    """The statements of a `.sql` file, by name."""
    _, *parts = re.split(r"^-- name: (\w+)\n", path.read_text(encoding="utf-8"), flags=re.M)
    return {name: sql.strip() for name, sql in zip(parts[::2], parts[1::2], strict=True)}


class SqlStore(ABC):
    """The methods of the ports `Store` and `Maintenance` that are one statement on any database."""

    @abstractmethod
    def run(self, statement: str, *parameters: Any) -> list[Any]:
        """Runs the statement of this name as one transaction, and returns its rows."""

    @abstractmethod
    def query(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        """Runs a SELECT that was written for the occasion, in this database's `dialect`."""

    @abstractmethod
    def dialect(self) -> SqlDialect: ...

    def encode(self, text: str) -> Any:
        """Text that a user chose, such as an id, in the form that the database keeps it in."""
        return text

    def decode(self, stored: Any) -> Any:
        return stored

    def encode_key(self, key: tuple[str, str]) -> tuple[Any, Any]:
        return self.encode(require_tenant(key[0])), self.encode(key[1])

    def encode_cursor(self, after: SessionKey) -> tuple[Any, Any]:
        """A key that a listing goes on from. Unlike a session's key, it may name no tenant."""
        return self.encode(after[0]), self.encode(after[1])

    def decode_key(self, tenant: Any, id: Any) -> SessionKey:
        return SessionKey(self.decode(tenant), self.decode(id))

    # ---- Store ----

    def checkpoint(self, key: SessionKey) -> StoredEvent | None:
        return next(map(StoredEvent._make, self.run("checkpoint", *self.encode_key(key))), None)

    def events(self, key: SessionKey, after: int, limit: int) -> list[StoredEvent]:
        return list(map(StoredEvent._make, self.run("events", *self.encode_key(key), after, limit)))

    def keys(self, after: SessionKey, limit: int) -> list[SessionKey]:
        return self._keys("keys", *self.encode_cursor(after), limit)

    def row(self, key: SessionKey, table: str, id: str) -> bytes | None:
        found = self.run("row", *self.encode_key(key), table, self.encode(id))
        return found[0][0] if found else None

    def rows(
        self, key: SessionKey, table: str, last: int | None = None, before: str | None = None
    ) -> list[Row]:
        bound = self.encode(AFTER_ALL_IDS if before is None else before)
        found = self.run("rows_from_last", *self.encode_key(key), table, last, bound)
        return [self._row(*row) for row in reversed(found)]

    def summary(self, key: SessionKey) -> Summary | None:
        return next(map(self._summary, self.run("summary", *self.encode_key(key))), None)

    def sessions(
        self, tenant: str, query: SessionQuery, limit: int, terms: Sequence[int] = ()
    ) -> list[tuple[str, Summary, str | None]]:
        found = self._listing(tenant, query, terms).page(limit)
        return [
            (self.decode(row[1]), self._summary(row[:-1]), row[-1] and from_json(row[-1])["title"])
            for row in found
        ]

    def count_sessions(self, tenant: str, query: SessionQuery, terms: Sequence[int] = ()) -> int:
        return self._listing(tenant, query, terms).count()

    def backlog(self, start: SessionKey, limit: int) -> list[SessionKey]:
        return self._keys("backlog", *self.encode_cursor(start), limit)

    def decisions(self, tenant: str, query: AuditQuery, limit: int) -> list[tuple[float, str, int]]:
        from tenure.adapters.listing import decisions_sql

        sql = decisions_sql(self.dialect(), self.encode, require_tenant(tenant), query, limit)
        return [(time, self.decode(session), seq) for time, session, seq in self.query(*sql)]

    def open_items(self, tenant: str, after: ItemPlace, limit: int) -> list[tuple[str, Row]]:
        # The time goes as text, so that the database reads it just as it reads the one in a body.
        cursor = *self.encode_key((tenant, after[1])), self.encode(after[2]), repr(after[0])
        found = self.run("open_items", *cursor, limit)
        return [(self.decode(session), self._row(*row)) for session, *row in found]

    def app_versions(self, tenant: str) -> dict[str, int]:
        found = self.run("app_versions", self.encode(require_tenant(tenant)))
        return {self.decode(version) if version else "": count for version, count in found}

    def tenants(self, first: str, limit: int, waiting: bool) -> list[TenantInfo]:
        found = self.run("tenants", self.encode(first), waiting, limit)
        return [TenantInfo(self.decode(name), *counts) for name, *counts in found]

    def at_work(self, after: SessionKey, limit: int) -> list[SessionKey]:
        return self._keys("at_work", *self.encode_cursor(after), limit)

    def schedules(
        self, tenant: str, after: tuple[str, str], limit: int, name: str | None = None
    ) -> list[tuple[str, Row]]:
        after = after if name is None else max(after, (name, ""))
        cursor = *self.encode_key((tenant, after[0])), self.encode(after[1])
        found = self.run("schedules" if name is None else "schedules_named", *cursor, limit)
        rows = [(self.decode(session), self._row(*row)) for session, *row in found]
        return [(session, row) for session, row in rows if name in (None, row.id)]

    def unfinished(
        self, host: str, after: SessionKey, limit: int, own_paused: bool = True
    ) -> list[SessionKey]:
        return self._keys("unfinished", *self.encode_cursor(after), host, limit, own_paused)

    def timers(self, after: tuple[float, SessionKey], limit: int) -> list[tuple[float, SessionKey]]:
        found = self.run("timers", float(after[0]), *self.encode_cursor(after[1]), limit)
        return [(wake_at, self.decode_key(*key)) for wake_at, *key in found]

    def set_rate_note(self, limit: str, host: str, body: bytes, now: float, ttl: float) -> None:
        self.run("set_rate_note", limit, host, now, ttl, body)

    def rate_notes(self, limit: str) -> list[bytes]:
        return [body for (body,) in self.run("rate_notes", limit)]

    def log_host(self, body: bytes) -> None:
        self.run("log_host", body)

    def host_log(self, last: int) -> list[tuple[int, bytes]]:
        return self.run("host_log", last)[::-1]

    def census(self) -> list[tuple[str, int, int, int]]:
        return self.run("census")

    def agents(self) -> dict[str, int]:
        return {self.decode(agent): count for agent, count in self.run("agents")}

    def log_access(self, seq: int, body: bytes) -> None:
        self.run("log_access", seq, body)

    def access_log(self, start: int) -> list[tuple[int, bytes]]:
        return self.run("access_log", start)

    def token(self, digest: str) -> bytes | None:
        return next((body for (body,) in self.run("token", digest)), None)

    def tokens(self) -> list[tuple[str, bytes]]:
        return self.run("tokens")

    def deleted(self, limit: int) -> list[SessionKey]:
        return self._keys("deleted", limit)

    # ---- Maintenance ----

    def tails(self) -> dict[SessionKey, Tail]:
        found = self.run("tails")
        return {self.decode_key(*key): (seq, checksum) for *key, seq, checksum in found}

    def read_by_all(self, key: SessionKey) -> int | None:
        seq: int | None = self.run("read_by_all", *self.encode_key(key))[0][0]
        return seq

    def enrol(self, projection: str) -> None:
        self.run("enrol", projection)

    def forget(self, projection: str) -> None:
        self.run("forget", projection)

    def projections(self) -> list[str]:
        return [name for (name,) in self.run("projections")]

    def behind(
        self, projection: str, after: SessionKey, limit: int
    ) -> list[tuple[SessionKey, int, int]]:
        found = self.run("behind", projection, *self.encode_cursor(after), limit)
        return [(self.decode_key(*key), offset, last) for *key, offset, last in found]

    def offset(self, projection: str, key: SessionKey) -> int:
        found = self.run("offset", projection, *self.encode_key(key))
        return next((seq for (seq,) in found), 0)

    def advance(
        self, projection: str, key: SessionKey, event: StoredEvent, error: str | None = None
    ) -> None:
        where = *self.encode_key(key), event.seq, event.checksum
        reason = None if error is None else self.encode(error)
        self.run("advance", projection, *where, reason)

    def dead_letters(self, projection: str) -> list[tuple[SessionKey, int, str]]:
        found = self.run("dead_letters", projection)
        return [(self.decode_key(*key), seq, self.decode(error)) for *key, seq, error in found]

    def drop_dead_letter(self, projection: str, key: SessionKey, seq: int) -> None:
        self.run("drop_dead_letter", projection, *self.encode_key(key), seq)

    def _listing(self, tenant: str, query: SessionQuery, terms: Sequence[int]) -> ListingSql:
        from tenure.adapters.listing import ListingSql

        require_tenant(tenant)
        return ListingSql(self.dialect(), self.query, self.encode, tenant, query, terms)

    def _keys(self, statement: str, *parameters: Any) -> list[SessionKey]:
        return [self.decode_key(*row) for row in self.run(statement, *parameters)]

    def _row(self, table: str, id: Any, body: bytes, open: int) -> Row:
        return Row(table, self.decode(id), body, bool(open))

    def _summary(self, row: tuple[Any, ...]) -> Summary:
        summary = Summary(*row[2:])
        return summary._replace(
            agent=self.decode(summary.agent),
            archived=bool(summary.archived),
            active=bool(summary.active),
            metadata=from_json(summary.metadata),
            app_version=summary.app_version and self.decode(summary.app_version),
        )
