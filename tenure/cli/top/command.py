"""`tenure top`. Textual is imported only here, when the view opens."""

from __future__ import annotations

import sys

import click

from tenure.api.runtime import Runtime
from tenure.cli.options import one_of, with_runtime
from tenure.cli.top.listing import ORDERS
from tenure.kernel.errors import InvalidArgument


@click.command()
@click.option("--sort", type=one_of(ORDERS), default="time", show_default=True)
@with_runtime
async def top(runtime: Runtime, sort: str) -> None:
    """Watch sessions live, and open, answer, interrupt or kill them."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InvalidArgument("`tenure top` needs a terminal.", "In scripts: tenure tree --json")
    from tenure.cli.top.view import Top

    view = Top(runtime, sort)
    await view.run_async()
    sys.exit(view.return_code)
