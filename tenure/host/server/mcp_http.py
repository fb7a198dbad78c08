"""MCP's streamable HTTP, behind the same tokens and checks as the host's own routes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.lowlevel import Server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from tenure.extensions.files import write_json
from tenure.host.assembly import assemble
from tenure.host.server.listeners import open_http
from tenure.host.settings import Settings
from tenure.kernel.errors import PermissionDenied, TenureError, Unauthenticated
from tenure.protocol.server import tokens, transports

ENDPOINT = "mcp.json"


async def serve_http(
    server: Server[Any], settings: Settings, stop: asyncio.Event, ready: Callable[[str], object]
) -> None:
    """Serves until `stop`. Meanwhile the address and the owner's token are in `mcp.json`."""
    with ExitStack() as resources:
        ports, token = assemble(settings, resources, lock=False), tokens.new_token()
        store, readers = ports.store, ports.readers
        listener, tls, url, guard = open_http(settings, store, readers, token, resources)
        by_the_guard = TransportSecuritySettings(enable_dns_rebinding_protection=False)
        app = server.streamable_http_app(
            transport_security=by_the_guard, max_request_body_size=settings.frame_max_bytes
        )

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                guard.check_route(request := HTTPConnection(scope))
                grant = await guard.identify(request)
                grant.require("mcp", "client", "tenant")
            except TenureError as error:
                return await _refusal(error)(scope, receive, send)
            # The SDK ties each MCP session to this, so that no other token can use it.
            who = AccessToken(token="", client_id=grant.subject, subject=grant.tenant, scopes=[])
            return await app({**scope, "user": AuthenticatedUser(who)}, receive, send)

        write_json(settings.home / ENDPOINT, {"url": f"{url}/mcp", "token": token})
        resources.callback((settings.home / ENDPOINT).unlink, missing_ok=True)
        async with server.session_manager.run():
            ready(f"{url}/mcp")
            await transports.http_server(guarded, listener, tls, settings.frame_max_bytes)(stop)


def _refusal(error: TenureError) -> JSONResponse:
    status = {Unauthenticated: 401, PermissionDenied: 403}.get(type(error), 503)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return JSONResponse({"code": error.code, "message": str(error)}, status, headers)
