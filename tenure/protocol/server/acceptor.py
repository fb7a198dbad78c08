"""Accepts connections, and leaves the process enough open files to serve those that it has.

asyncio's own server takes the last file, and then logs every try of a whole backlog each second.
"""

from __future__ import annotations

import asyncio
import resource
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress

from tenure import logs

FILES_RESERVED = 256
"""Connections leave this many files, or a quarter of the limit, to the store and to agents."""

_RETRY_SECONDS = 0.1
_WARN_EVERY = 60.0


def connections_max() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    limit = 1 << 30 if limit == resource.RLIM_INFINITY else limit
    return limit - min(FILES_RESERVED, limit // 4)


async def accept_until(
    stop: asyncio.Event,
    listener: socket.socket,
    protocol: Callable[[], asyncio.BaseProtocol],
    tls: ssl.SSLContext | None = None,
) -> None:
    """Accepts until `stop` is set. The listener stays open, for the transport's restart."""
    with listener.dup() as own:
        own.setblocking(False)
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(_accept(own, protocol, tls))
            await stop.wait()
            accepting.cancel()


async def _accept(
    listener: socket.socket,
    protocol: Callable[[], asyncio.BaseProtocol],
    tls: ssl.SSLContext | None,
) -> None:
    loop, warn_at = asyncio.get_running_loop(), 0.0

    def warn(reason: str) -> None:
        nonlocal warn_at
        if time.monotonic() >= warn_at:
            warn_at = time.monotonic() + _WARN_EVERY
            logs.warning("connection.refused", reason=reason)

    async def connect(client: socket.socket) -> None:
        with suppress(OSError):  # A handshake that fails or times out closes its socket.
            await loop.connect_accepted_socket(protocol, client, ssl=tls)

    async with asyncio.TaskGroup() as handshakes:
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except ConnectionError:
                continue
            except OSError as error:
                warn(str(error))
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            # A new file gets the lowest free number, so the highest ones stay free for others.
            if client.fileno() < connections_max():
                handshakes.create_task(connect(client))
            else:
                client.close()
                warn("The process is near its limit of open files. Raise that with `ulimit -n`.")
            await asyncio.sleep(0)
