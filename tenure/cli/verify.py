"""`tenure verify` and `tenure rebuild`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from tenure.actors.wiring import Ports
from tenure.cli.access import home_option
from tenure.cli.output import json_option, plain, print_json
from tenure.host.assembly import assemble
from tenure.host.settings import load_settings
from tenure.journal import repair
from tenure.journal import verify as checking
from tenure.journal.reading import Reader
from tenure.journal.verify import Problem
from tenure.kernel.errors import NotFound, TenureError
from tenure.kernel.events import SessionKey
from tenure.ports.store import StoreDown


@click.command()
@home_option
@click.option("--repair", "mend", is_flag=True, help="Release damaged sessions, and remake rows.")
@json_option
def verify(home: Path | None, mend: bool, as_json: bool) -> None:
    """Check every log, and the tables derived from it.

    It only reads, so the host may be running. --repair sets a damaged log aside from the damage
    on, and deletes nothing. The exit status is 1 if a problem is left.
    """
    sessions, busy, repairs = 0, [], []
    problems: list[Problem] = []
    with _opened(home, to_write=mend) as ports:
        for key in Reader(ports.store, ports.blobs).every_key():
            sessions += 1
            found = checking.verify(ports.store, ports.blobs, key)
            if mend and found and found[0].part != "blob":
                repairs.append(Problem(*key, found[0].part, _mend(ports, key)))
                found = checking.verify(ports.store, ports.blobs, key)
            if found is None:
                busy.append(key.id)
            problems += found or ()
    if as_json:
        lists = {"problems": _dicts(problems), "repairs": _dicts(repairs), "busy": busy}
        print_json({"sessions": sessions} | lists)
    else:
        _show(repairs + problems)
        unchecked = f" {len(busy):,} changed too fast to be checked." if busy else ""
        click.echo(f"Sessions checked: {sessions:,}. Problems: {len(problems):,}.{unchecked}")
        if problems and not mend:
            click.echo("Back the store up, then run `tenure verify --repair`.")
    sys.exit(1 if problems else 0)


@click.command()
@home_option
@json_option
def rebuild(home: Path | None, as_json: bool) -> None:
    """Make the derived tables anew from the logs."""
    rebuilt, problems = 0, []
    with _opened(home, to_write=True) as ports:
        for key in Reader(ports.store, ports.blobs).every_key():
            try:
                repair.rebuild(ports.store, ports.blobs, key)
                rebuilt += 1
            except StoreDown:
                raise
            except TenureError as error:
                problems.append(Problem(*key, "log", str(error)))
    if as_json:
        print_json({"sessions": rebuilt, "problems": _dicts(problems)})
    else:
        _show(problems)
        click.echo(f"Sessions rebuilt: {rebuilt:,}. Left as they were: {len(problems):,}.")
    sys.exit(1 if problems else 0)


@contextmanager
def _opened(home: Path | None, *, to_write: bool) -> Iterator[Ports]:
    settings = load_settings({"home": home})
    if not (settings.store or any(settings.home.glob("*.db"))):
        raise NotFound(f"There is no store in {settings.home}.", "Name your home with --home.")
    with ExitStack() as resources:
        yield assemble(settings, resources, lock=to_write)


def _mend(ports: Ports, key: SessionKey) -> str:
    release = repair.release(ports.store, ports.blobs, key, ports.clock.now())
    if release is None:
        repair.rebuild(ports.store, ports.blobs, key)
        return "Its derived rows were made anew."
    told = "Events {} to {} were set aside.".format(*release.set_aside)
    if release.state_kept:
        return f"{told} Its state was kept, from a checkpoint."
    dropped = f" Inputs dropped: {', '.join(release.dropped)}." if release.dropped else ""
    return f"{told} It goes on from before them, and its effects need confirmation.{dropped}"


def _show(problems: list[Problem]) -> None:
    for problem in problems:
        click.echo(plain(f"{problem.tenant}/{problem.session}: {problem.detail}"))


def _dicts(problems: list[Problem]) -> list[dict[str, str]]:
    return [problem._asdict() for problem in problems]
