"""`connect` and `spawn`: runtimes in another process. The protocol is imported only when used."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from pydantic_core import from_json, to_json

from tenure.api.runtime import Runtime
from tenure.host.settings import load_settings
from tenure.kernel.errors import CannotStart, DependencyUnavailable, InvalidArgument

if TYPE_CHECKING:
    from tenure.host.setting_keywords import SettingKeywords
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
    async with _connected(dialer(url, token, home, ca), tenant, user, reconnect_timeout) as runtime:
        yield runtime


def dialer(
    url: str | None,
    token: str | None,
    home: str | os.PathLike[str] | None,
    ca: str | os.PathLike[str] | None = None,
) -> Dial:
    """A function that opens a connection to the host at `url`, or else to the home's."""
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
async def spawn(app: str, **settings: Unpack[SettingKeywords]) -> AsyncIterator[Runtime]:
    """Runs `module:name` or `path/to/file.py:name` in a child process, and talks over its stdio.

    A child that dies is started again, and calls and streams go on where they were.
    """
    if not isinstance(app, str):
        raise InvalidArgument(
            "A child process imports its agent, so spawn takes the agent's name.",
            'Write it as "module:name" or "path/to/file.py:name".',
        )
    timeout = load_settings(settings).shutdown_timeout + 5
    config = to_json({"settings": settings, "path": sys.path})
    dial = partial(_child, app, config, Path.cwd(), timeout)
    async with _connected(dial, None, None, RECONNECT_SECONDS, eager=True) as runtime:
        yield runtime


@asynccontextmanager
async def _connected(
    dial: Dial, tenant: str | None, user: str | None, timeout: float, *, eager: bool = False
) -> AsyncIterator[Runtime]:
    from tenure.protocol import frames, methods
    from tenure.protocol.client.client import Client
    from tenure.protocol.client.service import RemoteService

    client_info = {"user": user} if user else None
    hello = methods.initialize.request(frames.VERSION, {"batches": True}, tenant, client_info)
    client = Client(dial, hello, timeout, eager=eager)
    try:
        await client.start()
        yield Runtime(RemoteService(client))
    finally:
        await client.close()


@asynccontextmanager
async def _through_home(home: Path, token: str | None) -> AsyncIterator[Channel]:
    """Connects by `endpoint.json`, read anew each time: a restart changes the port and token."""
    from tenure.host.endpoint import find_endpoint
    from tenure.protocol.client import transports

    endpoint = find_endpoint(home)
    if endpoint and endpoint.socket and not token:
        connection = transports.unix(endpoint.socket)
    elif endpoint and endpoint.url:
        tls = transports.pinned(endpoint.certificate) if endpoint.certificate else None
        connection = transports.websocket(endpoint.url, token or endpoint.token, tls)
    else:
        raise DependencyUnavailable(
            f"No host is listening for the home {home}.",
            "Start one with `tenure serve APP`, or give `tenure.open` the setting listen.",
        )
    async with connection as channel:
        yield channel


@asynccontextmanager
async def _child(app: str, config: bytes, cwd: Path, timeout: float) -> AsyncIterator[Channel]:
    """Starts the child. Its settings may hold secrets, so they go in a file with no name.

    If it cannot start, it writes the reason to the same file.
    """
    from tempfile import TemporaryFile

    from tenure.protocol import frames
    from tenure.protocol.channel import LineChannel

    with TemporaryFile(buffering=0) as note:
        note.write(config)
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
                yield LineChannel(child.stdout, child.stdin)
        finally:
            child.stdin.close()
            try:
                async with asyncio.timeout(timeout):
                    while await child.stdout.read(1 << 20):
                        pass
                    await child.wait()
            except TimeoutError:
                pass
            finally:
                if child.returncode is None:
                    child.kill()
                    await child.wait()
        note.seek(len(config))
        if refusal := note.read():
            error = frames.rebuild(from_json(refusal))
            if isinstance(error, InvalidArgument):
                raise CannotStart(error.message, error.suggestion)
            raise error
        raise DependencyUnavailable(
            f"The child process ended with status {child.returncode}.", "Its stderr may say why."
        )
