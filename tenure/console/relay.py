"""The console on loopback, for one browser, in front of a host that may be anywhere.

The browser never holds the host's token. A link's ticket works once and buys a key, which is good
only here, so what a history or a list of processes keeps of the link is worthless.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeAlias

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router, WebSocketRoute
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from tenure.console import pages
from tenure.kernel.errors import NotFound, TenureError, Unauthenticated
from tenure.protocol.channel import Channel
from tenure.protocol.client.client import Dial
from tenure.protocol.grants import OWNER, Grant
from tenure.protocol.server import tokens, transports
from tenure.protocol.server.authentication import SUBPROTOCOL, Authenticator, token_in
from tenure.protocol.server.routes import SocketChannel, first_of, refusal

Upstream: TypeAlias = Callable[[Channel], Awaitable[None]]
"""Serves one connection of the browser's, until either end has gone."""

_TRY_AGAIN_LATER = 1013
_CLOSE_REASON_BYTES = 123


@asynccontextmanager
async def relay(upstream: Upstream, port: int, user: str, tenant: str | None) -> AsyncIterator[str]:
    """Gives the link that signs a browser in."""
    app, stop = _Relay(upstream, user, tenant), asyncio.Event()
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen()
        # The host applies its own limit to the frames.
        serving = asyncio.ensure_future(transports.http_server(app, listener, None, 0)(stop))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/#ticket={app.new_ticket()}"
        finally:
            stop.set()
            await serving


async def pass_frames(dial: Dial, browser: Channel) -> None:
    async def carry(source: Channel, target: Channel) -> None:
        while (frame := await source.receive()) is not None:
            await target.send(frame)

    async with dial() as host:
        await first_of(carry(browser, host), carry(host, browser))


class _Relay:
    def __init__(self, upstream: Upstream, user: str, tenant: str | None) -> None:
        self._upstream, self._user, self._tenant = upstream, user, tenant
        self._tickets: set[str] = set()
        self._keys: set[str] = set()
        self._guard = Authenticator(self._grant, (), ())
        own = Route("/sign-in", self._sign_in, methods=["POST"]), WebSocketRoute("/rpc", self._rpc)
        self._router = Router([*own, *pages.routes()], False, self._no_route)

    def new_ticket(self) -> str:
        ticket = tokens.new_token()
        self._tickets.add(tokens.digest_of(ticket))
        return ticket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._guard.check_route(HTTPConnection(scope))
            await self._router(scope, receive, send)
        except TenureError as error:
            refused = refusal(error)
            refused.headers["Tenure-Relay"] = "yes"  # So the page asks for no token, as none works.
            await refused(scope, receive, send)
        except HTTPException as error:
            await Response(error.detail, error.status_code, error.headers)(scope, receive, send)

    async def _grant(self, request: HTTPConnection) -> Grant | None:
        """What the browser may do is for the host to say, by the token that `upstream` has."""
        return OWNER if tokens.digest_of(token_in(request) or "") in self._keys else None

    async def _sign_in(self, request: Request) -> Response:
        ticket = tokens.digest_of(token_in(request) or "")
        if ticket not in self._tickets:
            raise Unauthenticated("This link has been used.", "Run `tenure console` again.")
        self._tickets.remove(ticket)
        key = tokens.new_token()
        self._keys.add(tokens.digest_of(key))
        return JSONResponse({"token": key, "user": self._user, "tenant": self._tenant})

    async def _rpc(self, browser: WebSocket) -> None:
        await self._guard.identify(browser)
        await browser.accept(SUBPROTOCOL)
        reason = ""
        try:
            await self._upstream(SocketChannel(browser))
        except (TenureError, OSError) as error:
            reason = error.message if isinstance(error, TenureError) else str(error)
        reason = reason.encode()[:_CLOSE_REASON_BYTES].decode(errors="ignore")
        with suppress(RuntimeError, WebSocketDisconnect):  # The browser has left already.
            await browser.close(_TRY_AGAIN_LATER, reason)

    async def _no_route(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A refused WebSocket tells a page nothing, so it looks for a 401 over HTTP."""
        await self._guard.identify(HTTPConnection(scope))
        raise NotFound("There is no such route.", "The host itself serves the HTTP API.")
