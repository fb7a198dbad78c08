"""The client's ways to a host that is listening."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from os import PathLike
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from tenure.kernel.errors import DependencyUnavailable, InvalidArgument, TenureError
from tenure.protocol import frames
from tenure.protocol.channel import Channel, LineChannel

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection
    from websockets.http11 import Response

_SCHEMES = {"http": "ws", "https": "wss", "ws": "ws", "wss": "wss"}


@asynccontextmanager
async def unix(path: str) -> AsyncIterator[Channel]:
    reader, writer = await asyncio.open_unix_connection(path)
    try:
        yield LineChannel(reader, writer)
    finally:
        writer.transport.abort()


@asynccontextmanager
async def websocket(
    url: str, token: str | None, tls: ssl.SSLContext | None
) -> AsyncIterator[Channel]:
    from websockets.asyncio.client import connect
    from websockets.exceptions import InvalidHandshake, InvalidStatus

    address = _rpc_address(url)
    token = token and token.strip()
    if token and not (token.isascii() and token.isprintable()):
        raise InvalidArgument("That is not a token.", "Copy it again: it is one word, in ASCII.")
    try:
        socket = await connect(
            address,
            additional_headers={"Authorization": f"Bearer {token}"} if token else None,
            ssl=(tls or ssl.create_default_context()) if address.startswith("wss:") else None,
            proxy=None,
            compression=None,
            max_size=None,
            close_timeout=1,
        )
    except InvalidStatus as refusal:
        raise _refusal(url, refusal.response) from None
    except ssl.SSLCertVerificationError as error:
        raise InvalidArgument(
            f"The certificate of {url} is not trusted: {error.verify_message}.",
            "Pass its authority's certificate as `ca`, or in SSL_CERT_FILE.",
        ) from None
    except InvalidHandshake as error:
        raise ConnectionError(error) from None
    try:
        yield _Socket(socket)
    finally:
        await socket.close()


class _Socket:
    def __init__(self, socket: ClientConnection) -> None:
        from websockets.exceptions import ConnectionClosed

        self._socket, self._closed = socket, ConnectionClosed

    async def receive(self) -> bytes | None:
        try:
            return await self._socket.recv(decode=False)
        except self._closed:
            return None

    async def send(self, frame: bytes) -> None:
        try:
            await self._socket.send(frame, text=True)
        except self._closed as error:
            raise ConnectionError(error) from None


def _rpc_address(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in _SCHEMES and parts.hostname and parts.port != 0 and not parts.username:
            path = parts.path.rstrip("/").removesuffix("/rpc")
            return f"{_SCHEMES[parts.scheme]}://{parts.netloc}{path}/rpc"
    except ValueError:
        pass
    raise InvalidArgument(
        f"{url!r} is not a host's address.", "Write it as https://HOST:PORT or unix:PATH."
    )


def _refusal(url: str, response: Response) -> TenureError:
    try:
        return frames.rebuild(frames.parse(bytes(response.body))["error"])
    except (InvalidArgument, LookupError, TypeError, AttributeError):
        kind = DependencyUnavailable if response.status_code >= 500 else InvalidArgument
        return kind(
            f"{url} answered with HTTP {response.status_code}, and not as Tenure does.",
            "Check the address, and that any proxy passes WebSockets on.",
        )


def trusting(authorities: str | PathLike[str]) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=authorities)
    except OSError as error:
        raise InvalidArgument(
            f"No certificates can be read from {authorities}: {error}.", "Name a PEM file."
        ) from None


def pinned(certificate: str) -> ssl.SSLContext:
    """Trusts the certificate that a host on this machine says it serves, whatever its names."""
    context = trusting(certificate)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
