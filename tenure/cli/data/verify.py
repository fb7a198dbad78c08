"""`tenure verify` and `tenure rebuild`."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import Any, cast

import click

from tenure.cli.options import home_option, user_name
from tenure.cli.output import echo, json_option, print_json, wants_json
from tenure.host.settings import load_settings
from tenure.host.storage.salvage import salvaged
from tenure.journal import access
from tenure.journal import verify as checking
from tenure.journal.maintenance import repair
from tenure.journal.reading import Reader
from tenure.journal.search import indexing
from tenure.journal.verify import Problem
from tenure.kernel.errors import Conflict, TenureError
from tenure.kernel.events import SessionKey
from tenure.ports.blobs import Blobs
from tenure.ports.store import SessionStore, StoreDown

_FORGOTTEN = (
    "Inputs that were sent in the lost part are forgotten, and would run as new if sent again."
)
_LOST_ENTRY = "Entry {} of the access log is damaged or missing, so no extension runs."
_REVOKED = (
    "Entries of the access log were lost, and may have been revocations. So every extension is "
    "revoked: allow each again, and repeat any `tenure ext revoke` of a command or an effect."
)
_ROLLED_BACK = "It may have gone further than its log shows, so its effects need confirmation."


@click.command()
@home_option
@click.option(
    "--repair", "repairing", is_flag=True, help="Release damaged sessions, and remake rows."
)
@click.option("--blobs-are-lost", is_flag=True, help="Treat a missing blob as a damaged event.")
@click.option(
    "--keep-damaged-in",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where a repair keeps a damaged file.  [default: beside the home]",
)
@json_option
def verify(
    home: Path | None, repairing: bool, blobs_are_lost: bool, keep_damaged_in: Path | None
) -> None:
    """Check the store, every log, and the tables derived from it.

    It only reads, so the host may be running. --repair sets a damaged log aside from the damage
    on, and deletes nothing. The exit status is 1 if a problem is left.
    """
    sessions, busy, repairs = 0, [], []
    problems: list[Problem] = []
    with salvaged(settings := load_settings({"home": home}), lock=repairing) as (stores, salvage):
        store = stores.store
        blobs = cast(Blobs, _LostBlobs(stores.blobs)) if blobs_are_lost else stores.blobs
        for key in Reader(store, blobs).every_key():
            sessions += 1
            found = checking.verify(store, blobs, key)
            if repairing and found and found[0].part != "blob":
                repairs.append(Problem(*key, found[0].part, _repair(store, blobs, key)))
                found = checking.verify(store, blobs, key)
            accepts_loss = repairing and salvage and salvage.is_behind
            if accepts_loss and repair.mark_lost_tail(
                store, blobs, key, "rolled back", time.time()
            ):
                repairs.append(Problem(*key, "log", _ROLLED_BACK))
            if found is None:
                busy.append(key.id)
            problems += found or ()
        lost = access.lost_entries(store)
        if repairing and (lost or (salvage and salvage.lacks_grants)):
            access.repair(store, user_name(), str(settings.home.absolute()))
            repairs.append(Problem("", "", "store", _REVOKED))
        else:
            problems += (Problem("", "", "store", _LOST_ENTRY.format(seq)) for seq in lost)
        if salvage and repairing:
            installed = salvage.install(keep_damaged_in)
            report = [*salvage.faults, installed, *[_FORGOTTEN] * salvage.is_behind]
            repairs.append(Problem("", "", "store", " ".join(report)))
        elif salvage:
            problems += (Problem("", "", "store", fault) for fault in salvage.faults)
    if wants_json():
        lists = {"problems": _dicts(problems), "repairs": _dicts(repairs), "busy": busy}
        print_json({"sessions": sessions} | lists)
    else:
        _show(repairs + problems)
        unchecked = f" {len(busy):,} changed too fast to be checked." if busy else ""
        click.echo(f"Sessions checked: {sessions:,}. Problems: {len(problems):,}.{unchecked}")
        if salvage and salvage.is_behind and not repairing:
            click.echo("Put the store's latest files back, or else run `tenure verify --repair`.")
        elif not repairing and any(problem.part != "blob" for problem in problems):
            click.echo("Back the store up, then run `tenure verify --repair`.")
        elif salvage and not sessions:
            click.echo("The store is now empty. If you have a backup, `tenure import` it.")
        if any(problem.part == "blob" for problem in problems):
            click.echo("If a blob is gone for good, run `tenure verify --repair --blobs-are-lost`.")
    sys.exit(1 if problems else 0)


@click.command()
@home_option
@json_option
def rebuild(home: Path | None) -> None:
    """Make the derived tables and the search index anew from the logs."""
    rebuilt, problems = 0, []
    with salvaged(load_settings({"home": home}), lock=True) as (stores, salvage):
        if salvage:
            raise Conflict(" ".join(salvage.faults), "`tenure verify` says more.")
        for key in Reader(stores.store, stores.blobs).every_key():
            try:
                repair.rebuild(stores.store, stores.blobs, key)
                rebuilt += 1
            except StoreDown:
                raise
            except TenureError as error:
                problems.append(Problem(*key, "log", str(error)))
        indexing.index_all(stores.store, stores.blobs)
    if wants_json():
        print_json({"sessions": rebuilt, "problems": _dicts(problems)})
    else:
        _show(problems)
        click.echo(f"Sessions rebuilt: {rebuilt:,}. Left as they were: {len(problems):,}.")
    sys.exit(1 if problems else 0)


class _LostBlobs:
    """Reads a missing blob as an empty one, which fails its checksum."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._blobs, name)

    def get(self, key: SessionKey, name: str) -> bytes:
        return self._blobs.get(key, name) or b""


def _repair(store: SessionStore, blobs: Blobs, key: SessionKey) -> str:
    release = repair.set_aside_damage(store, blobs, key, time.time())
    if release is None:
        repair.rebuild(store, blobs, key)
        return "Its derived rows were made anew."
    report = "Events {} to {} were set aside.".format(*release.set_aside)
    if release.state_kept:
        return f"{report} Its state was kept, from a checkpoint."
    dropped = f" Inputs dropped: {', '.join(release.dropped)}." if release.dropped else ""
    if release.set_aside[0] == 1:
        return f"{report} It starts afresh, and keeps only the ids of its inputs.{dropped}"
    return f"{report} It goes on from before them, and its effects need confirmation.{dropped}"


def _show(problems: list[Problem]) -> None:
    for tenant, session, part, detail in problems:
        echo(detail if part == "store" else f"{tenant}/{session}: {detail}")


def _dicts(problems: list[Problem]) -> list[dict[str, str]]:
    return [problem._asdict() for problem in problems]
