"""Options that the commands for extensions share."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from tenure.cli.options import amounts, home_option
from tenure.extensions import require_extra
from tenure.host.settings import load_settings


def home_of(given: Path | None) -> Path:
    return load_settings({"home": given}).home.absolute()


def with_home(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` the home's folder as its first argument."""

    @home_option
    @wraps(command)
    def callback(home: Path | None, **options: Any) -> None:
        require_extra()
        command(home_of(home), **options)

    return callback


def pairs(_: click.Context, __: click.Parameter, typed: tuple[str, ...]) -> dict[str, str]:
    if bad := [pair for pair in typed if "=" not in pair]:
        raise click.BadParameter(f"write KEY=VALUE, not {bad[0]!r}")
    return dict(pair.split("=", 1) for pair in typed)


budget_option = click.option(
    "--budget",
    multiple=True,
    callback=amounts,
    metavar="UNIT=AMOUNT",
    help="The session's budget, if this makes the session.",
)
