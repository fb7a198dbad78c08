"""Messages between hosts, through a table.

A notification says that a message is waiting. A pooler does not pass those on, so a host behind one
polls, often while messages are coming and less often once they have stopped.
"""

from __future__ import annotations

import select
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

from tenure.adapters.bus import deliver, keep_listening
from tenure.adapters.postgres.connection import SQL, PgConnection
from tenure.adapters.postgres.database import Database
from tenure.kernel.errors import TenureError
from tenure.kernel.identity import digest

_PAGE = 256
_SWEEP_SECONDS = 5.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1


class PostgresBus:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._closed = threading.Event()
        self._connections: dict[str, PgConnection] = {}
        self._threads: list[threading.Thread] = []

    def listen(self, host: str, on_message: Callable[[bytes], None]) -> None:
        def receive() -> None:
            with suppress(TenureError), closing(self._db.connect()) as connection:
                self._connections[host] = connection
                self._receive(connection, host, on_message)

        self._threads.append(keep_listening("postgres", receive, self._closed))

    def send(self, host: str, message: bytes) -> None:
        self._db.run("send", host, message, _channel(host))

    def close(self) -> None:
        self._closed.set()
        for connection in self._connections.copy().values():
            connection.abort()
        for thread in self._threads:
            thread.join(timeout=1)

    def _receive(
        self, connection: PgConnection, host: str, on_message: Callable[[bytes], None]
    ) -> None:
        direct = self._db.backend(connection) is not None
        if direct:
            self._db.run_on(connection, f"LISTEN {_channel(host)}")
        poller = select.poll()
        poller.register(connection.raw_socket, select.POLLIN)
        pause, sweep_at = _SHORTEST_PAUSE, 0.0
        while not self._closed.is_set():
            if sweep_at < time.monotonic():
                self._db.run_on(connection, SQL["drop_stale_messages"])
                sweep_at = time.monotonic() + _SWEEP_SECONDS
            messages = self._db.run_on(connection, SQL["receive"], host, _PAGE, bulk=True)
            deliver(on_message, (message for (message,) in messages))
            notified = list(iter(connection.pgconn.notifies, None))
            pause = _SHORTEST_PAUSE if messages else min(pause * 1.2, _LONGEST_PAUSE)
            if not notified and len(messages) < _PAGE:
                poller.poll(1000 * (_SWEEP_SECONDS if direct else pause))


def _channel(host: str) -> str:
    return f"tenure_{digest(host)[:32]}"
