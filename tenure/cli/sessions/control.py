"""Commands that talk to one session."""

from __future__ import annotations

import sys
from typing import Any

import click

from tenure.api.local import LocalService
from tenure.api.runtime import Runtime
from tenure.api.session import Session
from tenure.cli.options import amounts, json_value, one_of, with_runtime
from tenure.cli.output import echo, json_option, print_json, say, wants_json
from tenure.cli.sessions.retries import retry_failed
from tenure.kernel.errors import ERROR_BY_CODE, Code
from tenure.kernel.results import Admission, Outcome, Policy, Receipt
from tenure.protocol import frames

_session = click.argument("session_id", metavar="SESSION")
_input_id = click.option("--input-id", metavar="ID", help="With it, sending again is safe.")
_wait = click.option("--wait", is_flag=True, help="Wait for the turn, and print its output.")
data_option = click.option(
    "--data", is_flag=True, help="TEXT is JSON, to be sent as the value that it spells."
)


def content_of(text: str, data: bool) -> object:
    """The input that TEXT and `--data` stand for. With - as TEXT, it is read from stdin."""
    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig", "replace").rstrip("\r\n")
    return frames.parse(text.encode(errors="replace")) if data else text


@click.command()
@_session
@click.argument("text")
@_input_id
@click.option("--policy", type=one_of(Policy), help="If busy.")
@click.option("--agent", help="The agent of a new session.")
@click.option("--delay", type=click.FloatRange(0), metavar="SECONDS", help="Run it later.")
@click.option("--priority", type=int, default=0, help="Higher goes first for a slot or a limit.")
@data_option
@_wait
@json_option
@with_runtime
async def send(
    runtime: Runtime,
    session_id: str,
    text: str,
    agent: str | None,
    data: bool,
    wait: bool,
    **options: Any,
) -> None:
    """Send an input to a session. With - as TEXT, it is read from stdin."""
    content = content_of(text, data)
    session = runtime.session(session_id, agent=agent)
    await _report(runtime, session, await session.send(content, **options), wait)


@click.command()
@_session
@click.argument("text")
@_input_id
@_wait
@json_option
@with_runtime
async def steer(
    runtime: Runtime, session_id: str, text: str, input_id: str | None, wait: bool
) -> None:
    """Send text that the running turn may read."""
    session = runtime.session(session_id)
    await _report(runtime, session, await session.steer(text, input_id=input_id), wait)


@click.command()
@_session
@click.argument("name")
@click.argument("value", required=False, callback=json_value)
@click.option("--id", metavar="ID", help="With it, sending again is safe.")
@click.option("--agent", help="The agent of a new session.")
@json_option
@with_runtime
async def signal(
    runtime: Runtime, session_id: str, name: str, value: Any, id: str | None, agent: str | None
) -> None:
    """Send a signal to a session. VALUE is JSON. Put -- before a negative number."""
    await runtime.session(session_id, agent=agent).signal(name, value, id=id)
    say(f"Sent {name!r} to session {session_id!r}.", {"session_id": session_id, "name": name})


@click.command()
@click.argument("session_ids", metavar="[SESSION]...", nargs=-1)
@click.option("--failed", is_flag=True, help="Retry every FAILED session, or those of SESSION.")
@click.option("--agent", help="With --failed: only those of this agent.")
@click.option("--prefix", default="", help="With --failed: only those whose id starts so.")
@_wait
@json_option
@with_runtime
async def retry(
    runtime: Runtime,
    session_ids: tuple[str, ...],
    failed: bool,
    agent: str | None,
    prefix: str,
    wait: bool,
) -> None:
    """Run a failed turn again, less what it had finished."""
    if failed:
        return await retry_failed(runtime, session_ids, agent, prefix, wait=wait)
    if len(session_ids) != 1 or agent or prefix:
        raise click.UsageError("Give one SESSION, or --failed for many.")
    session = runtime.session(session_ids[0])
    return await _report(runtime, session, await session.retry(), wait)


