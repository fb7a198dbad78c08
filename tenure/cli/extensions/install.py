"""The `tenure ext` commands that install, list and remove extensions."""

from __future__ import annotations

import asyncio
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tenure.cli.extensions import mcp_servers
from tenure.cli.extensions.options import audit_change, grants_at, pairs, with_home
from tenure.cli.options import open_runtime
from tenure.cli.output import echo, json_option, print_json, print_table, say, tabulate, wants_json
from tenure.extensions import changes
from tenure.extensions.broker.admission import LocalRules
from tenure.extensions.broker.rules import is_waiting
from tenure.extensions.install.collect import collect, pinning_sessions
from tenure.extensions.profile import ExtensionProfile, Revision
from tenure.extensions.sandbox.data import set_data_aside
from tenure.extensions.tools import tool_of
from tenure.kernel.errors import Conflict, NotFound
from tenure.kernel.events import LOCAL

if TYPE_CHECKING:
    from tenure.extensions.broker.grants import Grants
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
    """Makes one change, with a progress bar for its download, and says what it has changed."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    from tenure.extensions.install.installer import Installer

    before, grants = ExtensionProfile(home / "extensions").current(), grants_at(home)
    columns = "Downloading", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=None, visible=False)

        def show(received: int, total: int | None) -> None:
            bar.update(task, completed=received, total=total, visible=True)

        revision = change(Installer(home, operation=operation, progress=show))
    differences = audit_change(home, before, revision)
    waiting = list(_waiting(home, grants, before, revision))
    lines = [f"Revision {revision.number}: {revision.summary}."]
    if not revision.summary.startswith(("install", "remove")) or len(differences) > 1:
        lines += (f"  {line}" for line in differences)
    say(
        "\n".join([*lines, *waiting]),
        asdict(revision) | {"changes": differences, "waiting": waiting},
    )


def _waiting(home: Path, grants: Grants, before: Revision, after: Revision) -> Iterator[str]:
    """A sentence for each changed extension that has commands or a sandbox yet to be allowed."""
    profile = ExtensionProfile(home / "extensions")
    for name, entry in after.extensions.items():
        if entry == before.extensions.get(name) or after.number <= before.number:
            continue
        manifest = profile.manifest(entry.digest)
        tools = (tool_of(profile, entry, command) for command in manifest.commands)
        parts = [t.name for t in tools if is_waiting(t.request(LOCAL), grants.status(t.name))]
        sandbox = LocalRules(home, grants).sandbox(name, entry.publisher)
        parts += sandbox.withheld(manifest.sandbox)
        if parts:
            yield f"Waiting for `tenure ext allow {name}`: {', '.join(parts)}."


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

    def change(installer: Installer) -> Revision:
        listed = mcp_servers.updated(home, what["name"], operation) if is_plain else None
        return listed or installer.update(**what)

    _apply(home, operation, change)


@click.command()
@click.argument("targets", nargs=-1, metavar="[NAME] [REVISION]")
@click.option("--dry-run", is_flag=True, help="Only say what would change.")
@_operation_option
@json_option
@with_home
def rollback(home: Path, targets: tuple[str, ...], dry_run: bool, operation: str | None) -> None:
    """Undo the last change, or go back to REVISION. With NAME, only for that extension."""
    from tenure.extensions.install.installer import Installer

    numbers = [int(target) for target in targets if target.isdecimal()]
    names = [target for target in targets if not target.isdecimal()]
    if len(numbers) > 1 or len(names) > 1:
        raise click.UsageError("Give at most one extension's name and one revision's number.")
    number, name = next(iter(numbers), None), next(iter(names), None)
    if dry_run:
        base = (profile := ExtensionProfile(home / "extensions")).current()
        lines = list(
            changes.between(profile, base, Installer(home).rolled_back(base, number, name))
        )
        say("\n".join(lines) or "Nothing would change.", {"changes": lines})
    else:
        _apply(home, operation, lambda installer: installer.rollback(number, name))


@click.command()
@click.argument("name")
@_operation_option
@json_option
@with_home
def remove(home: Path, name: str, operation: str | None) -> None:
    """Remove an extension, and what `allow` gave it."""
    profile, kept = ExtensionProfile(home / "extensions"), None
    if not (operation and profile.published_by(operation)):
        # First, so that a crash cannot leave rights or data for whatever takes the name next.
        grants_at(home).withdraw(profile.current()[name].name)
        kept = set_data_aside(home, name)
    _apply(home, operation, lambda installer: installer.remove(name))
    if kept:
        echo(f"Its data is kept in {kept}.", err=True)
    if name not in ExtensionProfile(home / "extensions").current().extensions:
        mcp_servers.forget_credentials(home, name)


@click.command("list")
@click.option("--revisions", is_flag=True, help="List the revisions instead.")
@json_option
@with_home
def list_(home: Path, revisions: bool) -> None:
    """List what is installed."""
    profile, grants = ExtensionProfile(home / "extensions"), grants_at(home, read_only=True)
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
