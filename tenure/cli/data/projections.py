"""`tenure projection`: runs a user's projection, and shows and replays its dead letters."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from tenure.cli.options import home_option
from tenure.cli.output import json_option, say, tabulate
from tenure.host.apps import load_app
from tenure.host.settings import load_settings
from tenure.host.storage import projections
from tenure.host.storage.stores import opened
from tenure.journal.maintenance.projections import Projector, backlog, known_name


@click.group()
def projection() -> None:
    """Feed committed events to your own function."""


@projection.command()
@click.argument("name")
@click.argument("handler")
@click.option("--once", is_flag=True, help="Stop when it has caught up.")
@home_option
def run(name: str, handler: str, once: bool, home: Path | None) -> None:
    """Call HANDLER(tenant, event) for each event that NAME has not read.

    HANDLER is module:name or path/to/file.py:name.
    """
    if once:
        click.echo(f"Read {_with_projector(home, name, handler, Projector.catch_up):,} events.")
    else:
        with suppress(KeyboardInterrupt):
            _with_projector(home, name, handler, Projector.follow)


@projection.command("list")
@home_option
@json_option
def list_(home: Path | None) -> None:
    """Show how far behind each projection is."""
    with opened(load_settings({"home": home}), "read") as stores:
        store = stores.maintenance
        rows = [(n, backlog(store, n), len(store.dead_letters(n))) for n in store.projections()]
    _print(("name", "behind", "dead_letters"), rows)


@projection.command("dead-letters")
@click.argument("name")
@home_option
@json_option
def dead_letters(name: str, home: Path | None) -> None:
    """Show the events that kept failing."""
    with opened(load_settings({"home": home}), "read") as stores:
        letters = stores.maintenance.dead_letters(known_name(stores.maintenance, name))
    rows = [(*key, seq, error) for key, seq, error in letters]
    _print(("tenant", "session", "seq", "error"), rows)


@projection.command()
@click.argument("name")
@click.argument("handler")
@home_option
@json_option
def replay(name: str, handler: str, home: Path | None) -> None:
    """Give the dead letters to HANDLER again."""
    replayed, left = _with_projector(home, name, handler, Projector.replay_dead_letters)
    sentence = f"{replayed:,} went through, and {left:,} failed again."
    say(sentence, {"replayed": replayed, "left": left})
    raise SystemExit(1 if left else 0)


@projection.command()
@click.argument("name")
@home_option
def forget(name: str, home: Path | None) -> None:
    """Drop a projection's offsets and dead letters.

    It no longer holds back pruning. If it is run again, it starts from the first event.
    """
    with opened(load_settings({"home": home})) as stores:
        stores.maintenance.forget(known_name(stores.maintenance, name))
    click.echo(f"Forgot projection {name}.")


def _with_projector(
    home: Path | None, name: str, handler: str, work: Callable[[Projector], Awaitable[Any]]
) -> Any:
    settings = load_settings({"home": home})
    loaded = load_app(handler)
    functions: list[Any] = list(loaded.values()) if isinstance(loaded, Mapping) else []
    if len(functions) != 1:
        raise click.UsageError(f"{handler} is not one function of an event, as HANDLER must be.")

    async def main() -> Any:
        async with projections.projector(settings, name, functions[0]) as projector:
            return await work(projector)

    return asyncio.run(main())


def _print(fields: tuple[str, ...], rows: list[Any]) -> None:
    headings = [field.replace("_", " ").upper() for field in fields]
    tabulate(headings, rows, [dict(zip(fields, row, strict=True)) for row in rows])
