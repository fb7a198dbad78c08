"""What is left of a deleted session: its last epoch, under a keyed hash of its tenant and id."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from hashlib import blake2b

from pydantic_core import to_json

from tenure.adapters.sqlite.connections import Connections
from tenure.kernel.events import SessionKey

_FIRST_VERSION = 2
_ANONYMIZE = """
    INSERT OR REPLACE INTO tombstones SELECT :digest, epoch, batch FROM heads
    WHERE tenant = :tenant AND session = :id AND last_seq = 0;
    DELETE FROM heads WHERE tenant = :tenant AND session = :id AND last_seq = 0;
"""


class Tombstones:
    """Reads and writes tombstones. One stands in for a session's head when `heads` has no row."""

    def __init__(self, connections: Connections) -> None:
        self._db = connections

    def digest(self, key: SessionKey) -> str:
        return blake2b(to_json(list(key)), key=self._secret, digest_size=16).hexdigest()

    def find(self, key: SessionKey) -> tuple[int, str | None]:
        """The epoch and the batch of the session's deletion, or 0 and None."""
        if not self._secret:
            return 0, None
        sql = "SELECT epoch, batch FROM tombstones WHERE digest = ?"
        return next(iter(self._db.read(sql, (self.digest(key),))), (0, None))

    def replace_heads(self, keys: Sequence[SessionKey]) -> None:
        rows = [key._asdict() | {"digest": self.digest(key)} for key in keys]
        with self._db.transaction() as writer:
            writer.executemany(_ANONYMIZE, rows)

    @cached_property
    def _secret(self) -> bytes:
        """Empty for an older schema that is only being read, which has no tombstones."""
        if self._db.read("PRAGMA user_version", ())[0][0] < _FIRST_VERSION:
            return b""
        return bytes(self._db.read("SELECT secret FROM tombstone_secret", ())[0][0])
