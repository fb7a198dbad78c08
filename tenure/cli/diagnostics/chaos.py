"""`tenure chaos`: tests an agent under load and injected faults."""

from __future__ import annotations

import secrets
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tenure.cli.options import FOLDER, one_of
from tenure.cli.output import echo, json_option, print_json, wants_json
from tenure.host.apps import load_app
from tenure.host.ray.gateway import require_extra
from tenure.host.settings import BACKENDS
from tenure.kernel.errors import CannotStart
from tenure.testing.chaos.cluster import ClusterHarness
from tenure.testing.chaos.harness import ChaosHarness, ChaosReport

_VIOLATIONS_SHOWN = 20
_REAL_EFFECTS_WARNING = (
    "The effects of {} are real. It will get many inputs, most of its approvals will be granted, "
    "and it will be killed in mid-effect. Press Ctrl-C if it can reach anything that matters."
)


@click.command()
@click.argument("app", required=False)
@click.option("--seed", type=int, help="Fixes the choice of faults.  [default: a new one]")
@click.option("--seconds", type=click.IntRange(1, 86_400), default=30, show_default=True)
@click.option("--input", "inputs", multiple=True, help="Text to send to APP. May be repeated.")
@click.option("--hosts", type=click.IntRange(1, 16), default=1, show_default=True)
@click.option("--workers", type=click.IntRange(0, 16), help="Each host's, which are broken too.")
@click.option("--store", help="An empty PostgreSQL database, in place of SQLite.")
@click.option("--redis", help="A Redis server for the hosts to share.")
@click.option(
    "--backend",
    type=one_of(BACKENDS),
    help="With ray, the hosts are gateways to a private cluster of three nodes.",
)
@click.option(
    "--home",
    type=FOLDER,
    help="Where to make the scratch folder. No data there is touched.  [default: temporary files]",
)
@json_option
def chaos(
    app: str | None,
    seed: int | None,
    seconds: int,
    inputs: tuple[str, ...],
    hosts: int,
    home: Path | None,
    **settings: Any,
) -> None:
    """Load an agent, break all around it, and check the promises.

    It kills actors, kills and freezes the process, and makes the store fail. With no APP, a
    built-in agent makes every kind of call. The exit status is 1 if an invariant is broken.

    Several hosts with no --store get a private PostgreSQL and Redis, which are broken too.
    """
    settings = {key: value for key, value in settings.items() if value}
    kind = ClusterHarness if hosts > 1 and "store" not in settings else ChaosHarness
    if settings.get("backend") == "ray":
        require_extra()
        from tenure.testing.chaos.ray import RayHarness

        kind = RayHarness
    if app:
        echo(_REAL_EFFECTS_WARNING.format(app), err=True)
        with redirect_stdout(sys.stderr):
            load_app(app)
    seed = secrets.randbelow(10**6) if seed is None else seed
    folder = _scratch(home)
    harness = kind(
        folder, seed, app=app, inputs=inputs or ["Hello"], hosts=hosts, settings=settings
    )
    click.echo(f"Seed {seed}, for {seconds} s.", err=True)
    report = None
    try:
        report = harness.run(_Progress(seconds))
    finally:
        if not (report and report.violations):
            shutil.rmtree(folder)
    if wants_json():
        print_json(asdict(report) | {"violations": [v._asdict() for v in report.violations]})
    else:
        show(report)
    if report.violations:
        echo(f"The home, the notes and the hosts' output are in {folder}.", err=True)
        sys.exit(1)


def show(report: ChaosReport) -> None:
    click.echo(f"Faults:   {report.faults:,} ({_listed(report.faults_by_kind)})")
    click.echo(f"Inputs:   {report.inputs:,} acknowledged; heard of: {_listed(report.outcomes)}")
    click.echo(f"Effects:  {report.effects:,} runs")
    click.echo(f"Used:     {_listed(report.used)}")
    for violation in report.violations[:_VIOLATIONS_SHOWN]:
        echo(str(violation))
    broken = len(report.violations)
    click.echo(f"Verdict:  {f'{broken:,} violations' if broken else 'every invariant held'}")


def _scratch(home: Path | None) -> Path:
    try:
        if home:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="tenure-chaos-", dir=home))
    except OSError as error:
        raise CannotStart(f"No scratch folder can be made: {error}.", "Set --home.") from None


class _Progress:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._shown_at = seconds, 0.0

    def __call__(self, elapsed: float, faults: Counter[str]) -> bool:
        if over := elapsed >= self._seconds:
            click.echo("The faults have stopped. Waiting for all work to end.", err=True)
        elif elapsed - self._shown_at >= max(2, self._seconds / 30):
            self._shown_at = elapsed
            click.echo(f"{elapsed:5.0f} s  {_listed(faults)}", err=True)
        return over


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items())) or "none"
