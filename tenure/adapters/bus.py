"""What the buses share. PostgreSQL's can carry every message; Redis and Ray are fast paths."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable

from tenure import logs
from tenure.ports.cluster import Bus

_RECONNECT_SECONDS = 0.2


class FastPathBus:
    """Offers each message to a faster way, and sends what that does not take by the `fallback`."""

    def __init__(self, fallback: Bus, offer: Callable[[str, bytes], bool], max_bytes: int) -> None:
        """`offer` says whether it took the message. It gets none over `max_bytes`."""
        self._fallback, self._offer, self._max_bytes = fallback, offer, max_bytes
        self.host: str | None = None
        """The host that listens on this bus."""

    def listen(self, host: str, on_message: Callable[[bytes], None]) -> None:
        self._on_message, self.host = on_message, host
        self._fallback.listen(host, on_message)

    def send(self, host: str, message: bytes) -> None:
        if len(message) > self._max_bytes or not self._offer(host, message):
            self._fallback.send(host, message)

    def receive(self, messages: Iterable[bytes]) -> None:
        """Takes messages that came by the fast path."""
        if self.host:
            deliver(self._on_message, messages)

    def close(self) -> None:
        self._fallback.close()


def deliver(on_message: Callable[[bytes], None], messages: Iterable[bytes]) -> None:
    """Gives each message to the listener. One that it cannot take does not stop the others."""
    for message in messages:
        try:
            on_message(message)
        except Exception as error:
            logs.error("bus.listener_failed", exc_info=error)


def keep_listening(
    name: str, receive: Callable[[], None], stop: threading.Event
) -> threading.Thread:
    """Starts a thread that calls `receive`, and calls it again whenever its connection is lost."""

    def run() -> None:
        while not stop.is_set():
            receive()
            stop.wait(_RECONNECT_SECONDS)

    thread = threading.Thread(target=run, name=f"tenure-{name}-bus", daemon=True)
    thread.start()
    return thread
