"""The HTTP server: uvicorn, kept from setting up logging, taking signals and polling."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from tenure.protocol.server.acceptor import accept_until, connections_max

MESSAGE_MAX = 16 * 1024 * 1024
"""Up to here an oversized WebSocket message gets an error. Past it, the connection is closed."""
IDLE_MAX = 4096
IDLE_SECONDS = 30.0


class _Config(uvicorn.Config):
    def configure_logging(self) -> None:
        pass


class _Http(H11Protocol):
    """uvicorn's HTTP/1.1, with a timeout for a request that never starts or ends its headers.

    When too many are waiting the oldest goes, so that they cannot keep a newcomer out.
    """

    def __init__(self, idle: dict[_Http, asyncio.TimerHandle], **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._idle, self._idle_max = idle, min(IDLE_MAX, connections_max() // 2)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def on_response_complete(self) -> None:
        if self in self.connections:
            self._await_request()
        super().on_response_complete()

    def handle_events(self) -> None:
        super().handle_events()
        upgraded = self not in self.connections
        if upgraded or (self.cycle and not self.cycle.response_complete):
            self._stop_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _await_request(self) -> None:
        self._stop_waiting()
        if len(self._idle) >= self._idle_max:
            next(iter(self._idle))._give_up()
        self._idle[self] = self.loop.call_later(IDLE_SECONDS, self._give_up)

    def _stop_waiting(self) -> None:
        if timer := self._idle.pop(self, None):
            timer.cancel()

    def _give_up(self) -> None:
        self._stop_waiting()
        self.transport.close()


def configure(
    app: Callable[..., Awaitable[None]],
    tls: ssl.SSLContext | None,
    frame_max_bytes: int,
) -> uvicorn.Config:
    config = _Config(
        app,
        interface="asgi3",
        lifespan="off",
        http=partial(_Http, {}),  # type: ignore[arg-type]
        ws="websockets-sansio",
        ws_max_size=max(MESSAGE_MAX, 2 * frame_max_bytes),
        ws_per_message_deflate=False,
        proxy_headers=False,
        server_header=False,
    )
    config.load()
    config.ssl = tls
    return config


async def serve(config: uvicorn.Config, listener: socket.socket, stop: asyncio.Event) -> None:
    state = ServerState()
    http: Any = config.http_protocol_class
    protocol = partial(http, config=config, server_state=state, app_state={})
    try:
        await accept_until(stop, listener, protocol, config.ssl)
    finally:
        for connection in list(state.connections):
            with suppress(Exception):  # One that is half closed refuses to close politely.
                connection.shutdown()
            connection.transport.abort()
