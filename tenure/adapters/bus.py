"""The bus within one process."""

from __future__ import annotations

from collections.abc import Callable

from tenure import logs


class LocalBus:
    def __init__(self) -> None:
        self._listeners: dict[str, Callable[[bytes], None]] = {}

    def listen(self, host: str, hear: Callable[[bytes], None]) -> None:
        self._listeners[host] = hear

    def send(self, host: str, message: bytes) -> None:
        if hear := self._listeners.get(host):
            deliver(hear, message)

    def close(self) -> None:
        self._listeners.clear()


def deliver(hear: Callable[[bytes], None], message: bytes) -> None:
    """One message that its listener cannot take must not stop the others."""
    try:
        hear(message)
    except Exception as error:
        logs.error("bus.listener_failed", exc_info=error)
