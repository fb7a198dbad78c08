"""`tenure serve`: runs an agent as a sidecar."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import click
from pydantic_core import to_json

from tenure import logs
from tenure.actors.wiring import Observer
from tenure.api.service import Caller
from tenure.cli.options import home_option, not_empty, one_of
from tenure.cli.output import echo
from tenure.cli.signals import first_signal, started
from tenure.host.apps import App
from tenure.host.endpoint import ANY_LOCAL_PORT
from tenure.host.gc_tuning import tune_gc
from tenure.host.host import Host
from tenure.host.opening import app_for, open_host
from tenure.host.settings import BACKENDS, Settings, load_settings
from tenure.kernel.errors import InternalError, TenureError
from tenure.protocol import frames
from tenure.protocol.server.stdio import Stdio


@click.command()
@click.argument("app")
@home_option
@click.option("--stdio", is_flag=True, help="Also serve on stdin and stdout, until stdin ends.")
@click.option(
    "--listen", metavar="HOST:PORT", callback=not_empty, help="[default: loopback, on a free port]"
)
@click.option("--socket", type=click.Path(), help="Also serve on a Unix socket.")
@click.option("--workers", type=int, help="Processes that run agents.  [default: 0, for none]")
@click.option("--backend", type=one_of(BACKENDS), help=f"[default: {Settings.backend}]")
@click.option("--ray-address", metavar="HOST:PORT", help="[default: a private Ray cluster]")
@click.option("--note", type=int, hidden=True, help="The file that `tenure.spawn` shares.")
def serve(app: str, stdio: bool, note: int | None, **given: Any) -> None:
    """Run an agent as a sidecar, for clients in any language.

    APP is module:name or path/to/file.py:name. The address and a token are written to
    endpoint.json in the home. SIGHUP does as `tenure reload` does, except that it stops a host
    that runs at a terminal and has no workers.
    """
    streams = Stdio() if stdio else None
    _log_to_stderr(logging.INFO if note is None else logging.WARNING)
    _allow_many_files()
    try:
        if note is not None:
            os.set_inheritable(note, False)
            launch = json.loads(os.pread(note, os.fstat(note).st_size, 0))
            given, sys.path[:] = launch["settings"], launch.get("path", sys.path)
        read_settings = partial(load_settings, given, listen=ANY_LOCAL_PORT)
        loaded = app_for(app, read_settings())
        with suppress(asyncio.CancelledError):
            asyncio.run(_serve(loaded, read_settings, streams, quiet=note is not None))
    except TenureError as error:
        if note is None:
            raise
        os.write(note, to_json(frames.describe(error)))
        sys.exit(1)
    finally:
        if streams:
            streams.close()


async def _serve(
    app: App | str, read_settings: Callable[[], Settings], stdio: Stdio | None, *, quiet: bool
) -> None:
    tune_gc()
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    failures: list[BaseException] = []

    def stop(failure: BaseException | None = None) -> None:
        failures.extend([failure] if failure else [])
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(stopping.set)

    hung_up = asyncio.Event()
    signalled = first_signal(hung_up.set if isinstance(app, str) or not os.isatty(2) else None)
    signalled.add_done_callback(lambda _: stop())
    if stdio:
        stdio.ended.add_done_callback(lambda _: stop())
    options: dict[str, Any] = {"stdio": stdio, "observers": [Observer(on_failure=stop)]}
    hosting = open_host(app, read_settings, takes_tool_calls=True, **options)
    async with started(hosting, signalled) as host:
        if not quiet and host.serving:
            where = f"{host.serving.url}. The token is in {host.settings.home / 'endpoint.json'}"
            echo(f"Serving at {where}.", err=True)
        reloading = asyncio.create_task(_reload_at_hangups(host, hung_up))
        await stopping.wait()
        reloading.cancel()
    if failures:
        raise InternalError(f"The runtime has failed: {failures[0]}", "Start it again.")


async def _reload_at_hangups(host: Host, hung_up: asyncio.Event) -> None:
    while await hung_up.wait():
        hung_up.clear()
        try:
            await host.runtime(Caller(name="SIGHUP")).reload()
        except TenureError as error:
            logs.error("workers.reload_failed", error=error)


def _log_to_stderr(level: int) -> None:
    logger = logging.getLogger("tenure")
    logger.addHandler(logging.StreamHandler(sys.stderr))
    logger.setLevel(level)
    logger.propagate = False


def _allow_many_files() -> None:
    """Raises the limit on open files, since the usual 1,024 is below `max_connections`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
