"""Opens a host to clients: its listeners, its tokens, and its branch of the tree."""

from __future__ import annotations

import os
import socket
import ssl
import stat
from contextlib import ExitStack, closing, suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tenure import logs
from tenure.actors.bridge import on_scheduler
from tenure.host.endpoint import Endpoint
from tenure.host.settings import Settings
from tenure.kernel.errors import CannotStart, UnsupportedCapability
from tenure.kernel.events import Payload
from tenure.protocol import tokens, transports
from tenure.protocol.gateway import Bounds, Gateway
from tenure.protocol.grants import OWNER
from tenure.protocol.loops import LoopThread
from tenure.protocol.transports import Serve, Transport
from tenure.supervision.supervisor import Child, Supervisor

if TYPE_CHECKING:
    from starlette.routing import BaseRoute

    from tenure.host.host import Host
    from tenure.protocol.stdio import Stdio


def gateway_to(host: Host) -> Gateway:
    bounds = Bounds(**{key: getattr(host.settings, key) for key in Bounds._fields})
    return Gateway(lambda caller: host.runtime(caller).service, _Probes(host), bounds)


def public_routes() -> list[BaseRoute]:
    """What is served with no token, besides the health probes."""
    return []


class Serving:
    """Enter it before the system starts. The sockets stay bound while their actors restart."""

    def __init__(self, host: Host, stdio: Stdio | None = None) -> None:
        self._host, self._settings, self._stdio = host, host.settings, stdio
        self.gateway = gateway_to(host)
        self.url: str | None = None
        self._transports: dict[str, tuple[Serve, Payload]] = {}

    def __enter__(self) -> Self:
        settings, ports = self._settings, self._host.system.ports
        patience = settings.shutdown_timeout
        token, path = tokens.new_token(), settings.socket and settings.socket.absolute()
        logs.keep_secret(token)
        with ExitStack() as resources:
            if settings.listen:
                self._listen(settings.listen, token, resources)
            if path:
                listener = _bind_unix(path, resources)
                serve = partial(transports.serve_unix, self.gateway, listener, patience)
                self._transports["socket"] = serve, {"path": str(path)}
            if self._stdio:
                self._transports["stdio"] = partial(self._stdio.serve, self.gateway, patience), {}
            self._thread = resources.enter_context(closing(LoopThread("tenure-transports")))
            files = (str(file.absolute()) if file else None for file in (path, settings.tls_cert))
            endpoint = Endpoint(self.url, token, os.getpid(), *files)
            resources.enter_context(endpoint.published(settings.home))
            self._resources = resources.pop_all()
        branch = partial(Supervisor, ports.scheduler, ports.randomness, self._children)
        self._host.system.branches.append(Child("transports", lambda cause: branch()))
        return self

    def __exit__(self, *error: object) -> None:
        self._resources.close()

    def _children(self) -> list[Child]:
        def make(serve: Serve, detail: Payload, cause: BaseException | None) -> Transport:
            return Transport(self._host.system.ports.scheduler, self._thread, serve, detail)

        return [Child(name, partial(make, *each)) for name, each in self._transports.items()]

    def _listen(self, address: str, owners_token: str, resources: ExitStack) -> None:
        from tenure.protocol.guard import Guard
        from tenure.protocol.web import Routes

        settings, ports = self._settings, self._host.system.ports
        name, port = _split(address)
        fixed, tls = tokens.configured(settings.tokens), _tls(settings)
        try:
            family, *_, place = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0]
            if not ip_address(place[0]).is_loopback:
                _refuse_exposure(address, settings, bool(fixed or ports.store.tokens()))
            listener = resources.enter_context(socket.socket(family, proto=socket.IPPROTO_TCP))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(place)
            listener.listen(transports.BACKLOG)
        except (OSError, UnicodeError) as error:
            raise CannotStart(
                f"The setting 'listen' names {address}, which cannot be used: {error}.",
                "Choose another address, or port 0 for a free one.",
            ) from None
        ip, port = listener.getsockname()[:2]
        ip = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(ip, ip)
        self.url = f"http{'s' if tls else ''}://{f'[{ip}]' if ':' in ip else ip}:{port}"
        fixed[tokens.digest_of(owners_token)] = OWNER
        known = tokens.Tokens(fixed, ports.store, ports.readers)
        names = [*settings.allowed_hosts, *([] if ip_address(place[0]).is_unspecified else [name])]
        app = Routes(self.gateway, Guard(known, names, settings.allowed_origins), public_routes())
        serve = transports.http_server(app, listener, tls, settings.frame_max_bytes)
        self._transports["http"] = serve, {"url": self.url}


def _split(address: str) -> tuple[str, int]:
    """A port alone is on loopback."""
    name, _, port = address.strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise CannotStart(
            f"The setting 'listen' is {address!r}, which has no port.",
            "Write it as HOST:PORT, such as 127.0.0.1:8700. Port 0 takes a free one.",
        )
    return name.strip("[]") or "127.0.0.1", int(port)


def _refuse_exposure(address: str, settings: Settings, has_tokens: bool) -> None:
    if not has_tokens:
        raise CannotStart(
            f"The setting 'listen' opens {address} to other machines, and there are no tokens.",
            "Make one with `tenure token create`, or listen on 127.0.0.1.",
        )
    if not (settings.tls_cert or settings.tls_proxy):
        raise CannotStart(
            f"The setting 'listen' opens {address} to other machines, without TLS.",
            "Set tls_cert and tls_key, or tls_proxy if a proxy in front serves TLS.",
        )


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        if settings.tls_key:
            raise CannotStart("The setting 'tls_key' has no 'tls_cert' beside it.", "Set both.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password=b"")
    except OSError as error:
        raise CannotStart(
            f"The settings 'tls_cert' and 'tls_key' cannot be used: {error}.",
            "Name a PEM certificate and its key, with no passphrase.",
        ) from None
    return context


def _bind_unix(path: Path, resources: ExitStack) -> socket.socket:
    listener = resources.enter_context(socket.socket(socket.AF_UNIX))
    try:
        with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                if stat.S_ISSOCK(path.lstat().st_mode):  # A host that was killed left it.
                    path.unlink()
        listener.bind(str(path))
        resources.callback(path.unlink, missing_ok=True)
        path.chmod(0o600)  # No one can connect until it listens.
        listener.listen(transports.BACKLOG)
    except OSError as error:
        raise CannotStart(
            f"The setting 'socket' names {path}, which cannot be used: {error}.",
            "Choose a short path that is free, in a folder that exists.",
        ) from None
    return listener


class _Probes:
    def __init__(self, host: Host) -> None:
        self._host = host

    async def health(self) -> tuple[bool, Payload]:
        system = self._host.system
        alive = await on_scheduler(
            system.ports.scheduler, lambda: bool(system.root and system.root.child("journal"))
        )
        return alive, {"status": "alive" if alive else "failed"}

    async def readiness(self, smoke: bool) -> tuple[bool, Payload]:
        system = self._host.system
        if smoke:
            raise UnsupportedCapability("This host has no smoke probes.")
        ready = self._host.recovered and not (system.refusal or system.journal.down)
        return ready, {"status": "ready" if ready else "not ready"}

    async def metrics(self) -> bytes:
        raise UnsupportedCapability("This host has no metrics.")

    async def bundle(self) -> Payload:
        raise UnsupportedCapability("This host has no diagnostics bundle.")
