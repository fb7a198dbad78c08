"""Opens a host to clients: its listeners, its tokens, and its branch of the tree."""

from __future__ import annotations

import os
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Self

from tenure import logs
from tenure.actors.wiring import Ports
from tenure.bridge import LoopThread
from tenure.host.endpoint import Endpoint
from tenure.host.server.listeners import open_http, open_unix
from tenure.host.settings import Settings
from tenure.kernel.events import Payload
from tenure.protocol.context import ServerContext
from tenure.protocol.server import tokens, transports
from tenure.protocol.server.transports import Serve, Transport
from tenure.supervision.actor import Ref
from tenure.supervision.supervisor import Child, Supervisor

if TYPE_CHECKING:
    from starlette.routing import BaseRoute

    from tenure.protocol.server.stdio import Stdio


def public_routes() -> list[BaseRoute]:
    """What is served with no token, besides the health probes."""
    from tenure.console import pages

    return pages.routes()


class Server:
    """Enter it before the system starts. The sockets stay bound while their actors restart."""

    def __init__(
        self, settings: Settings, ports: Ports, context: ServerContext, stdio: Stdio | None
    ) -> None:
        self._settings, self._ports, self.context, self._stdio = settings, ports, context, stdio
        self.url: str | None = None
        self._transports: dict[str, tuple[Serve, Payload]] = {}

    def __enter__(self) -> Self:
        settings, ports = self._settings, self._ports
        timeout = settings.shutdown_timeout
        token, path = tokens.new_token(), settings.socket and settings.socket.absolute()
        logs.register_secret(token)
        with ExitStack() as resources:
            if settings.listen:
                self._listen(token, resources)
            if path:
                listener = open_unix(path, resources)
                serve = partial(transports.serve_unix, self.context, listener, timeout)
                self._transports["socket"] = serve, {"path": str(path)}
            if self._stdio:
                self._transports["stdio"] = partial(self._stdio.serve, self.context, timeout), {}
            self._thread = resources.enter_context(closing(LoopThread("tenure-transports")))
            files = (str(file.absolute()) if file else None for file in (path, settings.tls_cert))
            endpoint = Endpoint(self.url, token, os.getpid(), *files)
            resources.enter_context(endpoint.published(settings.home))
            self._resources = resources.pop_all()
        branch = partial(Supervisor.start, ports.scheduler, ports.randomness, self._children)
        self.branch = Child("transports", lambda cause: branch())
        return self

    def __exit__(self, *error: object) -> None:
        self._resources.close()

    def _children(self) -> list[Child]:
        def make(serve: Serve, detail: Payload, cause: BaseException | None) -> Ref:
            return Transport.start(self._ports.scheduler, self._thread, serve, detail)

        return [Child(name, partial(make, *each)) for name, each in self._transports.items()]

    def _listen(self, owners_token: str, resources: ExitStack) -> None:
        from tenure.protocol.server.routes import Routes

        settings, store, readers = self._settings, self._ports.store, self._ports.readers
        listener, tls, self.url, guard = open_http(
            settings, store, readers, owners_token, resources
        )
        app = Routes(self.context, guard, public_routes())
        serve = transports.http_server(app, listener, tls, settings.frame_max_bytes)
        self._transports["http"] = serve, {"url": self.url}
