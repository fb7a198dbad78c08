"""Runs a job's process from admission to the last descendant, and says how it ended."""

import asyncio
import importlib
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Protocol

from tenure.bridge import to_host_thread
from tenure.extensions.author import CHANNEL_VARIABLE
from tenure.extensions.outcomes import ToolFailed
from tenure.extensions.run.channel import MAX_MESSAGE_BYTES, Conversation
from tenure.extensions.run.job import Job
from tenure.extensions.run.lifecycle import Ending, first_of
from tenure.extensions.run.process import Exit, Process, Spawner
from tenure.extensions.run.streams import Capture
from tenure.extensions.schemas import problem_with
from tenure.kernel.errors import TenureError, UnsupportedCapability

GRACE_SECONDS = 1.0
"""How long a child has to exit, after SIGTERM or after it has reported."""
IN_FLIGHT_SECONDS = 5.0
"""How long a cancel waits for an admitted action, whose cutting off would leave it uncertain."""


class _Talk(Protocol):
    ending: asyncio.Future[Ending]

    async def hold(self) -> None: ...


_TalkMaker = Callable[[Job, asyncio.StreamReader, asyncio.StreamWriter], _Talk]


async def run(job: Job, spawner: Spawner) -> Ending:
    with ExitStack() as held:
        child = _Child(job, held)
        try:
            process = await child.start(spawner)
        except TenureError as error:
            return Ending("not_done", error=error)
        try:
            await child.attend(process)
        finally:
            process.kill()
            end = await asyncio.shield(process.ended)
            await child.hear_out()
    return replace(child.ending(end), exit_code=end.status, survivors=end.survivors)


class _Child:
    def __init__(self, job: Job, held: ExitStack) -> None:
        self._job, self._held = job, held
        self._captures: dict[int, Capture] = {}
        self._talk: _Talk | None = None
        self._talking: asyncio.Task[None] | None = None
        self._stopped_by: ToolFailed | None = None

    async def start(self, spawner: Spawner) -> Process:
        job, command = self._job, self._job.command
        job.life.enter("Starting")
        argv, variables = job.argv(), job.variables()
        with ExitStack() as until_spawned:
            try:
                streams = self._streams(until_spawned)
                if command.mode != "passthrough":
                    theirs = await self._open_channel(until_spawned)
            except OSError as error:
                raise UnsupportedCapability(
                    f"{job.life.command} can have no private channel, so it was not run: {error}.",
                    "Raise the limit on open files (`ulimit -n`).",
                ) from None
            if command.mode == "managed":
                variables[CHANNEL_VARIABLE] = "3"
                streams.append(theirs)
            elif command.mode == "mcp":
                streams[:2] = theirs, theirs
            is_managed, has_resource = command.mode == "managed", command.resource is not None
            asks_again = has_resource if is_managed else command.mode == "mcp"
            access = await job.life.unless_stopped(
                job.admit(with_credential=has_resource and not is_managed, is_last=not asks_again)
            )
            if access:
                variables["TENUREX_RESOURCE_URL"] = access.url
                if access.credential:
                    variables[command.credential_env or "TENUREX_CREDENTIAL"] = access.credential
            job.began = command.mode == "passthrough"
            return await spawner.spawn(
                argv,
                env=variables,
                cwd=job.caller.cwd or os.getcwd(),
                streams=streams,
                command=job.life.command,
                uses=[path.name for path in (job.release, job.environment) if path],
            )

    async def attend(self, process: Process) -> None:
        """Return once the child has exited, or has had all the time that it is going to get."""
        job, life = self._job, self._job.life
        life.process = process
        over: list[asyncio.Future[Any]] = [process.ended]
        if self._talk:
            self._talking = asyncio.create_task(self._talk.hold())
            over.append(self._talk.ending)
        else:
            life.enter("Running")
        await first_of([*over, life.stopping, *filter(None, [self._talking])])
        life.enter("Finishing")
        if life.stopping.done() and not process.ended.done():
            self._stopped_by = life.stopping.result()
            if job.began and job.command.resource and self._stopped_by.outcome == "cancelled":
                time_left = life.deadline - asyncio.get_running_loop().time()
                await first_of(over, min(IN_FLIGHT_SECONDS, time_left))
            process.terminate()
        await first_of([process.ended], GRACE_SECONDS)

    async def hear_out(self) -> None:
        """What the child wrote before it died still counts."""
        if self._talking:
            await first_of([self._talking], GRACE_SECONDS)
            self._talking.cancel()
            await asyncio.wait([self._talking])

    def ending(self, end: Exit) -> Ending:
        job, life = self._job, self._job.life
        stopped = self._stopped_by
        if self._talk and life.stopping.done():
            stopped = life.stopping.result()
        if end.start_error:
            return Ending("not_done", error=self._crash(f"could not start: {end.start_error}"))
        if self._talk and self._talk.ending.done():
            reported = self._talk.ending.result()
            if reported.error:
                return replace(reported, error=stopped or reported.error)
            if job.command.output and (problem := problem_with(reported.value, job.command.output)):
                return job.failure(self._crash(f"gave a wrong result: {problem}"), reported=True)
            return reported  # even if cancelled meanwhile: the work is known to be done
        if self._talk or stopped or end.status is None or end.status < 0:
            return job.failure(stopped or self._crash(f"{_fate(end.status)} without a result"))
        if end.status:
            message = f"{life.command} {_fate(end.status)}.{self._last_words()}"
            return job.failure(ToolFailed(message), reported=True)
        return Ending("ended", self._printed())

    def _streams(self, until_spawned: ExitStack) -> list[int]:
        """A terminal is lent only to a passthrough command. A managed one asks through Tenure."""
        job = self._job
        until_spawned.callback(os.close, nothing := os.open(os.devnull, os.O_RDONLY))
        if job.caller.streams:
            stdin, stdout, stderr = job.caller.streams
            keeps_terminal = job.command.mode != "passthrough" and os.isatty(stdin)
            return [nothing if keeps_terminal else stdin, stdout, stderr]
        for number in (1, 2):
            self._captures[number] = Capture()
            self._held.callback(self._captures[number].close)
        return [nothing, *(capture.descriptor for capture in self._captures.values())]

    async def _open_channel(self, until_spawned: ExitStack) -> int:
        maker: _TalkMaker = Conversation
        if self._job.command.mode == "mcp":  # The SDK takes a second to import.
            module = "tenure.extensions.run.mcp_client"
            maker = (await to_host_thread(importlib.import_module, module)).McpConversation
        ours, theirs = socket.socketpair()
        until_spawned.enter_context(theirs)
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=MAX_MESSAGE_BYTES)
        self._held.callback(writer.transport.abort)
        self._talk = maker(self._job, reader, writer)
        return theirs.fileno()

    def _printed(self) -> dict[str, Any]:
        if not self._captures:
            return {"exit_code": 0}
        stdout, stderr = self._captures.values()
        return {
            "exit_code": 0,
            "stdout": self._job.redacted(stdout.text),
            "stderr": self._job.redacted(stderr.text),
            "truncated": stdout.truncated or stderr.truncated,
        }

    def _crash(self, what: str) -> ToolFailed:
        message = f"{self._job.life.command} {what}.{self._last_words()}"
        return ToolFailed(message, outcome="execution_failed")

    def _last_words(self) -> str:
        text = self._job.redacted(self._captures[2].text).strip() if self._captures else ""
        return text and f" It printed: {text[-1000:]}"


def _fate(status: int | None) -> str:
    if status is None:
        return "lost its supervisor"
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"
