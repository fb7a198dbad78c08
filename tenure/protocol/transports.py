"""Transports as actors in the tree. Their I/O has a thread and a loop that no agent can block."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeAlias

from tenure.kernel.events import Payload
from tenure.ports.world import Scheduler
from tenure.protocol.channel import Lines
from tenure.protocol.connection import Connection
from tenure.protocol.gateway import Gateway
from tenure.protocol.grants import OWNER
from tenure.protocol.loops import LoopThread
from tenure.supervision.actor import Actor

Serve: TypeAlias = Callable[[asyncio.Event], Coroutine[Any, Any, None]]
"""Serves until the event is set, and then winds up. It may also be cancelled, and called again."""

BACKLOG = 2048


class Transport(Actor):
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
    gateway: Gateway, listener: socket.socket, patience: float, stop: asyncio.Event
) -> None:
    """The socket's file lets only its owner in, so no token is asked for."""
    clients: set[asyncio.Task[None]] = set()

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.transport.set_write_buffer_limits(0)  # So that what was sent has left the process.
        channel = Lines(reader, writer, gateway.bounds.frame_max_bytes)
        try:
            with gateway.connection(OWNER):
                await Connection(gateway, OWNER, channel).serve(patience=patience)
        finally:
            writer.transport.abort()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        clients.add(client := asyncio.create_task(converse(reader, writer)))
        client.add_done_callback(clients.discard)

    # `start_unix_server` would remove the socket's file, which the next incarnation needs.
    server = await asyncio.start_server(accept, sock=listener.dup(), backlog=BACKLOG)
    try:
        await stop.wait()
    finally:
        server.close()
        for client in clients:
            client.cancel()


def http_server(
    app: Callable[..., Awaitable[None]],
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    frame_max_bytes: int,
) -> Serve:
    """uvicorn, less what a library must not do: set up logging, take signals, or poll."""
    import uvicorn

    class Config(uvicorn.Config):
        def configure_logging(self) -> None:
            pass

    config = Config(
        app,
        interface="asgi3",
        lifespan="off",
        http="h11",
        ws="websockets-sansio",
        # Up to here an oversized message gets an error. Past it, the connection is closed.
        ws_max_size=max(16 * 1024 * 1024, 2 * frame_max_bytes),
        ws_per_message_deflate=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
    )
    config.load()
    config.ssl = tls

    async def serve(stop: asyncio.Event) -> None:
        server = uvicorn.Server(config)
        server.lifespan, server.servers = config.lifespan_class(config), []
        state = server.server_state
        try:
            await server.startup([listener.dup()])
            await stop.wait()
        finally:
            for each in server.servers:
                each.close()
            for connection in list(state.connections):
                with suppress(Exception):  # One that is half closed refuses to close politely.
                    connection.shutdown()
                connection.transport.abort()

    return serve
