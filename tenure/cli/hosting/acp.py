"""`tenure acp`: serves an agent to an editor, over the Agent Client Protocol."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from io import FileIO
from pathlib import Path

import click

from tenure.cli.options import home_option
from tenure.cli.signals import first_signal
from tenure.host.apps import App
from tenure.host.endpoint import reachable
from tenure.host.opening import app_for, open_host
from tenure.host.settings import Settings, load_settings
from tenure.kernel.errors import CannotStart
from tenure.protocol.server.stdio import claim_streams
from tenure.values.data import BYTES_MAX


@click.command()
@click.argument("app")
@home_option
def acp(app: str, home: Path | None) -> None:
    """Run an agent for an editor, over the Agent Client Protocol.

    APP is module:name or path/to/file.py:name. The editor starts this command, and talks to it on
    stdin and stdout.
    """
    streams = claim_streams()
    import_module("tenure.integrations.acp")  # A missing extra is told before any turn resumes.

    def read_settings() -> Settings:
        return reachable(load_settings({"home": home}))

    asyncio.run(_serve(app_for(app, read_settings()), read_settings, streams))


async def _serve(
    app: App | str, read_settings: Callable[[], Settings], streams: tuple[int, int]
) -> None:
    from tenure.integrations.acp import serve

    reader, writer = await _connect(*streams)
    async with open_host(app, read_settings) as host:
        serving = asyncio.create_task(
            serve(host.runtime(), host.settings.home.absolute(), reader, writer)
        )
        first_signal().add_done_callback(serving.cancel)
        with suppress(asyncio.CancelledError):
            await serving


async def _connect(input: int, output: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(limit=BYTES_MAX)
    try:
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), FileIO(input))
        transport, protocol = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), FileIO(output, "w")
        )
    except ValueError:
        raise CannotStart(
            "stdin and stdout must be pipes.", "Name this command in your editor's agent settings."
        ) from None
    return reader, asyncio.StreamWriter(transport, protocol, None, loop)
