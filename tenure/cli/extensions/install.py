"""The `tenure ext` commands that install, list and remove extensions."""

from __future__ import annotations

import asyncio
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tenure.cli.extensions import mcp_servers
from tenure.cli.extensions.options import pairs, with_home
from tenure.cli.options import open_runtime
from tenure.cli.output import echo, json_option, print_json, print_table, say, tabulate, wants_json
from tenure.extensions.broker.grants import Grants
from tenure.extensions.install.collect import collect, pinning_sessions
from tenure.extensions.profile import ExtensionProfile, Revision
from tenure.kernel.errors import Conflict, NotFound

if TYPE_CHECKING:
    from tenure.extensions.install.installer import Installer

_operation_option = click.option(
    "--operation", metavar="ID", help="Makes this change happen once, however often it is run."
)


def _release_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        _operation_option,
        click.option("--set", "settings", multiple=True, callback=pairs, metavar="KEY=VALUE"),
        click.option("--digest", metavar="sha256:HEX", help="Refuse any other release."),
        json_option,
    ):
        command = option(command)
    return command


def _apply(home: Path, operation: str | None, change: Callable[[Installer], Revision]) -> None:
    """Makes one change, with a progress bar for its download, and prints the new revision."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    from tenure.extensions.install.installer import Installer

    columns = "Downloading", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=None, visible=False)

        def show(received: int, total: int | None) -> None:
            bar.update(task, completed=received, total=total, visible=True)

        revision = change(Installer(home, operation=operation, progress=show))
    say(f"Revision {revision.number}: {revision.summary}.", asdict(revision))


@click.command()
@click.argument("source")
@click.option("--trust-hints", is_flag=True, help="Believe an MCP server's read-only hints.")
@_release_options
@with_home
def install(home: Path, operation: str | None, **what: Any) -> None:
    """Install from a folder, archive, https://, oci://, git+https:// or catalogue name."""
    _apply(home, operation, lambda installer: installer.install(**what))


@click.command()
@click.argument("name")
@click.argument("source", required=False)
@_release_options
@with_home
def update(home: Path, operation: str | None, **what: Any) -> None:
    """Fetch NAME again or, with only --set, change its settings.

    For a server from add-mcp, list its tools again.
    """
    is_plain = not (what["source"] or what["digest"] or what["settings"])
    if is_plain and (revision := mcp_servers.updated(home, what["name"], operation)):
        return _apply(home, operation, lambda installer: revision)
    return _apply(home, operation, lambda installer: installer.update(**what))


@click.command()
@click.argument("revision", type=int, required=False)
@_operation_option
@json_option
@with_home
def rollback(home: Path, revision: int | None, operation: str | None) -> None:
    """Go back to the revision before this one, or to REVISION."""
    _apply(home, operation, lambda installer: installer.rollback(revision))


@click.command()
@click.argument("name")
@_operation_option
@json_option
@with_home
def remove(home: Path, name: str, operation: str | None) -> None:
    """Remove an extension, and what `allow` gave it."""
    _apply(home, operation, lambda installer: installer.remove(name))
    if name not in ExtensionProfile(home / "extensions").current().extensions:
        mcp_servers.forget_credentials(home, name)


@click.command("list")
@click.option("--revisions", is_flag=True, help="List the revisions instead.")
@json_option
@with_home
def list_(home: Path, revisions: bool) -> None:
    """List what is installed."""
    profile, grants = ExtensionProfile(home / "extensions"), Grants(home / "extensions")
    rows: list[dict[str, Any]]
    if revisions:
        columns = ["number", "summary", "operation"]
        rows = [{name: getattr(each, name) for name in columns} for each in profile.history()]
    else:
        columns = ["name", "version", "access", "source", "description"]
        rows = [
            asdict(entry) | {"access": grants.summary(name)}
            for name, entry in sorted(profile.current().extensions.items())
        ]
    tabulate([name.upper() for name in columns], ([r[c] for c in columns] for r in rows), rows)


@click.command()
@click.argument("words", nargs=-1)
@json_option
@with_home
def search(home: Path, words: tuple[str, ...]) -> None:
    """Search the catalogues that policy.toml names."""
    from tenure.extensions.install import catalogue

    listings, unreachable = catalogue.search(home, " ".join(words))
    if wants_json():
        print_json({"results": listings, "partial": bool(unreachable), "problems": unreachable})
        return
    rows = [(each.name, each.version, each.description) for each in listings]
    print_table(["NAME", "VERSION", "DESCRIPTION"], rows)
    for problem in unreachable:
        echo(f"These results are partial. {problem}", err=True)


@click.command()
@click.option("--keep", type=click.IntRange(0), default=2, help="Earlier revisions to keep.")
@json_option
@with_home
def gc(home: Path, keep: int) -> None:
    """Delete the files that nothing needs any more."""
    with suppress(Conflict):  # The home is another program's, so every pin stays.
        asyncio.run(_drop_stale_pins(home))
    removed, kept = collect(home, keep=keep)
    lines = [*(f"Removed {name}." for name in removed), *(f"Kept: {why}" for why in kept)]
    say("\n".join(lines) or "Nothing to remove.", {"removed": removed, "kept": kept})


async def _drop_stale_pins(home: Path) -> None:
    """Deletes the pins left by cancelled or crashed calls, once their sessions are idle."""
    pins: dict[str, dict[Path, str]] = defaultdict(dict)
    for pin, (tenant, session_id) in pinning_sessions(home).items():
        pins[tenant][pin] = session_id
    for tenant, sessions in pins.items():
        async with open_runtime(home, tenant=tenant) as runtime:
            for pin, session_id in sessions.items():
                with suppress(NotFound):
                    snapshot = await runtime.session(session_id).snapshot()
                    if snapshot.running or snapshot.pending:
                        continue
                pin.unlink(missing_ok=True)
