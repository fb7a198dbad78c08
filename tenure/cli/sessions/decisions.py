"""`tenure pending`, `approve`, `deny`, `answer` and `resolve`: what waits for a person."""

from __future__ import annotations

from typing import Any

import click

from tenure.api.runtime import Runtime
from tenure.api.session import Session
from tenure.cli.blockers import RUNS_AGAIN, address_flags
from tenure.cli.describe import ago, print_lines, question_lines
from tenure.cli.options import json_value, one_of, with_runtime
from tenure.cli.output import json_option, print_json, say, wants_json
from tenure.kernel.errors import NotFound
from tenure.kernel.results import Answered
from tenure.values import answers

_target = click.argument("target", nargs=-1, required=True, metavar="[SESSION] ID")
_reason = click.option("--reason", help="Why. The log keeps it, with your user name.")


@click.command()
@click.argument("session", required=False)
@click.option("--limit", type=click.IntRange(1), help="List no more than this many.")
@json_option
@with_runtime
async def pending(runtime: Runtime, session: str | None, limit: int | None) -> None:
    """List open approvals, questions and uncertain effects, oldest first."""
    if session is None:
        items = await runtime.pending(limit=limit)
    else:
        items = (await runtime.session(session).snapshot()).pending[:limit]
    if wants_json():
        print_json(items)
    elif items:
        flags = address_flags()
        for item in items:
            print_lines(question_lines(item, flags))
            click.echo()
    else:
        click.echo("Nothing is waiting for a person.")


@click.command()
@_target
@_reason
@click.option(
    "--arguments",
    callback=json_value,
    metavar="JSON",
    help="Changed arguments, if the request is editable.",
)
@json_option
@with_runtime
async def approve(runtime: Runtime, target: tuple[str, ...], **answer: Any) -> None:
    """Grant an approval."""
    session, id = await _find(runtime, target)
    _report(session, id, await session.approve(id, **answer))


@click.command()
@_target
@_reason
@json_option
@with_runtime
async def deny(runtime: Runtime, target: tuple[str, ...], reason: str | None) -> None:
    """Refuse an approval."""
    session, id = await _find(runtime, target)
    _report(session, id, await session.deny(id, reason=reason))


@click.command()
@_target
@click.argument("text", metavar="ANSWER")
@json_option
@with_runtime
async def answer(runtime: Runtime, target: tuple[str, ...], text: str) -> None:
    """Answer a question: with text, yes or no, a number or JSON, as its schema says.

    Put -- before an answer that begins with a dash.
    """
    session, id = await _find(runtime, target)
    asked = (await session.snapshot()).pending
    schema = next((each.schema for each in asked if each.id == id), None)
    _report(session, id, await session.answer(id, answers.from_text(text, schema or {})))


@click.command()
@_target
@click.argument("verdict", type=one_of(["done", "retry", "fail"]))
@click.option(
    "--result",
    callback=json_value,
    metavar="JSON",
    help="With done: what the effect would have returned.",
)
@_reason
@json_option
@with_runtime
async def resolve(runtime: Runtime, target: tuple[str, ...], **answer: Any) -> None:
    """Say what became of an uncertain effect.

    \b
    done   It took place. The turn goes on with --result.
    retry  It did not take place. It runs again, unless its turn is over.
    fail   The agent gets EffectFailed.
    """
    session, id = await _find(runtime, target)
    _report(session, id, await session.resolve(id, **answer))


async def _find(runtime: Runtime, target: tuple[str, ...]) -> tuple[Session, str]:
    *named, id = target
    if len(named) > 1:
        raise click.UsageError("Give an id, or a session and an id.")
    sessions = named or [item.session_id for item in await runtime.pending() if item.id == id]
    if not sessions:
        raise NotFound(
            f"Nothing that waits for a person has the id {id!r}.",
            "It may have been answered already. `tenure pending` lists the open ones.",
        )
    return runtime.session(sessions[0]), id


def _report(session: Session, id: str, answered: Answered | None) -> None:
    what = f"{id} of session {session.id!r}"
    if answered is None:  # A host of release 0.1.0 does not say.
        return say(f"Answered {what}.", {"id": id, "session_id": session.id})
    if answered.counted:
        sentence = f"Recorded {what} as {answered.verdict}."
    else:
        sentence = f"Nothing was recorded: {what} was already {answered}, {ago(answered.at)}."
    if answered.runs_again not in (None, "yes"):
        sentence += f" The effect {RUNS_AGAIN[answered.runs_again]}."
    about = {"answer": answered.verdict, "counted": answered.counted, "by": answered.by}
    return say(sentence, {"id": id, "session_id": session.id} | about)
