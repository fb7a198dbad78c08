"""A TCP proxy on loopback, which can go silent or lose the reply to a commit."""

from __future__ import annotations

import contextlib
import socket
import threading
from typing import Self
from urllib.parse import urlsplit

from tenure.testing.chaos.servers import at_port


class FaultProxy:
    """A proxy in front of a PostgreSQL server. Connect to `url` to go through it."""

    def __init__(self, url: str) -> None:
        self.redirect(url)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = at_port(url, self._listener.getsockname()[1]) + "?sslmode=disable"
        self.replies_dropped = 0
        self._drop_next = False
        self._dropped, self._flowing = threading.Event(), threading.Event()
        self._flowing.set()
        self._sockets: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        _hang_up(self._listener)
        self.hang_up()
        self.heal()

    def redirect(self, url: str) -> None:
        """Sends new connections to this server."""
        target = urlsplit(url)
        self._target = target.hostname, target.port or 5432

    def go_silent(self) -> None:
        """Holds everything back, and delivers it late at `heal`, as a network can."""
        self._flowing.clear()

    def heal(self) -> None:
        self._flowing.set()

    def hang_up(self) -> None:
        _hang_up(*self._sockets.copy())

    def drop_next_commit_reply(self) -> None:
        self._drop_next = True

    def drop_a_commit_reply(self, within: float) -> bool:
        """Drops the reply to the next commit, and says whether one came `within` that time."""
        self._dropped.clear()
        self.drop_next_commit_reply()
        try:
            return self._dropped.wait(within)
        finally:
            self._drop_next = False

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                drop_reply = threading.Event()
                both_ways = (client, server, drop_reply, True), (server, client, drop_reply, False)
                for ends in both_ways:
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.add(ends[0])
                for ends in both_ways:
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(
        self,
        source: socket.socket,
        sink: socket.socket,
        drop_reply: threading.Event,
        from_client: bool,
    ) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self._flowing.wait()
                if from_client and self._drop_next and b"tenure.append(" in data:
                    self._drop_next = False
                    drop_reply.set()
                elif not from_client and drop_reply.is_set():
                    self.replies_dropped += 1
                    self._dropped.set()
                    break
                sink.sendall(data)
        self._flowing.wait()
        self._sockets -= {source, sink}
        _hang_up(source, sink)


def _hang_up(*sockets: socket.socket) -> None:
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
