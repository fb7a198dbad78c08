"""`tenure console`: opens the web console in a browser."""

from __future__ import annotations

import asyncio
import threading
import webbrowser
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, cast

import click

from tenure.api.local import LocalService
from tenure.api.service import Caller, Service
from tenure.cli.blockers import has_no_host
from tenure.cli.options import open_runtime, tenant_option, user_name, with_address
from tenure.cli.signals import first_signal
from tenure.console.relay import Upstream, pass_frames, relay
from tenure.host.client import dialer
from tenure.host.endpoint import find_endpoint
from tenure.host.settings import load_settings
from tenure.kernel.errors import CannotStart
from tenure.protocol.channel import Channel
from tenure.protocol.context import Operations, ServerContext
from tenure.protocol.grants import OWNER
from tenure.protocol.server.connection import Connection
from tenure.protocol.server.routes import first_of

_POLL_SECONDS = 0.5


@click.command()
@with_address
@tenant_option
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="[default: a free one]")
@click.option("--print", "print_only", is_flag=True, help="Print the link, and open no browser.")
def console(**options: Any) -> None:
    """Open the web console, signed in, until Ctrl-C.

    It is served on loopback, and follows a host across restarts. Its link works once.
    """
    asyncio.run(_console(**options))


async def _console(
    home: Path | None, url: str | None, token: str | None, tenant: str | None, **options: Any
) -> None:
    upstream: Upstream = partial(pass_frames, dialer(url, token, home))
    async with open_runtime(home, url, token, tenant) as runtime:
        if has_no_host(runtime):
            upstream = _StoppedHome(cast(LocalService, runtime.service), home, upstream).serve
        await serve_console(upstream, tenant=tenant, **options)


async def serve_console(
    upstream: Upstream, *, print_only: bool, port: int = 0, tenant: str | None = None
) -> None:
    """Serves the console until a signal comes. Only the link goes to stdout."""
    stop = first_signal()
    try:
        async with relay(upstream, port, user_name(), tenant) as link:
            click.echo(link)
            click.echo("This link signs one browser in. Ctrl-C closes the console.", err=True)
            if not print_only:  # A browser's command may not return until it is closed.
                threading.Thread(target=_open, args=[link], daemon=True).start()
            await stop
    except OSError as error:
        raise CannotStart(f"Port {port} cannot be used: {error}.", "Give another --port.") from None


def _open(link: str) -> None:
    if not webbrowser.open(link):
        click.echo("No browser was found. Open the link yourself.", err=True)


class _StoppedHome:
    """Answers from the home itself until a host starts there, and from that host ever after."""

    def __init__(self, reader: LocalService, home: Path | None, running: Upstream) -> None:
        self._reader, self._running = reader, running
        self._settings, self._started = load_settings({"home": home}), False
        self._context = ServerContext(self._service, cast(Operations, None), self._settings)
        self._context.running = False

    async def serve(self, browser: Channel) -> None:
        if self._started:
            await self._running(browser)
        else:
            await first_of(Connection(self._context, OWNER, browser).serve(), self._wait_for_host())

    async def _wait_for_host(self) -> None:
        while not find_endpoint(self._settings.home):
            await asyncio.sleep(_POLL_SECONDS)
        self._started = True

    def _service(self, caller: Caller) -> Service:
        reader = copy(self._reader)
        reader.caller = caller
        return reader
