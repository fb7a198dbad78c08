"""The routes of an embedded runtime, for a user's own ASGI application."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tenure.api.runtime import Runtime
from tenure.host.host import Host, host_of
from tenure.kernel.errors import InvalidArgument

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

    from tenure.protocol.server.authentication import Authorize


def routes(runtime: Runtime | Callable[[], Runtime], *, authorize: Authorize) -> ASGIApp:
    """What `tenure serve` serves, to be mounted at any path.

    `runtime` may be a function, for one that is opened later, in the application's lifespan.
    `authorize` gets each request or WebSocket, and returns its `Grant`, or None for a 401.
    """
    from tenure.host.server.server import public_routes
    from tenure.protocol.server.authentication import Authenticator
    from tenure.protocol.server.routes import Routes

    built: dict[Host, Routes] = {}

    def current() -> Routes:
        host = _host_of(runtime() if callable(runtime) else runtime)
        if host not in built:
            built.clear()
            guard = Authenticator(authorize, None, host.settings.allowed_origins)
            built[host] = Routes(host.server_context(), guard, public_routes())
        return built[host]

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await current()(scope, receive, send)

    if not callable(runtime):
        current()
    return app


def _host_of(runtime: Runtime) -> Host:
    if host := host_of(runtime):
        return host
    raise InvalidArgument(
        "Only a runtime from `tenure.open` has routes to mount.",
        "A sidecar serves them itself: point your proxy at it.",
    )
