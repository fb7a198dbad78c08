"""Binds the addresses in the settings, and refuses one that would leave the host exposed."""

from __future__ import annotations

import socket
import ssl
import stat
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING

from tenure.host.settings import Settings
from tenure.kernel.errors import CannotStart
from tenure.ports.runtime import Executor
from tenure.ports.store import TokenStore
from tenure.protocol.grants import OWNER
from tenure.protocol.server import tokens, transports

if TYPE_CHECKING:
    from tenure.protocol.server.authentication import Authenticator


def open_http(
    settings: Settings,
    store: TokenStore,
    readers: Executor,
    owners_token: str,
    resources: ExitStack,
) -> tuple[socket.socket, ssl.SSLContext | None, str, Authenticator]:
    """The socket for `listen`, its TLS, its URL, and the guard that is to stand in front of it."""
    from tenure.protocol.server.authentication import Authenticator

    address = settings.listen or ""
    name, port = _split(address)
    fixed, tls = tokens.configured(settings.tokens), _tls(settings)
    try:
        family, *_, place = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0]
        if not ip_address(place[0]).is_loopback:
            _refuse_exposure(address, settings, bool(fixed or store.tokens()))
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
    url = f"http{'s' if tls else ''}://{f'[{ip}]' if ':' in ip else ip}:{port}"
    fixed[tokens.digest_of(owners_token)] = OWNER
    known = tokens.Tokens(fixed, store, readers)
    names = [*settings.allowed_hosts, *([] if ip_address(place[0]).is_unspecified else [name])]
    return listener, tls, url, Authenticator(known, names, settings.allowed_origins)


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


def open_unix(path: Path, resources: ExitStack) -> socket.socket:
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
