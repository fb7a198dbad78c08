"""`tenure sessions`, `show` and `tail`: what sessions are doing, and what they have done."""

from __future__ import annotations

import shlex
from contextlib import aclosing

import click

from tenure.actors.transcript import Delta
from tenure.api.runtime import Runtime
from tenure.api.service import PAGE_MAX
from tenure.cli.blockers import address_flags
from tenure.cli.describe import ago, event_lines, print_lines, unfinished_by_version
from tenure.cli.options import one_of, with_runtime
from tenure.cli.output import echo, json_option, plain, print_json, print_table, wants_json
from tenure.cli.sessions.report import EVENTS_SHOWN, app_versions, envelope, load_report
from tenure.kernel.events import Event
from tenure.kernel.results import SessionInfo
from tenure.kernel.states import State

SESSIONS_SHOWN = 100


@click.command()
@click.option(
    "--state",
    type=one_of(State),
    metavar="STATE",
    help=f"Only those in this state: {', '.join(State)}.",
)
@click.option("--agent", help="Only those of this agent.")
@click.option("--prefix", default="", help="Only those whose id starts so.")
@click.option("--archived", is_flag=True, help="Include archived sessions.")
@click.option(
    "--after", default="", metavar="ID", help="Start after this id, to get the next page."
)
@click.option(
    "--limit",
    type=click.IntRange(1),
    help=f"The size of a page.  [default: {SESSIONS_SHOWN}; with --json, all]",
)
@json_option
@with_runtime
async def sessions(
    runtime: Runtime,
    state: str | None,
    agent: str | None,
    prefix: str,
    archived: bool,
    after: str,
    limit: int | None,
) -> None:
    """List sessions in order of id."""
    limit = limit or (None if wants_json() else SESSIONS_SHOWN)
    filtered = bool(state or agent or prefix or after)
    size = PAGE_MAX if agent or limit is None else limit + 1
    found: list[SessionInfo] = []
    after = max(after, _just_before(prefix))
    while limit is None or len(found) <= limit:
        page = await runtime.sessions(state=state, after=after, limit=size, archived=archived)
        found += [s for s in page if s.id.startswith(prefix) and agent in (None, s.agent)]
        if len(page) < size or (after := page[-1].id)[: len(prefix)] > prefix:
            break
    shown = found[:limit]
    if wants_json():
        print_json(shown)
    elif shown:
        print_table(
            ("SESSION", "STATE", "AGENT", "TURNS", "QUEUED", "PENDING", "VERSION", "UPDATED"),
            [
                (
                    s.id,
                    s.state,
                    s.agent,
                    s.turns,
                    s.queued,
                    s.pending,
                    s.app_version or "-",
                    ago(s.updated_at),
                )
                for s in shown
            ],
        )
    else:
        click.echo("No session matches." if filtered else "There are no sessions yet.")
    if not wants_json() and (versions := await app_versions(runtime)):
        echo(unfinished_by_version(versions), err=True)
    if len(found) > len(shown):
        echo(f"There are more: add --after={shlex.quote(shown[-1].id)}", err=True)


def _just_before(prefix: str) -> str:
    """An id that sorts just before all ids with this prefix, for a listing to start after."""
    last = ord(prefix[-1]) if prefix else 0
    return prefix[:-1] + chr(min(last - 1, 0xD7FF)) + "\U0010ffff" if last else prefix[:-1]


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
