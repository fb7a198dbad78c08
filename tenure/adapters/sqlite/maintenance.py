"""The `Keeping` port on SQLite."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from tenure.adapters.sql import named_statements
from tenure.adapters.sqlite.connections import Connections
from tenure.kernel.events import SessionKey
from tenure.kernel.model import RowKey
from tenure.ports.maintenance import DeadLetter, Since, Tail
from tenure.ports.store import StoredEvent

_SQL = named_statements(Path(__file__).with_name("maintenance.sql"))


class SqliteMaintenance:
    def __init__(self, connections: Connections) -> None:
        self._db = connections

    def tails(self) -> dict[SessionKey, Tail]:
        found = self._db.read(_SQL["tails"], ())
        return {SessionKey(*key): (seq, checksum) for *key, seq, checksum in found}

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
            writer.execute(_SQL["delete_before"], key._asdict() | {"seq": snapshot.seq})
            writer.executemany(_SQL["delete_row"], [key + row for row in rows])
        return True

    def read_by_all(self, key: SessionKey) -> int | None:
        seq: int | None = self._db.read(_SQL["read_by_all"], key)[0][0]
        return seq

    def enrol(self, projection: str) -> None:
        self._write("enrol", projection=projection)

    def forget(self, projection: str) -> None:
        self._write("forget", projection=projection)

    def projections(self) -> list[str]:
        return [name for (name,) in self._db.read(_SQL["projections"], ())]

    def behind(
        self, projection: str, after: SessionKey, limit: int
    ) -> list[tuple[SessionKey, int, int]]:
        found = self._db.read(_SQL["behind"], (projection, *after, limit))
        return [(SessionKey(*key), offset, last) for *key, offset, last in found]

    def offset(self, projection: str, key: SessionKey) -> int:
        return next((seq for (seq,) in self._db.read(_SQL["offset"], (projection, *key))), 0)

    def advance(
        self, projection: str, key: SessionKey, event: StoredEvent, error: str | None = None
    ) -> None:
        where = key._asdict() | {"seq": event.seq, "checksum": event.checksum}
        self._write("advance", projection=projection, error=error, **where)

    def dead_letters(self, projection: str) -> list[DeadLetter]:
        found = self._db.read(_SQL["dead_letters"], (projection,))
        return [DeadLetter(SessionKey(*key), seq, error) for *key, seq, error in found]

    def drop_dead_letter(self, projection: str, key: SessionKey, seq: int) -> None:
        self._write("drop_dead_letter", projection=projection, seq=seq, **key._asdict())

    def _write(self, statement: str, **parameters: Any) -> None:
        with self._db.transaction() as writer:
            writer.execute(_SQL[statement], parameters)
