"""How an operator's command reaches a home."""

from __future__ import annotations

import asyncio
import getpass
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import click

from tenure.api.runtime import Runtime
from tenure.api.service import Caller
from tenure.host.host import Host
from tenure.host.settings import load_settings
from tenure.kernel.errors import NotFound

home_option = click.option(
    "--home", type=click.Path(path_type=Path), help="The runtime's folder.  [default: .tenure]"
)


def with_runtime(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Makes a click callback of an async function whose first argument is the home's runtime."""

    @home_option
    @wraps(command)
    def callback(home: Path | None, **options: Any) -> None:
        async def run() -> None:
            async with reach(home) as runtime:
                await command(runtime, **options)

        asyncio.run(run())

    return callback


@asynccontextmanager
async def reach(home: Path | None) -> AsyncIterator[Runtime]:
    """A stopped home is opened with no agents, so that nothing runs."""
    settings = load_settings({"home": home})
    if not settings.home.is_dir():
        raise NotFound(f"There is no home at {settings.home}.", "Name yours with --home.")
    async with Host({}, settings) as host:
        yield host.runtime(Caller(name=getpass.getuser()))
