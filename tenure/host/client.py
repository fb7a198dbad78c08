"""The ways to a runtime in another process. What they need is imported when they are used."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json, to_json

from tenure.api.runtime import Runtime
from tenure.host.settings import load_settings
from tenure.kernel.errors import CannotStart, DependencyUnavailable, InvalidArgument

if TYPE_CHECKING:
    from tenure.protocol.channel import Channel
    from tenure.protocol.client.client import Dial

RECONNECT_SECONDS = 60.0


@asynccontextmanager
async def connect(
    url: str | None = None,
    *,
    token: str | None = None,
    home: str | os.PathLike[str] | None = None,
    tenant: str | None = None,
    ca: str | os.PathLike[str] | None = None,
    user: str | None = None,
    reconnect_timeout: float = RECONNECT_SECONDS,
) -> AsyncIterator[Runtime]:
    """Reaches a running host at `url` (`https://HOST:PORT` or `unix:PATH`), or through its `home`.

    A lost connection is made again, and calls and streams go on where they were. They fail once
    the host has been away for `reconnect_timeout` seconds. `ca` is a file of certificates to
    trust. A token for every tenant may choose a `tenant`, and name the `user` that it acts for.
    """
    async with _linked(dialer(url, token, home, ca), tenant, user, reconnect_timeout) as runtime:
        yield runtime


def dialer(
    url: str | None,
    token: str | None,
    home: str | os.PathLike[str] | None,
    ca: str | os.PathLike[str] | None = None,
) -> Dial:
    from tenure.protocol.client import transports

    if url is None:
        return partial(_through_home, load_settings({"home": home}).home.absolute(), token)
    if home is not None:
        raise InvalidArgument("Both a url and a home are given.", "Give one of them.")
    if url.startswith("unix:"):
        if token:
            raise InvalidArgument("A Unix socket takes no token.", "Its owner has every right.")
        return partial(transports.unix, url.removeprefix("unix:"))
    return partial(transports.websocket, url, token, transports.trusting(ca) if ca else None)


@asynccontextmanager
async def spawn(app: str, **settings: Any) -> AsyncIterator[Runtime]:
    """Runs `module:name` or `path/to/file.py:name` in a child process, and talks over its stdio.

    A child that dies is started again, and calls and streams go on where they were.
    """
    if not isinstance(app, str):
        raise InvalidArgument(
            "A child process imports its agent, so spawn takes the agent's name.",
            'Write it as "module:name" or "path/to/file.py:name".',
        )
    patience = load_settings(settings).shutdown_timeout + 5
    orders = to_json({"settings": settings, "path": sys.path})
    dial = partial(_child, app, orders, Path.cwd(), patience)
    async with _linked(dial, None, None, RECONNECT_SECONDS, eager=True) as runtime:
        yield runtime


@asynccontextmanager
async def _linked(
    dial: Dial, tenant: str | None, user: str | None, patience: float, *, eager: bool = False
) -> AsyncIterator[Runtime]:
    from tenure.protocol import frames, methods
    from tenure.protocol.client.client import Client
    from tenure.protocol.client.service import RemoteService

    about = {"user": user} if user else None
    hello = methods.initialize.request(frames.VERSION, {"batches": True}, tenant, about)
    link = Client(dial, hello, patience, eager=eager)
    try:
        await link.start()
        yield Runtime(RemoteService(link))
    finally:
        await link.close()


@asynccontextmanager
async def _through_home(home: Path, token: str | None) -> AsyncIterator[Channel]:
    """The file is read for each connection, since a restart changes the port and the token."""
    from tenure.host.endpoint import find_endpoint
    from tenure.protocol.client import transports

    endpoint = find_endpoint(home)
    if endpoint and endpoint.socket and not token:
        way = transports.unix(endpoint.socket)
    elif endpoint and endpoint.url:
        tls = transports.pinned(endpoint.certificate) if endpoint.certificate else None
        way = transports.websocket(endpoint.url, token or endpoint.token, tls)
    else:
        raise DependencyUnavailable(
            f"No host is listening for the home {home}.",
            "Start one with `tenure serve APP`, or give `tenure.open` the setting listen.",
        )
    async with way as channel:
        yield channel


@asynccontextmanager
async def _child(app: str, orders: bytes, cwd: Path, patience: float) -> AsyncIterator[Channel]:
    """Settings go in a file with no name, as they may hold secrets. A refusal comes back in it."""
    from tempfile import TemporaryFile

    from tenure.protocol import frames
    from tenure.protocol.channel import Lines

    with TemporaryFile(buffering=0) as note:
        note.write(orders)
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tenure", "serve", "--stdio", f"--note={note.fileno()}"),
            *("--", app),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            pass_fds=[note.fileno()],
            cwd=cwd,
            process_group=0,  # Ctrl-C is for the parent, which then ends the child in good order.
        )
        assert child.stdin and child.stdout
        try:
            with suppress(ConnectionError):
                yield Lines(child.stdout, child.stdin)
        finally:
            child.stdin.close()
            try:
                async with asyncio.timeout(patience):
                    while await child.stdout.read(1 << 20):
                        pass
                    await child.wait()
            except TimeoutError:
                pass
            finally:
                if child.returncode is None:
                    child.kill()
                    await child.wait()
        note.seek(len(orders))
        if refusal := note.read():
            error = frames.rebuild(from_json(refusal))
            if isinstance(error, InvalidArgument):
                raise CannotStart(error.message, error.suggestion)
            raise error
        raise DependencyUnavailable(
            f"The child process ended with status {child.returncode}.", "Its stderr may say why."
        )
