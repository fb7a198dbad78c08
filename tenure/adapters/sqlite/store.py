"""The `Store` port on SQLite. The home's lock makes every earlier owner a dead one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from tenure.adapters.sql import SqlStore, named_statements
from tenure.adapters.sqlite import appending
from tenure.adapters.sqlite.connections import Connections
from tenure.adapters.sqlite.tombstones import Tombstones
from tenure.kernel.errors import CannotStart, Damaged
from tenure.kernel.events import SessionKey
from tenure.kernel.model import RowKey
from tenure.ports.maintenance import Since
from tenure.ports.store import FIRST_KEY, Append, Head, IndexEntry, Row, StoredEvent

if TYPE_CHECKING:
    from tenure.adapters.listing import SqlDialect

_SQL = named_statements(Path(__file__).with_name("statements.sql"))
_READS = {name for name, sql in _SQL.items() if sql.startswith("SELECT")}


class SqliteStore(SqlStore):
    """The store of a home: one file, which one host at a time writes sessions to."""

    def __init__(self, path: Path, *, migrate: bool = True, read_only: bool = False) -> None:
        """Only the holder of the home's lock may `migrate`, since an older host may be running.

        For anyone else an older schema stays as it is, and they must write no event to it.
        """
        self.connections = self._db = Connections(path, migrate=migrate, read_only=read_only)
        self._tombstones = Tombstones(self._db)

    def run(self, statement: str, *parameters: Any) -> list[Any]:
        if statement in _READS:
            return self._db.read(_SQL[statement], parameters)
        with self._db.transaction() as writer:
            writer.execute(_SQL[statement], _numbered(*parameters))
        return []

    def query(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        return self._db.read(sql, parameters)

    def dialect(self) -> SqlDialect:
        """A store of version 1 has no held turn, nor the column that would say so."""
        from tenure.adapters.sqlite import search

        return search.DIALECT if self._is_current() else search.DIALECT._replace(is_held="false")

    def backlog(self, start: SessionKey, limit: int) -> list[SessionKey]:
        """A store of version 1 has no index, and so all of its sessions are behind."""
        if self._is_current():
            return super().backlog(start, limit)
        first = [start] if start.id and self.head(start).last_seq else []
        return (first + self.keys(start, limit))[:limit]

    def schedules(
        self, tenant: str, after: tuple[str, str], limit: int, name: str | None = None
    ) -> list[tuple[str, Row]]:
        """A store of version 1, which is read as it is, has none."""
        return super().schedules(tenant, after, limit, name) if self._is_current() else []

    def index_entry(self, key: SessionKey) -> tuple[int, set[int]] | None:
        from tenure.adapters.sqlite import search

        found = self.run("index_entry", *key) if self._has_index else ()
        return next(((seq, search.decode(terms)) for seq, terms in found), None)

    def index(self, entries: Sequence[IndexEntry]) -> list[bool]:
        from tenure.adapters.sqlite import search

        return search.index(self._db, entries)

    def append(self, appends: Sequence[Append]) -> list[bool]:
        with self._db.committing() as (writer, number):
            return appending.append(writer, self._tombstones, appends, number)

    def head(self, key: SessionKey) -> Head:
        for row in self._db.read(_SQL["head"], self.encode_key(key)):
            return Head(*row)
        return Head(self._tombstones.find(key)[0])

    def events_at(self, key: SessionKey, seqs: Sequence[int]) -> list[StoredEvent]:
        found = self.run("events_at", *self.encode_key(key), to_json(seqs).decode())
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
        with self._db.transaction() as writer:
            if writer.execute(_SQL["has_event"], (*key, after, to_json(types).decode())).get:
                return False
            writer.execute(_SQL["replace_event"], (*key, old.checksum, *snapshot))
            if not writer.changes():
                return False
            writer.execute(_SQL["delete_before"], _numbered(*key, snapshot.seq))
            writer.executemany(_SQL["delete_row"], [key + row for row in rows])
            writer.execute(_SQL["index_again"], _numbered(*key))
        self._purge_index()
        return True

    def anonymize(self, keys: Sequence[SessionKey]) -> None:
        self._tombstones.replace_heads(keys)

    def scrub(self) -> bool:
        """Empties the write-ahead log, which alone holds rows that `secure_delete` left."""
        self._purge_index()
        while self._has_index and self.run("deleted_term_in_a_merge"):
            from tenure.adapters.sqlite import search

            if not search.merge_some(self._db):
                break
        return self._db.truncate_log()

    def access_log(self, start: int) -> list[tuple[int, bytes]]:
        """A store of version 1, which is read as it is, has none."""
        return super().access_log(start) if self.run("has_access_log") else []

    def set_token(self, digest: str, body: bytes | None) -> None:
        self.run("set_token", digest, body)

    def probe(self) -> None:
        self.run("probe")

    def check_schedule(self) -> None:
        """Refuses a store whose unfinished work or timers cannot be listed, as none would run."""
        try:
            self.unfinished("", FIRST_KEY, -1)
            self.timers((-inf, FIRST_KEY), -1)
        except Damaged as error:
            raise CannotStart(error.message, error.suggestion) from None

    def close(self) -> None:
        self._db.close()

    @cached_property
    def _has_index(self) -> bool:
        """A store of version 1 is read as it is, and has none."""
        return bool(self.run("has_index"))

    def _is_current(self) -> bool:
        """A store of version 1 is looked at again, since a host may have migrated it."""
        return self._has_index or bool(self.run("has_index"))

    def _purge_index(self) -> None:
        if self._has_index and self.run("dropped_entry"):
            from tenure.adapters.sqlite import search

            search.purge(self._db)


def _numbered(*parameters: Any) -> dict[str, Any]:
    """Binds `?1`, `?2` and so on by name, so that each statement of a script gets them all."""
    return {str(number): value for number, value in enumerate(parameters, 1)}
