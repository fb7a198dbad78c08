"""Transports as actors in the tree. Their I/O has a thread and a loop that no agent can block."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeAlias

from tenure.bridge import LoopThread
from tenure.kernel.events import Payload
from tenure.ports.runtime import Scheduler
from tenure.protocol.channel import LineChannel
from tenure.protocol.context import ServerContext
from tenure.protocol.grants import OWNER
from tenure.protocol.server.acceptor import accept_until
from tenure.protocol.server.connection import Connection
from tenure.supervision.actor import Actor

Serve: TypeAlias = Callable[[asyncio.Event], Coroutine[Any, Any, None]]
"""Serves until the event is set, and then winds up. It may also be cancelled, and called again."""

BACKLOG = 2048


class Transport(Actor):
    """The actor that stands for one listener, whose `Serve` runs on the transports' loop."""

    def __init__(
        self, scheduler: Scheduler, thread: LoopThread, serve: Serve, detail: Payload
    ) -> None:
        super().__init__(scheduler)
        self._loop, self._serve, self._detail = thread.loop, serve, detail
        self._stopping = asyncio.Event()

    def on_start(self) -> None:
        self._serving = asyncio.run_coroutine_threadsafe(self._serve(self._stopping), self._loop)
        self._serving.add_done_callback(lambda _: self.scheduler.soon(self.tell, self._ended))

    def shut_down(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)

    def on_stop(self) -> None:
        self._serving.cancel()

    def detail(self) -> Payload:
        return self._detail

    def _ended(self) -> None:
        self.exit(self._serving.exception())


async def serve_unix(
    context: ServerContext, listener: socket.socket, drain_timeout: float, stop: asyncio.Event
) -> None:
    """Serves a Unix socket. Its file lets only its owner in, so no token is asked for."""
    clients: set[asyncio.Task[None]] = set()

    async def serve_client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.transport.set_write_buffer_limits(0)  # So that what was sent has left the process.
        channel = LineChannel(reader, writer, context.limits.frame_max_bytes)
        try:
            with context.connection(OWNER):
                await Connection(context, OWNER, channel).serve(drain_timeout=drain_timeout)
        finally:
            writer.transport.abort()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        clients.add(client := asyncio.create_task(serve_client(reader, writer)))
        client.add_done_callback(clients.discard)

    def protocol() -> asyncio.StreamReaderProtocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), accept)

    try:
        await accept_until(stop, listener, protocol)
    finally:
        for client in clients:
            client.cancel()


def http_server(
    app: Callable[..., Awaitable[None]],
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    frame_max_bytes: int,
) -> Serve:
    from tenure.protocol.server import http

    config = http.configure(app, tls, frame_max_bytes)
    return partial(http.serve, config, listener)
