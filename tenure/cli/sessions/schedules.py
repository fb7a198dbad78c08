"""`tenure schedule`: sets, lists and removes schedules."""

from __future__ import annotations

from datetime import datetime
from typing import Any, get_args

import click

from tenure.api.runtime import Runtime
from tenure.cli.options import one_of, with_runtime
from tenure.cli.output import json_option, say, tabulate
from tenure.cli.sessions.control import content_of, data_option
from tenure.kernel.errors import NotFound
from tenure.kernel.results import Missed, Policy, Schedule
from tenure.values.cron import zone


@click.group()
def schedule() -> None:
    """Send an input to a session at set times."""


@schedule.command("set")
@click.argument("name")
@click.argument("text")
@click.option("--session", required=True, metavar="SESSION", help="Where the inputs go.")
@click.option("--cron", metavar="EXPRESSION", help="When, as in '0 9 * * MON-FRI'.")
@click.option("--every", type=float, metavar="SECONDS", help="How often, in place of --cron.")
@click.option("--tz", default="UTC", show_default=True, metavar="ZONE", help="The zone of --cron.")
@click.option("--agent", help="The agent of a new session.")
@click.option("--policy", type=one_of(Policy), help="If busy.")
@click.option(
    "--missed",
    type=one_of(get_args(Missed)),
    default="latest",
    show_default=True,
    help="Which missed ticks to make up for.",
)
@data_option
@json_option
@with_runtime
async def set_(runtime: Runtime, name: str, text: str, data: bool, **options: Any) -> None:
    """Add a schedule that sends TEXT, or replace the one of that NAME."""
    made = await runtime.schedule(name, content_of(text, data), **options)
    say(f"Schedule {made.name} is next due at {_local(made, made.next_at)}.", made)


@schedule.command("list")
@json_option
@with_runtime
async def list_(runtime: Runtime) -> None:
    """Show each schedule's next time and last outcome."""
    if found := await runtime.schedules():
        tabulate(("NAME", "SESSION", "WHEN", "NEXT", "LAST", "OUTCOME"), map(_row, found), found)
    else:
        say("There are no schedules.", found)


@schedule.command()
@click.argument("name")
@json_option
@with_runtime
async def remove(runtime: Runtime, name: str) -> None:
    """Remove a schedule. Inputs that it has sent stay."""
    if not await runtime.unschedule(name):
        raise NotFound(f"There is no schedule {name!r}.", "`tenure schedule list` shows them.")
    say(f"Removed schedule {name}.", {"removed": name})


def _row(each: Schedule) -> tuple[str, ...]:
    when = f"{each.cron} ({each.tz})" if each.cron else f"every {each.every:.10g} s"
    times = _local(each, each.next_at), _local(each, each.last_at) if each.last_at else "-"
    return each.name, each.session_id, when, *times, each.last_outcome or "-"


def _local(each: Schedule, time: float) -> str:
    """A time in the schedule's own zone."""
    return datetime.fromtimestamp(time, zone(each.tz)).strftime("%Y-%m-%d %H:%M:%S %Z")
