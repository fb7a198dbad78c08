"""`tenure run`: hosts an agent behind a chat at a terminal, or a filter in a pipe."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import click

from tenure.actors.wiring import Observer
from tenure.api.runtime import Runtime
from tenure.api.service import Caller
from tenure.cli.blockers import address_flags
from tenure.cli.options import home_option, one_of, user_name
from tenure.cli.run.formats import JsonLines, TextLines
from tenure.cli.run.pipe import PipeRunner
from tenure.cli.signals import first_signal, started
from tenure.host.agent_names import own_agents
from tenure.host.endpoint import reachable
from tenure.host.gc_tuning import tune_gc
from tenure.host.host import Host
from tenure.host.opening import app_for, open_host
from tenure.host.settings import DESCRIPTIONS, Settings, load_settings
from tenure.kernel.errors import CannotStart
from tenure.kernel.events import ApprovalDeniedHeadless, Event, SessionKey
from tenure.kernel.results import Policy
from tenure.protocol.server.stdio import claim_streams
from tenure.values import checks

DEFAULT_SESSION = "main"

_Client: TypeAlias = Callable[[Runtime], Coroutine[Any, Any, int]]
_CLIENT_STOP_SECONDS = 2.0
_BY_SIGNAL = 128


@click.command()
@click.argument("app")
@click.option("--session", help=f"The session to talk to.  [default: {DEFAULT_SESSION}]")
@click.option("--agent", help="Which of APP's agents new sessions get.  [default: the first]")
@click.option(
    "--policy",
    type=one_of(Policy),
    help=f"{DESCRIPTIONS['policy']}  [default: {Settings.policy}]",
)
@click.option("--jsonl", is_flag=True, help="Read and print one JSON object a line.")
@home_option
def run(
    app: str,
    session: str | None,
    agent: str | None,
    policy: str | None,
    jsonl: bool,
    home: Path | None,
) -> None:
    """Chat with an agent, or pipe lines through it.

    APP is module:name or path/to/file.py:name. A piped run that was cut off goes on where it
    stopped when you give it the same input again.

    \b
    With --jsonl:
      in   {"session": "s1", "content": "Hello", "input_id": "m1", "policy": "queue"}
      out  {"session": "s1", "input_id": "m1", "outcome": "succeeded", "output": "Hi"}
    """
    chatting = not jsonl and os.isatty(0) and os.isatty(1)
    given = {"home": home, "policy": policy}

    def read_settings() -> Settings:
        return reachable(load_settings(given, approvals="ask" if chatting else "deny"))

    settings = read_settings()
    checks.optional_name(session, "A session's id")
    streams = None if chatting else claim_streams()
    piped = None

    def prepare(host: Host) -> _Client:
        nonlocal piped
        agents = own_agents(host.agent_names)
        names = [*agents, *host.aliases]
        if agent is not None and agent not in names:
            raise CannotStart(f"{app} has no agent {agent!r}.", f"It has: {', '.join(agents)}.")
        if not streams:
            from tenure.cli.run.chat import chat

            return partial(chat, session or DEFAULT_SESSION, agent, names)
        source, sink = streams
        format = JsonLines(session) if jsonl else TextLines(session or DEFAULT_SESSION, sink)
        piped = PipeRunner(format, source, sink, settings.home, agent, names, address_flags())
        return piped.run

    loaded, observers = app_for(app, settings), [] if chatting else [_denial_notice()]
    hosting = open_host(loaded, read_settings, takes_tool_calls=True, observers=observers)
    status = asyncio.run(_host(hosting, prepare))
    # Ctrl-C also ends the pipe's writer, which looks just like the end of the input.
    if piped and status < _BY_SIGNAL:
        piped.finish()
    sys.exit(status)


def _denial_notice() -> Observer:
    """Says so on the first approval that is denied, which an agent's output might never show."""
    told = False

    def notice(key: SessionKey, events: Sequence[Event]) -> None:
        nonlocal told
        if not told and any(event.type == ApprovalDeniedHeadless.TYPE for event in events):
            told = True
            click.echo(
                "tenure: approvals are denied, as there is no terminal to ask at. To keep them "
                "open for `tenure approve` instead, set TENURE_APPROVALS=ask.",
                err=True,
            )

    return Observer(on_commit=notice)


async def _host(
    hosting: AbstractAsyncContextManager[Host], prepare: Callable[[Host], _Client]
) -> int:
    tune_gc()
    signalled = first_signal()
    with suppress(asyncio.CancelledError):
        async with started(hosting, signalled) as host:
            status = await _run_client(host, prepare(host), signalled)
    return _BY_SIGNAL + signalled.result() if signalled.done() else status.result()


async def _run_client(
    host: Host, client: _Client, signalled: asyncio.Future[int]
) -> asyncio.Future[int]:
    """Runs the chat or pipe on its own thread, so that it and agents cannot block each other.

    Gives its exit status, which may never come if there was a signal.
    """
    loop, ended = asyncio.new_event_loop(), Future[int]()
    task = loop.create_task(client(host.runtime(Caller(name=user_name()))))
    threading.Thread(target=_run_loop, args=(task, ended), daemon=True).start()
    status = asyncio.wrap_future(ended)
    await asyncio.wait([status, signalled], return_when=asyncio.FIRST_COMPLETED)
    if signalled.done():
        loop.call_soon_threadsafe(task.cancel)
        await asyncio.wait([status], timeout=_CLIENT_STOP_SECONDS)
        if signalled.result() != signal.SIGHUP:
            click.echo(
                "Stopping once running effects end; Ctrl-C again stops at once.\n"
                "Unfinished turns go on at the next start.",
                err=True,
            )
    return status


def _run_loop(task: asyncio.Task[int], ended: Future[int]) -> None:
    try:
        ended.set_result(task.get_loop().run_until_complete(task))
    except asyncio.CancelledError:
        ended.set_result(1)
    except BaseException as error:
        ended.set_exception(error)
