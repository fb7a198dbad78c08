"""The options that commands share, and the decorators that turn them into a runtime."""

from __future__ import annotations

import asyncio
import getpass
import json
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from functools import wraps
from pathlib import Path
from typing import Any

import click

from tenure.api.runtime import Runtime
from tenure.host.attach import attach
from tenure.host.settings import Settings

FOLDER = click.Path(path_type=Path, file_okay=False)
FILE = click.Path(path_type=Path, dir_okay=False)


def one_of(words: Iterable[str]) -> click.Choice[str]:
    """A choice among `words`, which may be typed in any case."""
    return click.Choice([str(word) for word in words], case_sensitive=False)


def not_empty(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    """Refuses an empty value: an unset shell variable must not select another home or tenant."""
    if value is not None and not value.strip():
        raise click.BadParameter("It is empty.")
    return value


def amounts(
    context: click.Context, parameter: click.Parameter, words: tuple[str, ...]
) -> dict[str, float] | None:
    """Parses budgets and costs, each typed as `NAME=AMOUNT`."""
    found: dict[str, float] = {}
    for word in words:
        name, _, number = word.rpartition("=")
        try:
            amount = int(number) if number.isdecimal() else float(number)
        except ValueError:
            name = ""
        if not name or name in found:
            raise click.BadParameter(f"{word!r:.80}. Give each name once, as in usd=2.50.")
        found[name] = amount
    return found or None


def json_value(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        hint = "It is not JSON. Text needs its quotes, as in '\"R-17\"'."
        raise click.BadParameter(hint) from None


def _home_path(context: click.Context, option: click.Parameter, home: str | None) -> Path | None:
    home = not_empty(context, option, home)
    return None if home is None else Path(home)


home_option = click.option(
    "--home",
    type=click.Path(),
    callback=_home_path,
    help=f"The runtime's folder.  [default: {Settings.home}]",
)

tenant_option = click.option(
    "--tenant", callback=not_empty, help="Whose sessions.  [default: the token's, or default]"
)


def with_address(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--home`, `--url` and `--token`. At most one of the first two has a value."""

    @home_option
    @click.option(
        "--url",
        callback=not_empty,
        help="A host's address, in place of its home.  [env: TENURE_URL]",
    )
    @click.option("--token", callback=not_empty, help="Whom to act as.  [env: TENURE_TOKEN]")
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

    @with_address
    @tenant_option
    @wraps(command)
    def callback(
        home: Path | None, url: str | None, token: str | None, tenant: str | None, **options: Any
    ) -> None:
        async def run() -> None:
            async with open_runtime(home, url, token, tenant) as runtime:
                await command(runtime, **options)

        asyncio.run(run())

    return callback


def open_runtime(
    home: Path | None,
    url: str | None = None,
    token: str | None = None,
    tenant: str | None = None,
) -> AbstractAsyncContextManager[Runtime]:
    """Attaches to the host at `url`, or the one that serves the home, or the home itself."""
    return attach(home, url, token, tenant, user_name())


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"
