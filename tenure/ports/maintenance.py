"""What a store does for backups, pruning and projections.

None of it moves a head, so it needs no owner. A write names the event that it rests on, and does
nothing if that has gone, as when the session was deleted meanwhile. Every method blocks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeAlias

from tenure.kernel.events import SessionKey
from tenure.kernel.model import RowKey
from tenure.ports.store import StoredEvent

Tail: TypeAlias = tuple[int, int | None]
"""A log's last seq, and that event's checksum unless it is missing."""

Since: TypeAlias = tuple[int, Sequence[str]]
"""The events that come after a seq, and have one of these types."""


class Maintenance(Protocol):
    """A store's support for backups, pruning and projections. Its plugin port is `keeping`."""

    def tails(self) -> dict[SessionKey, Tail]:
        """Where every log ends, all at one instant, in order of key."""

    def prune(
        self,
        key: SessionKey,
        old: StoredEvent,
        snapshot: StoredEvent,
        rows: Sequence[RowKey],
        unless: Since,
    ) -> bool:
        """Atomically replaces `old` with the snapshot, and deletes `rows` and earlier events.

        It does nothing, and returns False, if an event that `unless` names is committed first.
        """

    def read_by_all(self, key: SessionKey) -> int | None:
        """The seq up to which no projection needs the log any more. None if there are none."""

    def enrol(self, projection: str) -> None:
        """Registers a projection, so that pruning waits for it."""

    def forget(self, projection: str) -> None:
        """Removes a projection, with its offsets and dead letters."""

    def projections(self) -> list[str]: ...

    def behind(
        self, projection: str, after: SessionKey, limit: int
    ) -> list[tuple[SessionKey, int, int]]:
        """The sessions that it has not read to the end, in order, with offset and last seq."""

    def offset(self, projection: str, key: SessionKey) -> int:
        """The last seq of this session that the projection has read, or 0."""

    def advance(
        self, projection: str, key: SessionKey, event: StoredEvent, error: str | None = None
    ) -> None:
        """Raises the offset to this event, which with an `error` becomes a dead letter."""

    def dead_letters(self, projection: str) -> list[tuple[SessionKey, int, str]]:
        """The events that its handler kept failing on, each by its seq and with the error."""

    def drop_dead_letter(self, projection: str, key: SessionKey, seq: int) -> None: ...
