"""How an operator's command reaches a host, or a home that none is serving."""

from __future__ import annotations

import asyncio
import getpass
import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import wraps
from pathlib import Path
from typing import Any

import click

from tenure.api.runtime import Runtime
from tenure.host.attach import attach


def filled(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """An unset shell variable must not aim a command at another home, host or tenant."""
    if value is not None and not value.strip():
        raise click.BadParameter("It is empty.")
    return value


def _named(context: click.Context, option: click.Parameter, home: str | None) -> Path | None:
    home = filled(context, option, home)
    return None if home is None else Path(home)


home_option = click.option(
    "--home", type=click.Path(), callback=_named, help="The runtime's folder.  [default: .tenure]"
)

tenant_option = click.option(
    "--tenant", callback=filled, help="Whose sessions.  [default: the token's, or default]"
)


def with_place(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` a `token`, and a `home` or a `url` or neither."""

    @home_option
    @click.option(
        "--url", callback=filled, help="A host's address, in place of its home.  [env: TENURE_URL]"
    )
    @click.option("--token", callback=filled, help="Whom to act as.  [env: TENURE_TOKEN]")
    @wraps(command)
    def callback(home: Path | None, url: str | None, token: str | None, **options: Any) -> None:
        if home and url:
            raise click.UsageError("Give --home or --url, and not both.")
        usual_url = os.environ.get("TENURE_URL")
        if not (home and usual_url):  # Else the two variables are about another host.
            url, token = url or usual_url, token or os.environ.get("TENURE_TOKEN")
        command(home=home, url=url, token=token, **options)

    return callback


def with_runtime(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Makes a click callback of an async function whose first argument is the home's runtime."""

    @with_place
    @tenant_option
    @wraps(command)
    def callback(
        home: Path | None, url: str | None, token: str | None, tenant: str | None, **options: Any
    ) -> None:
        async def run() -> None:
            async with reach(home, url, token, tenant) as runtime:
                await command(runtime, **options)

        asyncio.run(run())

    return callback


def reach(
    home: Path | None,
    url: str | None = None,
    token: str | None = None,
    tenant: str | None = None,
) -> AbstractAsyncContextManager[Runtime]:
    """The host at `url`, or the one that serves the home, or else the home itself."""
    return attach(home, url, token, tenant, user_name())


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"