@click.command()
@_session
@click.option("--reason", help="Why. The log keeps it, with your user name.")
@json_option
@with_runtime
async def fail(runtime: Runtime, session_id: str, reason: str | None) -> None:
    """End a held turn as failed. It can still be retried."""
    await runtime.session(session_id).fail(reason)
    say(f"Failed the held turn of {session_id}.", {"failed": session_id})


@click.command()
@_session
@click.argument("input_id")
@json_option
@with_runtime
async def withdraw(runtime: Runtime, session_id: str, input_id: str) -> None:
    """Drop an input that is still waiting."""
    await runtime.session(session_id).withdraw(input_id)
    say(f"Withdrew {input_id}.", {"withdrawn": input_id})


@click.command()
@_session
@json_option
@with_runtime
async def interrupt(runtime: Runtime, session_id: str) -> None:
    """Cancel the running turn. Waiting inputs stay."""
    was = await runtime.session(session_id).interrupt()
    say("Interrupted the turn." if was else "No turn was running.", {"interrupted": was})


def _state_command(name: str, help: str) -> click.Command:
    """A command that calls the session's method `name`, and prints the state that follows."""

    @click.command(name, help=help)
    @_session
    @json_option
    @with_runtime
    async def command(runtime: Runtime, session_id: str) -> None:
        await getattr(session := runtime.session(session_id), name)()
        id, state = session.id, (await session.snapshot()).state
        say(f"Session {id} is {state}.", {"session_id": id, "state": state})

    return command


pause = _state_command("pause", "Hold a session at its next recorded call.")
resume = _state_command("resume", "Let a paused session go on.")
close = _state_command("close", "End a session for good. Its log stays.")


@click.command()
@_session
@json_option
@with_runtime
async def archive(runtime: Runtime, session_id: str) -> None:
    """Hide a completed session from listings."""
    await runtime.session(session_id).archive()
    say(f"Archived {session_id}.", {"archived": session_id})


@click.command()
@_session
@click.argument("new_id", required=False)
@click.option("--after-turn", type=click.IntRange(0), metavar="N", help="[default: the last]")
@json_option
@with_runtime
async def fork(
    runtime: Runtime, session_id: str, new_id: str | None, after_turn: int | None
) -> None:
    """Start a new session from another's state and history."""
    new = await runtime.session(session_id).fork(new_id, after_turn=after_turn)
    say(f"Forked {session_id} as {new.id}.", {"session_id": new.id})


@click.command("top-up")
@_session
@click.argument("amounts", metavar="NAME=AMOUNT...", nargs=-1, required=True, callback=amounts)
@json_option
@with_runtime
async def top_up(runtime: Runtime, session_id: str, amounts: dict[str, float]) -> None:
    """Add to a session's budget."""
    await (session := runtime.session(session_id)).top_up(**amounts)
    now = await session.snapshot()
    budget = ", ".join(f"{name}={amount}" for name, amount in (now.budget or {}).items())
    say(
        f"Session {session_id} is {now.state}, with a budget of {budget}.",
        {"session_id": session_id, "state": now.state, "budget": now.budget},
    )


async def _report(runtime: Runtime, session: Session, receipt: Receipt, wait: bool) -> None:
    if receipt.status is Admission.REJECTED:
        if wants_json():
            print_json(receipt)
        refusal = ERROR_BY_CODE[receipt.code or Code.CONFLICT]
        raise refusal(receipt.reason or "", receipt.suggestion or "")
    if isinstance(runtime.service, LocalService) and not runtime.service.parts.peers:
        click.echo("No host is serving this home. The input runs when one takes it up.", err=True)
    if not wait:
        place = f" at position {receipt.position}" if receipt.position else ""
        again = ", as it was before" if receipt.duplicate else ""
        say(f"Input {receipt.input_id} is {receipt.status}{place}{again}.", receipt)
        return
    result = await session.result(receipt.input_id)
    if wants_json():
        print_json({"input_id": receipt.input_id} | vars(result))
    elif result.outcome is not Outcome.SUCCEEDED:
        echo(f"The input {result.outcome}: {result.error}", err=True)
    elif isinstance(result.output, str):
        echo(result.output)
    elif result.output is not None:
        print_json(result.output)
    sys.exit(int(result.outcome is not Outcome.SUCCEEDED))
