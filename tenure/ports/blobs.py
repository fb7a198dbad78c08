"""Where large values go. A blob belongs to one session, and is deleted with it."""

from __future__ import annotations

from typing import Protocol

from tenure.kernel.events import SessionKey


class Blobs(Protocol):
    """Stores the events that are too large for the log, by session and name.

    Every method blocks, and raises `DependencyUnavailable` while the blob store is down.
    """

    def put(self, key: SessionKey, name: str, data: bytes) -> None:
        """Returns once the blob is durable."""

    def get(self, key: SessionKey, name: str) -> bytes | None: ...

    def names(self, key: SessionKey) -> list[str]: ...

    def delete(self, key: SessionKey, names: list[str]) -> None: ...
