"""Runs a managed or passthrough command from admission to its last descendant's end."""

import asyncio
import os
import socket
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from tenure.extensions.author import CHANNEL_VARIABLE
from tenure.extensions.outcomes import ToolFailed
from tenure.extensions.run import control
from tenure.extensions.run.capture import Capture, describe_exit
from tenure.extensions.run.job import Job
from tenure.extensions.run.lifecycle import Ending, wait_for_any
from tenure.extensions.run.pipe import Pipe
from tenure.extensions.run.process import Process, Spawner
from tenure.extensions.schemas import problem_with
from tenure.kernel.errors import TenureError, UnsupportedCapability

GRACE_SECONDS = 1.0
"""How long a child has to exit, after SIGTERM or after it has reported."""
IN_FLIGHT_SECONDS = 5.0
"""How long a cancel waits for an admitted action, whose cutting off would leave it uncertain."""


async def run(job: Job, spawner: Spawner) -> Ending:
    with ExitStack() as held:
        child = _Child(job, held)
        try:
            process = await child.start(spawner)
        except TenureError as error:
            return Ending("not_done", error=error)
        try:
            await child.supervise(process)
        finally:
            process.kill()
            await asyncio.shield(process.ended)
            await child.drain_channel()
    return replace(child.ending(process), exit_code=process.status, survivors=process.survivors)


class _Child:
    """The process of one job, with its streams and its channel."""

    def __init__(self, job: Job, held: ExitStack) -> None:
        self._job, self._held = job, held
        self._captures: dict[int, Capture] = {}
        self._converse: Callable[[], Coroutine[Any, Any, None]] | None = None
        """Serves its channel. A passthrough command has none."""
        self._conversing: asyncio.Task[None] | None = None
        self._stopped_by: ToolFailed | None = None

    async def start(self, spawner: Spawner) -> Process:
        job, command = self._job, self._job.command
        job.state.enter("Starting")
        argv, variables = job.argv(), job.variables()
        with ExitStack() as until_spawned:
            try:
                streams = self._streams(until_spawned)
                if command.mode != "passthrough":
                    theirs = await self._open_channel(until_spawned)
            except OSError as error:
                raise UnsupportedCapability(
                    f"{job.state.command} can have no private channel, so it was not run: {error}.",
                    "Raise the limit on open files (`ulimit -n`).",
                ) from None
            is_managed, has_resource = command.mode == "managed", command.resource is not None
            if is_managed:
                variables[CHANNEL_VARIABLE] = "3"
                streams.append(theirs)
            asks_again = is_managed and has_resource
            access = await job.state.unless_stopped(
                job.admit(with_credential=has_resource and not is_managed, is_last=not asks_again)
            )
            variables |= job.access_variables(access)
            job.began = command.mode == "passthrough"
            return await spawner.spawn(
                argv,
                env=variables,
                cwd=job.sandbox.cwd,
                streams=streams,
                command=job.state.command,
                uses=[path.name for path in (job.release, job.environment) if path],
                sandbox=job.sandbox,
            )

    async def supervise(self, process: Process) -> None:
        """Returns once the child has exited, or has had all the time that it is going to get."""
        job, state = self._job, self._job.state
        state.process = process
        over: list[asyncio.Future[Any]] = [process.ended]
        if self._converse:
            self._conversing = asyncio.create_task(self._converse())
            over.append(job.reported)
        else:
            state.enter("Running")
        await wait_for_any([*over, state.stopping, *filter(None, [self._conversing])])
        state.enter("Finishing")
        if state.stopping.done() and not process.ended.done():
            self._stopped_by = state.stopping.result()
            if job.began and job.command.resource and self._stopped_by.outcome == "cancelled":
                time_left = state.deadline - asyncio.get_running_loop().time()
                await wait_for_any(over, min(IN_FLIGHT_SECONDS, time_left))
            process.terminate()
        await wait_for_any([process.ended], GRACE_SECONDS)

    async def drain_channel(self) -> None:
        """Reads what the child wrote before it died, which still counts."""
        if self._conversing:
            await wait_for_any([self._conversing], GRACE_SECONDS)
            self._conversing.cancel()
            await asyncio.wait([self._conversing])

    def ending(self, process: Process) -> Ending:
        """How the run ended, from the child's report, its exit and any reason to stop it."""
        job, state = self._job, self._job.state
        stopped, status = self._stopped_by, process.status
        if self._converse and state.stopping.done():
            stopped = state.stopping.result()
        if process.start_error:
            return Ending("not_done", error=self._crash(f"could not start: {process.start_error}"))
        if job.reported.done():
            reported = job.reported.result()
            if reported.error:
                return replace(reported, error=stopped or reported.error)
            if job.command.output and (problem := problem_with(reported.value, job.command.output)):
                return job.failure(self._crash(f"gave a wrong result: {problem}"), reported=True)
            return reported  # even if cancelled meanwhile: the work is known to be done
        if process.breach:
            return job.failure(self._crash(f"was stopped by its sandbox: {process.breach}"))
        if self._converse or stopped or status is None or status < 0:
            return job.failure(stopped or self._crash(f"{describe_exit(status)} without a result"))
        if status:
            message = f"{state.command} {describe_exit(status)}.{self._stderr_tail()}"
            return job.failure(ToolFailed(message), reported=True)
        return Ending("ended", self._printed())

    def _streams(self, until_spawned: ExitStack) -> list[int]:
        """The child's stdin, stdout and stderr. Only a passthrough command is lent a terminal."""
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
        """Returns the child's end of it."""
        ours, theirs = socket.socketpair()
        until_spawned.enter_context(theirs)
        pipe = await Pipe.over(ours)
        self._held.callback(pipe.abort)
        self._converse = partial(control.converse, self._job, pipe)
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
        message = f"{self._job.state.command} {what}.{self._stderr_tail()}"
        return ToolFailed(message, outcome="execution_failed")

    def _stderr_tail(self) -> str:
        text = self._job.redacted(self._captures[2].text).strip() if self._captures else ""
        return text and f" It printed: {text[-1000:]}"
