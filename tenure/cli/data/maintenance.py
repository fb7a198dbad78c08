"""The maintenance commands: migrate, backup, export, import, prune and delete."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from tenure.api.runtime import Runtime
from tenure.api.service import DEFAULT_TENANT
from tenure.cli.options import home_option, not_empty, with_runtime
from tenure.cli.output import echo, json_option, say, wants_json
from tenure.host.settings import load_settings
from tenure.host.storage import maintenance
from tenure.kernel.errors import Damaged, DependencyUnavailable
from tenure.kernel.results import Deletion

_PATH = click.Path(path_type=Path)
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


@click.command()
@home_option
@json_option
def migrate(home: Path | None) -> None:
    """Bring the store's schema up to this version of Tenure.

    Stop its hosts first. Afterwards, an older Tenure refuses the store.
    """
    before, after = maintenance.upgrade(load_settings({"home": home}))
    sentence = f"Migrated the schema from version {before} to {after}."
    if before == after:
        sentence = f"The schema is up to date, at version {after}."
    say(sentence, {"from": before, "to": after})


@click.command()
@click.argument("folder", type=_PATH)
@home_option
@json_option
def backup(folder: Path, home: Path | None) -> None:
    """Copy every session, as of one instant, to a new FOLDER.

    Hosts may keep running. The folder is a home: use it with --home, or `tenure import` it.
    """
    with _progress("Backing up") as progress:
        tally = maintenance.backup(load_settings({"home": home}), folder, progress)
    _report(tally, f"Backed up {_counts(tally)} to {folder}.")


@click.command()
@click.argument("file", type=_PATH)
@click.option("--session", "ids", multiple=True, help="Only this one, with its sub-agents.")
@click.option("--tenant", help="Only this tenant's sessions.")
@click.option("--move", is_flag=True, help="Unfinished turns go on in the copy. Stop hosts first.")
@home_option
@json_option
def export(
    file: Path, ids: tuple[str, ...], tenant: str | None, move: bool, home: Path | None
) -> None:
    """Write sessions to a new FILE, for `tenure import`.

    In the copy, each effect of an unfinished input needs confirmation. With --move, it needs that
    in the original instead. A name that ends in .gz is compressed.
    """
    tenant = tenant or (DEFAULT_TENANT if ids else None)
    with _progress("Exporting") as progress:
        tally = maintenance.export(
            load_settings({"home": home}), file, tenant, ids, progress, move=move
        )
    _report(tally, f"Exported {_counts(tally)} to {file}.")


@click.command("import")
@click.argument("source", type=_PATH)
@home_option
@json_option
def import_(source: Path, home: Path | None) -> None:
    """Add the sessions of an export, a backup or a stopped home.

    No session is overwritten, so an import that was cut off can be run again.
    """
    with _progress("Importing") as progress:
        tally = maintenance.import_(load_settings({"home": home}), source, progress)
    there = f" {tally.there_already:,} there already." if tally.there_already else ""
    _report(tally, f"Imported {_counts(tally)}.{there}")


def _seconds(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", text.strip().replace("D", "d"))):
        raise click.BadParameter("Give seconds, or a number with s, m, h or d, such as 90d.")
    return float(found[1]) * _UNITS[found[2]]


@click.command()
@click.option("--older-than", callback=_seconds, help="Such as 90d.  [default: retention]")
@click.option("--archives", type=_PATH, help="Copy the events to this folder first.")
@click.option("--dry-run", is_flag=True, help="Count, and delete nothing.")
@home_option
@json_option
def prune(older_than: float | None, dry_run: bool, **given: Any) -> None:
    """Delete the events of old turns, keeping each session's state.

    Open decisions, waiting inputs and the memory of input ids are kept too.
    """
    settings = load_settings(given)
    seconds = settings.retention if older_than is None else older_than
    if seconds is None:
        raise click.UsageError("Say how much to keep, with --older-than or the retention setting.")
    with _progress("Pruning") as progress:
        tally = maintenance.prune(settings, seconds, dry_run, progress)
    counts = f"{_plural(tally.events, 'event')} from {_plural(tally.sessions, 'session')}"
    _report(tally, f"{'Would prune' if dry_run else 'Pruned'} {counts}.")


@click.command()
@click.argument("session")
@json_option
@with_runtime
async def delete(runtime: Runtime, session: str) -> None:
    """Erase a SESSION and its sub-agents for good.

    Its forks stay, and are named. Backups, exports and archives are not touched.
    """
    handle, forks = runtime.session(session), None
    try:
        forks = await handle.forks()
    except (Damaged, DependencyUnavailable) as error:  # A damaged fork must not block this.
        staying = f"Any forks stay, and cannot be listed: {error.message}"
    else:
        staying = "\n  ".join(["Its forks stay:", *forks]) if forks else "It has no forks."
    done = await handle.delete()
    below = ", with its sub-agents" if done.sessions > 1 else ""
    lines = [f"Deleted {session}: {_plural(done.sessions, 'session')}{below}.", staying]
    _report_deletion(done, lines, {"deleted": session, "forks": forks})


def _confirm(context: click.Context, option: click.Parameter, yes: bool) -> None:
    if not yes:
        name = context.params["name"]
        click.confirm(f"Erase all sessions of the tenant {name!r} for good?", abort=True)


@click.command("delete-tenant")
@click.argument("name", callback=not_empty, is_eager=True)
@click.option(
    "--yes", "-y", is_flag=True, expose_value=False, callback=_confirm, help="Do not ask."
)
@json_option
@with_runtime
async def delete_tenant(runtime: Runtime, name: str) -> None:
    """Erase all sessions of the tenant NAME for good, and revoke its stored tokens.

    Backups, exports and archives are not touched.
    """
    done = await runtime.delete_tenant(name)
    lines = [f"Deleted tenant {name}: {_plural(done.sessions, 'session')}, forks included."]
    _report_deletion(done, lines, {"deleted": name})


def _report_deletion(done: Deletion, lines: list[str], fields: dict[str, Any]) -> None:
    lines = [*lines, "Backups, exports and archives stay as they are."]
    if done.pending:
        lines.append(
            "Erasure is pending: another program is reading the store, or the blob store is down. "
            "A running host finishes it by itself, and so does the next start."
        )
    say("\n".join(lines), fields | vars(done))


@contextmanager
def _progress(doing: str) -> Iterator[maintenance.Progress]:
    """Shows a progress bar on standard error, if that is a terminal."""
    from rich import progress
    from rich.console import Console

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    hidden = not sys.stderr.isatty()
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, disable=hidden
    ) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _report(tally: maintenance.Tally, sentence: str) -> None:
    lines = [sentence]
    if tally.in_doubt:
        lines.append(
            f"In the copy, {_plural(tally.in_doubt, 'session')} with unfinished inputs will "
            "ask before each effect, since the original may run it first."
        )
    if tally.moved:
        lines.append(
            f"In this store, {_plural(tally.moved, 'session')} with unfinished inputs will ask "
            "before each effect, since the copy may run it first."
        )
    if tally.deferred:
        lines.append(
            f"In {_plural(tally.deferred, 'session')}, an open turn reads old turns. "
            "They can be pruned once it has ended."
        )
    say("\n".join(lines), tally)
    for problem in () if wants_json() else tally.problems:
        line = "Left out {tenant}/{session}: {error}" if problem["session"] else "{error}"
        echo(line.format(**problem), err=True)
    if tally.problems:
        sys.exit(1)


def _counts(tally: maintenance.Tally) -> str:
    return f"{_plural(tally.sessions, 'session')} ({_plural(tally.events, 'event')})"


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
