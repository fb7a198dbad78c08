"""`tenure sessions`: lists, searches and counts sessions."""

from __future__ import annotations

import json
import shlex
import time
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal

import click

from tenure.api.runtime import Runtime
from tenure.cli.describe import ago, unfinished_by_version
from tenure.cli.options import one_of, with_runtime
from tenure.cli.output import echo, json_option, print_json, print_table, say, wants_json
from tenure.cli.sessions.report import app_versions
from tenure.kernel.events import Payload
from tenure.kernel.results import SessionInfo
from tenure.kernel.states import HELD, QUARANTINED, State

SESSIONS_SHOWN = 100

_TITLE_SHOWN = 60
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _moment(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    with suppress(ValueError, OverflowError):
        if text[-1:] in _UNITS:
            return max(0.0, time.time() - float(text[:-1]) * _UNITS[text[-1]])
        return datetime.fromisoformat(text).timestamp()
    raise click.BadParameter(
        "Give an age such as 90m, 12h or 7d, or a time such as 2026-03-01T09:00."
    )


def _pairs(context: click.Context, option: click.Parameter, words: tuple[str, ...]) -> Payload:
    """Parses `KEY=TEXT`, or a JSON object for values that are not text."""
    found: Payload = {}
    for word in words:
        key, equals, value = word.partition("=")
        try:
            if not (equals or word.startswith("{")):
                raise ValueError(word)
            found |= json.loads(word) if word.startswith("{") else {key: value}
        except (ValueError, RecursionError):
            raise click.BadParameter("""Write it as user=ann, or as '{"user": 7}'.""") from None
    return found


@click.command()
@click.option(
    "--state",
    type=one_of([*State, HELD]),
    metavar="STATE",
    help=f"Only those in this state: {', '.join(State)}, or {HELD} for a held turn.",
)
@click.option("--agent", help="Only those of this agent.")
@click.option("--prefix", default="", help="Only those whose id starts so.")
@click.option(
    "--metadata",
    multiple=True,
    callback=_pairs,
    metavar="KEY=TEXT",
    help="Only those whose metadata has this, or all of a JSON object.",
)
@click.option("--text", help="Only those with these words in their inputs, outputs, title or id.")
@click.option("--since", callback=_moment, metavar="WHEN", help="As in 12h, or 2026-03-01T09:00.")
@click.option("--until", callback=_moment, metavar="WHEN", help="Only those updated before then.")
@click.option(
    "--outcome",
    type=one_of(["succeeded", "failed", "cancelled"]),
    help="Only those with a turn that ended so. --since and --until then apply to that turn.",
)
@click.option("--top-level", is_flag=True, help="Leave out the sessions of sub-agents.")
@click.option("--archived", is_flag=True, help="Include archived sessions.")
@click.option("--order", type=one_of(["id", "recent"]), default="id", show_default=True)
@click.option(
    "--after", default="", metavar="ID", help="Start after this id, to get the next page."
)
@click.option(
    "--limit",
    type=click.IntRange(1),
    help=f"The size of a page.  [default: {SESSIONS_SHOWN}; with --json, all]",
)
@click.option("--count", is_flag=True, help="Print only how many there are.")
@json_option
@with_runtime
async def sessions(
    runtime: Runtime,
    order: Literal["id", "recent"],
    after: str,
    limit: int | None,
    count: bool,
    **filters: Any,
) -> None:
    """List or search sessions."""
    if count:
        return say(str(total := await runtime.count_sessions(**filters)), {"count": total})
    limit = limit or (None if wants_json() else SESSIONS_SHOWN)
    found = await runtime.sessions(order=order, after=after, limit=limit and limit + 1, **filters)
    shown = found[:limit]
    if wants_json():
        print_json(shown)
    elif shown:
        _print(shown)
    else:
        filtered = after or any((filters | {"archived": False}).values())
        click.echo("No session matches." if filtered else "There are no sessions yet.")
    if not wants_json() and (versions := await app_versions(runtime)):
        echo(unfinished_by_version(versions), err=True)
    if len(found) > len(shown):
        echo(f"There are more: add --after={shlex.quote(shown[-1].id)}", err=True)
    return None


def _print(shown: list[SessionInfo]) -> None:
    headings = ["SESSION", "STATE", "AGENT", "TURNS", "QUEUED", "PENDING", "VERSION", "UPDATED"]
    rows: list[list[object]] = [
        [
            s.id,
            HELD if s.held else QUARANTINED if s.quarantined else s.state,
            s.agent,
            s.turns,
            s.queued,
            s.pending,
            s.app_version or "-",
            ago(s.updated_at),
        ]
        for s in shown
    ]
    if any(each.title for each in shown):
        headings.append("TITLE")
        for row, each in zip(rows, shown, strict=True):
            row.append((each.title or "")[:_TITLE_SHOWN])
    print_table(headings, rows)
