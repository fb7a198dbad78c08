"""Authenticates HTTP requests and WebSockets."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TypeAlias
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection

from tenure.kernel.errors import (
    DependencyUnavailable,
    PermissionDenied,
    RateLimited,
    Unauthenticated,
)
from tenure.protocol.grants import OWNER, Grant
from tenure.protocol.rate_limit import RateLimiter
from tenure.protocol.server.tokens import RECHECK_SECONDS, Tokens

Authorize: TypeAlias = Callable[[HTTPConnection], Grant | Awaitable[Grant | None] | None]
"""Says what a request or WebSocket may do, or with None that its caller is unknown."""

SUBPROTOCOL = "tenure"
FAILURES_PER_SECOND = 200

_BEARER_SUBPROTOCOL = "bearer."
_LOOPBACK = frozenset({"localhost", "127.0.0.1", "::1"})


class Authenticator:
    """Finds the grant of an HTTP request, from its token or from the application's function."""

    def __init__(
        self, source: Tokens | Authorize, hosts: Collection[str] | None, origins: Collection[str]
    ) -> None:
        """With `hosts` None, the application that the routes are mounted in checks the host."""
        self._source, self._failures = source, RateLimiter(FAILURES_PER_SECOND)
        self._hosts = None if hosts is None else _LOOPBACK | set(map(_host_name, hosts))
        self.origins = [origin.lower().rstrip("/") for origin in origins]

    def check_route(self, request: HTTPConnection) -> None:
        """Checks Host and Origin, since any web page can send to a local port or rebind a name."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if self._hosts is not None:
            name, (reached, _) = _host_name(host), request.scope["server"]
            if name not in self._hosts and name != reached:
                raise PermissionDenied(
                    f"This host does not go by the name {name!r:.80}.", "Add it to allowed_hosts."
                )
        own = f"http://{host}", f"https://{host}"
        if origin is not None and origin.lower() not in (*own, *self.origins):
            raise PermissionDenied(
                f"Pages from {origin!r:.80} may not call this host.", "Add it to allowed_origins."
            )

    async def identify(self, request: HTTPConnection) -> Grant:
        """The caller's grant. Failures are rate-limited by address, but never a known token."""
        if not isinstance(self._source, Tokens) or self._source.has_seen(token_in(request)):
            return await self._grant(request)
        address = request.client and request.client.host
        if not self._failures.admits(address):
            raise RateLimited(
                "Too many requests with no valid token have come from this address.",
                "Check the token, and try again shortly.",
            )
        grant = await self._grant(request)
        self._failures.refund(address)
        return grant

    async def _grant(self, request: HTTPConnection) -> Grant:
        source = self._source
        if isinstance(source, Tokens):
            grant: object = await source.grant(token_in(request))
        elif inspect.iscoroutinefunction(source):
            grant = await source(request)
        elif inspect.isawaitable(grant := await run_in_threadpool(source, request)):
            grant = await grant
        if not isinstance(grant, Grant):
            raise Unauthenticated("The caller is not signed in.", "Sign in, and try again.")
        if grant.expires_at is not None and grant.expires_at <= time.time():
            raise Unauthenticated("The token has expired.", "Get a new one.")
        return grant.staff_by_default(grant.role == "operator")

    async def until_expired(self, request: HTTPConnection, grant: Grant) -> None:
        """Returns when a caller who is still connected would no longer be let in."""
        if grant is OWNER or not isinstance(self._source, Tokens):
            await asyncio.sleep((grant.expires_at or float("inf")) - time.time())
            return
        while True:
            await asyncio.sleep(RECHECK_SECONDS / 2)
            try:
                await self._grant(request)
            except Unauthenticated:
                return
            except DependencyUnavailable:
                continue


def token_in(request: HTTPConnection) -> str | None:
    """The token, from a header or else a subprotocol, which is all that a browser can set."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    for offer in request.scope.get("subprotocols", ()):
        if offer.startswith(_BEARER_SUBPROTOCOL):
            return str(offer.removeprefix(_BEARER_SUBPROTOCOL))
    return None


def _host_name(host: str) -> str:
    try:
        return urlsplit(host if "//" in host else f"//{host}").hostname or host
    except ValueError:
        return host
