"""The `Keeping` port on PostgreSQL."""

from __future__ import annotations

from collections.abc import Sequence

from tenure.adapters.postgres.arrays import TEXT, USERS_TEXT, columns
from tenure.adapters.postgres.database import Database
from tenure.adapters.postgres.keys import decode_key, encode_cursor, encode_key
from tenure.kernel.events import SessionKey
from tenure.kernel.model import RowKey
from tenure.ports.maintenance import DeadLetter, Since, Tail
from tenure.ports.store import StoredEvent


class PostgresMaintenance:
    def __init__(self, database: Database) -> None:
        self._db = database

    def tails(self) -> dict[SessionKey, Tail]:
        found = self._db.run("tails", bulk=True)
        return {decode_key(*key): (seq, checksum) for *key, seq, checksum in found}

    def prune(
        self,
        key: SessionKey,
        old: StoredEvent,
        snapshot: StoredEvent,
        rows: Sequence[RowKey],
        unless: Since,
    ) -> bool:
        parameters = *encode_key(key), old.checksum, *snapshot, *columns(rows, TEXT, USERS_TEXT)
        after, types = unless
        parameters += after, *columns([(type,) for type in types], TEXT)
        return self._db.run("prune", *parameters, bulk=True) == [(True,)]

    def read_by_all(self, key: SessionKey) -> int | None:
        seq: int | None = self._db.run("read_by_all", *encode_key(key))[0][0]
        return seq

    def enrol(self, projection: str) -> None:
        self._db.run("enrol", projection)

    def forget(self, projection: str) -> None:
        self._db.run("forget", projection, bulk=True)

    def projections(self) -> list[str]:
        return [name for (name,) in self._db.run("projections")]

    def behind(
        self, projection: str, after: SessionKey, limit: int
    ) -> list[tuple[SessionKey, int, int]]:
        found = self._db.run("behind", projection, *encode_cursor(after), limit, bulk=True)
        return [(decode_key(*key), offset, last) for *key, offset, last in found]

    def offset(self, projection: str, key: SessionKey) -> int:
        return next((seq for (seq,) in self._db.run("offset", projection, *encode_key(key))), 0)

    def advance(
        self, projection: str, key: SessionKey, event: StoredEvent, error: str | None = None
    ) -> None:
        reason = None if error is None else error.encode()
        self._db.run("advance", projection, *encode_key(key), event.seq, event.checksum, reason)

    def dead_letters(self, projection: str) -> list[DeadLetter]:
        found = self._db.run("dead_letters", projection, bulk=True)
        return [DeadLetter(decode_key(*key), seq, error.decode()) for *key, seq, error in found]

    def drop_dead_letter(self, projection: str, key: SessionKey, seq: int) -> None:
        self._db.run("drop_dead_letter", projection, *encode_key(key), seq)
