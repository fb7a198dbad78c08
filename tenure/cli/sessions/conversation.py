"""`tenure history`, `update` and `rewind`: reading and editing a session's conversation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import click

from tenure.api.runtime import Runtime
from tenure.cli.options import json_value, one_of, with_runtime
from tenure.cli.output import echo, json_option, print_json, say, wants_json
from tenure.kernel.results import PastTurn, text_of

_session = click.argument("session_id", metavar="SESSION")


@click.command()
@_session
@click.option("--last", "-n", type=click.IntRange(0), metavar="N", help="Only so many turns.")
@click.option("--before", type=click.IntRange(0), metavar="TURN", help="Only earlier turns.")
@click.option("--calls", is_flag=True, help="Include each turn's recorded calls.")
@json_option
@with_runtime
async def history(
    runtime: Runtime, session_id: str, last: int | None, before: int | None, calls: bool
) -> None:
    """Print a session's finished turns, oldest first."""
    turns = await runtime.session(session_id).history(last, before=before, calls=calls)
    if wants_json():
        print_json(turns)
    else:
        echo("\n\n".join("\n".join(_lines(turn)) for turn in turns) or "There are no turns.")


@click.command()
@_session
@click.option("--title", help="An empty one removes the title.")
@click.option("--metadata", metavar="JSON", callback=json_value, help="It replaces the old.")
@json_option
@with_runtime
async def update(runtime: Runtime, session_id: str, title: str | None, metadata: object) -> None:
    """Change a session's title or metadata."""
    if title is None and metadata is None:
        raise click.UsageError("Give --title or --metadata.")
    await runtime.session(session_id).update(title=title, metadata=metadata)
    say(f"Updated {session_id}.", {"updated": session_id})


@click.command()
@_session
@click.argument("after_turn", type=click.IntRange(0))
@click.option(
    "--effects",
    type=one_of(["refuse", "keep"]),
    default="refuse",
    show_default=True,
    help="What to do if the later turns ran effects. With keep, the state stays as it is.",
)
@json_option
@with_runtime
async def rewind(
    runtime: Runtime, session_id: str, after_turn: int, effects: Literal["refuse", "keep"]
) -> None:
    """Take later turns out of the history, and put the state back."""
    await runtime.session(session_id).rewind(after_turn, effects=effects)
    where = f"the end of turn {after_turn}" if after_turn else "its start"
    say(f"Rewound {session_id} to {where}.", {"rewound": session_id, "after_turn": after_turn})


def _lines(turn: PastTurn) -> Iterator[str]:
    yield f"Turn {turn.number}: {turn.outcome}{', and was retried' if turn.retried else ''}"
    yield _labelled("Input", turn.text)
    for call in turn.calls:
        yield _labelled("Call", f"{call.kind} {call.name!r}: {call.status}")
    if turn.said or turn.output is not None:
        yield _labelled("Output", turn.said or text_of([turn.output]))
    if turn.error:
        yield _labelled("Error", turn.error)


def _labelled(label: str, text: str) -> str:
    """Every line is indented, so that no text can pass for the start of a turn."""
    return f"  {label:8}" + text.replace("\n", "\n" + " " * 10)
