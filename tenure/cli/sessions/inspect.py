"""`tenure show` and `tail`: what a session is doing, and what it has done."""

from __future__ import annotations

from contextlib import aclosing

import click

from tenure.actors.transcript import Delta
from tenure.api.runtime import Runtime
from tenure.cli.blockers import address_flags
from tenure.cli.describe import event_lines, print_lines
from tenure.cli.options import with_runtime
from tenure.cli.output import json_option, plain, print_json, wants_json
from tenure.cli.sessions.report import EVENTS_SHOWN, envelope, load_report
from tenure.kernel.events import Event


@click.command()
@click.argument("session")
@click.option(
    "--events",
    "last",
    type=click.IntRange(0),
    default=EVENTS_SHOWN,
    show_default=True,
    help="How many of the latest events the timeline covers.",
)
@json_option
@with_runtime
async def show(runtime: Runtime, session: str, last: int) -> None:
    """Say what a session is waiting for, and how it got there."""
    report = await load_report(runtime, session, last, with_versions=True)
    if wants_json():
        print_json(report.as_json())
    else:
        print_lines(report.lines(address_flags()))


@click.command()
@click.argument("session")
@click.option(
    "--after", type=click.IntRange(0), default=0, metavar="SEQ", help="Start after this event."
)
@click.option("--last", "-n", type=click.IntRange(0), help="Start this many events from the end.")
@click.option("--follow", "-f", is_flag=True, help="Go on with live events and text.")
@json_option
@with_runtime
async def tail(runtime: Runtime, session: str, after: int, last: int | None, follow: bool) -> None:
    """Print a session's events, one a line."""
    handle = runtime.session(session)
    tail_seq = (await handle.snapshot()).last_seq
    after = after if last is None else max(after, tail_seq - last)
    live_text = follow and not wants_json()
    mid_line = False
    async with aclosing(
        handle.watch(after) if live_text else handle.events(after, follow)
    ) as items:
        async for item in items:
            if isinstance(item, Delta):
                click.echo(plain(f"\n[said again]\n{item}" if item.discard else item), nl=False)
                mid_line = not item.endswith("\n")
            elif isinstance(item, Event) and wants_json():
                print_json(envelope(item))
            elif isinstance(item, Event):
                click.echo(nl=mid_line)
                mid_line = False
                print_lines(event_lines(item))
