"""The bus over Ray's calls, with another behind it for the hosts that Ray does not reach."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tenure.adapters.bus import deliver
from tenure.ports.cluster import Bus

MESSAGE_MAX = 8 * 1024 * 1024
"""Larger messages go the other way, so that none can fill a node's object store."""


class RayBus:
    def __init__(self, offer: Callable[[str, bytes], bool]) -> None:
        """`offer` takes a message for a host if it has a line to it, and says whether it did."""
        self._offer = offer
        self.host: str | None = None
        self._hear: Callable[[bytes], None] = lambda message: None

    def before(self, fallback: Bus) -> Bus:
        self._fallback = fallback
        return self

    def listen(self, host: str, hear: Callable[[bytes], None]) -> None:
        self.host, self._hear = host, hear
        self._fallback.listen(host, hear)

    def send(self, host: str, message: bytes) -> None:
        if len(message) > MESSAGE_MAX or not self._offer(host, message):
            self._fallback.send(host, message)

    def receive(self, messages: Iterable[bytes]) -> None:
        for message in messages:
            deliver(self._hear, message)

    def close(self) -> None:
        self._fallback.close()
