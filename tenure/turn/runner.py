"""Runs attempts on the agent's event loop, and keeps track of the effects that outlive them."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Collection
from contextvars import copy_context
from pathlib import Path
from random import Random
from typing import Any, get_args, get_origin

from tenure import logs
from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.errors import CannotStart, InvalidArgument
from tenure.kernel.events import Json, SessionKey
from tenure.kernel.model import Call
from tenure.kernel.transaction import AttemptSpec, Directive
from tenure.ports.runtime import Done, Executor
from tenure.turn.attempt import Attempt
from tenure.turn.environment import Environment
from tenure.turn.frames import BaseCall, current
from tenure.turn.hooks import LoopHooks
from tenure.turn.jobs import Threads
from tenure.turn.port import Agent, Agents, HostPort, Observe
from tenure.turn.turn import ToolProvider, Turn
from tenure.values import exceptions, hints
from tenure.values.returns import Returns, returns_for


class Runner(Environment):
    """Starts attempts and directs them, for the host. Make it on the agents' event loop."""

    def __init__(
        self,
        host: HostPort,
        agents: Agents,
        threads: Executor,
        randomness: Random,
        now: Callable[[], float],
        cancel_timeout: float,
        max_active: int,
        observe: Observe | None = None,
        after_claim: Callable[[BaseCall], None] | None = None,
        toolbox: Callable[[], ToolProvider] | None = None,
        app_version: str | None = None,
        process_folder: Path | None = None,
    ) -> None:
        pool = Threads(threads, max_active)
        super().__init__(
            host,
            agents,
            pool,
            randomness,
            now,
            cancel_timeout,
            observe,
            after_claim,
            app_version,
            process_folder,
        )
        self.toolbox = toolbox
        """Gives what `Turn.tool` calls."""
        self.input_types = {
            name: kind for name, agent in agents.items() if (kind := _input_type(name, agent))
        }
        self.typed_agents: Collection[str] = self.input_types.keys()
        self._hooks: LoopHooks | None = None
        self._listening: dict[SessionKey, Attempt] = {}
        """The attempts that their sessions can still direct. Only the host's thread uses it."""
        self._latest: dict[SessionKey, Attempt] = {}
        """Each session's last attempt to start, for as long as its task runs."""
        self._context = copy_context()
        self._context.run(current.set, None)
        self._tasks: dict[asyncio.Future[None], Attempt] = {}
        self._closed = False

    # ---- From the host, on any one thread at a time ----

    def start(self, spec: AttemptSpec, lease: int | None) -> None:
        """Starts an attempt. With a `lease`, it checks that this holds before it runs a call."""
        attempt = self._listening[spec.key] = Attempt(self, spec, lease)
        self.bridge.call(self._launch, attempt)

    def direct(self, key: SessionKey, directive: Directive) -> None:
        self._listening[key].direct(directive)

    def changed(self, key: SessionKey, call: Call) -> None:
        """Gives the session's attempt the new record of one of its calls."""
        self.bridge.call(self._listening[key].changed, call)

    def forget(self, key: SessionKey) -> None:
        """Lets go of the session's attempt, which gets no more directives."""
        del self._listening[key]

    def check_input(self, agent: str, content: Json, done: Done) -> None:
        def misfit() -> str | None:
            try:
                self.input_types[agent].read_given(content, "The content")
            except InvalidArgument as refusal:
                return refusal.message
            except Exception as error:  # A validator may raise anything.
                return f"The content does not fit ({exceptions.describe(error):.300})."
            return None

        self.threads.submit(misfit, done)

    def attempt_of(self, key: SessionKey) -> Attempt:
        return self._listening[key]

    def stack(self, key: SessionKey, done: Done) -> None:
        done(self.stack_of(key), None)

    def stack_of(self, key: SessionKey) -> list[str]:
        """Where the session's agent code is just now, as the lines of a traceback."""
        from tenure.turn.stacks import stack_of

        attempt = self._latest.get(key)
        return stack_of(attempt) if attempt else []

    # ---- On the agent's loop ----

    @property
    def hooks(self) -> LoopHooks:
        """Installed by the first turn, so that a host that runs none leaves the loop as it is."""
        self._hooks = self._hooks or LoopHooks.install(self.loop)
        return self._hooks

    async def drain(self, seconds: float) -> None:
        """Lets effects finish and fenced agents unwind. An effect that is too slow is cut off."""
        deadline = self.now() + seconds
        while (runs := list(self.runs)) and (left := deadline - self.now()) > 0:
            await asyncio.wait([run.task for run in runs], timeout=left)
        for run in runs:
            run.cut("The runtime stopped before it ended.")
        for run in runs:
            either = [run.task, run.reported_cut]
            timeout = max(0, deadline + 0.5 - self.now())
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if rest := [*self._tasks, *self.threads.pending]:
            left = min(deadline - self.now(), self.cancel_timeout)
            await asyncio.wait(rest, timeout=max(0, left))

    async def close(self) -> bool:
        """Cancels what is left, and says whether every effect had ended."""
        if self._announcer:
            self._announcer.cancel()
        runs, self._closed = list(self.runs), True
        tasks: list[asyncio.Future[Any]] = [*self._tasks, *(run.task for run in runs)]
        tasks += [run.work for run in runs if run.work]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=0.1)
        for run in runs:
            run.end_processes()
        if self.ending:
            await asyncio.wait(self.ending)
        if self._hooks:
            self._hooks.uninstall()
        return not runs

    def _launch(self, attempt: Attempt) -> None:
        key = attempt.spec.key
        attempt.begin()
        if self._closed:
            return
        running = attempt.run(Turn(attempt, self.toolbox), self._latest.get(key))
        self._latest[key] = attempt
        task = attempt.task = self.hooks.start(running, self._context.copy())
        self._tasks[task] = attempt
        self.hooks.when_done(task, self._finished)

    def _finished(self, task: asyncio.Future[None]) -> None:
        attempt = self._tasks.pop(task)
        spec = attempt.spec
        if self._latest.get(spec.key) is attempt:
            del self._latest[spec.key]
        attempt.release()
        if self._closed:
            return
        if task.cancelled():
            attempt.channel.tell(c.Suspend(spec.attempt, "died"))
        elif error := task.exception():
            cause, trace = exceptions.describe(error), exceptions.trace(error)
            failed = e.TurnEnded(outcome="failed", error=cause, traceback=trace)
            attempt.channel.tell(c.End(spec.attempt, failed))
            logs.error("attempt.crashed", error=cause, traceback=trace)


def _input_type(name: str, agent: Agent) -> Returns | None:
    """The `T` of an agent whose parameter is annotated with `Turn[T]`."""
    written, module = hints.turn_annotation(agent)
    if written is None or written is Turn:
        return None
    # Either name may have been imported only for type checkers.
    annotation = hints.resolve(written, module, Turn=Turn, tenure=sys.modules["tenure"])
    if annotation is Any and "Turn[" in str(written):
        raise CannotStart(
            f"The input type of agent {name!r} cannot be found: {written}.",
            "Define or import that type at the top of the agent's module.",
        )
    if get_origin(annotation) is not Turn or get_args(annotation)[0] in (Any, object):
        return None
    try:
        return returns_for(get_args(annotation)[0])
    except InvalidArgument as error:
        raise CannotStart(f"Agent {name!r}: {error.message}", error.suggestion) from None
