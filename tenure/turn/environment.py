"""What all the attempts on one event loop share."""

from __future__ import annotations

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from contextvars import Context, ContextVar
from pathlib import Path
from random import Random
from typing import Any, Protocol

from tenure.bridge import bridge_to
from tenure.turn.internals import Future, Task
from tenure.turn.jobs import Threads
from tenure.turn.port import Agents, AttemptId, HostPort, Observe
from tenure.values.returns import Returns

ANNOUNCE_STEPS_AFTER = 0.02
"""The start of a step that lasts this long is recorded, with the turn's next commit."""

_UNOBSERVED = nullcontext()

annotate_span: ContextVar[Callable[[dict[str, Any]], object]]
annotate_span = ContextVar("tenure_annotate_span", default=lambda attributes: None)
"""Adds attributes to the span of the call that is running. A tracer sets it."""


class _Scheduler(Protocol):
    """Schedules Tenure's own work on the agent's loop, where it counts as no turn's."""

    def start(self, coro: Coroutine[Any, Any, Any], context: Context | None = None) -> Task: ...
    def soon(self, callback: Callable[..., object], *args: object) -> asyncio.Handle: ...
    def later(self, delay: float, callback: Callable[[], object]) -> asyncio.TimerHandle: ...
    def when_done(self, future: Future, callback: Callable[[Future], object]) -> None: ...
    def when_quiet(self, attempt: Any, then: Callable[[], object]) -> None: ...


class _Step(Protocol):
    def announce(self) -> None: ...


class RunningEffect(Protocol):
    """One run of an effect, which may outlive the attempt that began it."""

    call: str
    sender: AttemptId
    task: Task
    work: Task | None
    threads: set[Future]
    reported_cut: Future

    @property
    def may_park(self) -> bool: ...
    def park(self) -> None: ...
    def note_cancel(self) -> None: ...
    def cut(self, reason: str) -> None: ...
    def end_processes(self) -> object: ...
    async def started(self) -> None: ...


class Environment(ABC):
    """The host, the agents, and the loop and threads that they run on. `Runner` completes it."""

    in_worker = False
    """The host is in another process, so what it has said may still be on its way."""

    is_dry = False
    """Replays are only checked here, and no step or effect may run."""

    def __init__(
        self,
        host: HostPort,
        agents: Agents,
        threads: Threads,
        randomness: Random,
        now: Callable[[], float],
        cancel_timeout: float,
        observe: Observe | None,
        after_claim: Callable[[Any], None] | None,
        app_version: str | None,
        process_folder: Path | None,
    ) -> None:
        self.host, self.agents, self.cancel_timeout = host, agents, cancel_timeout
        self.threads, self.randomness, self.now = threads, randomness, now
        self.loop, self.thread = asyncio.get_running_loop(), threading.get_ident()
        self.bridge = bridge_to(self.loop)
        self.observe: Observe = observe or (lambda kind, name, spec: _UNOBSERVED)
        """Wraps the user's code for each turn, step and effect, as a tracer needs to."""
        self.after_claim = after_claim
        self.input_types: dict[str, Returns] = {}
        """For each agent that is annotated with `Turn[T]`, that `T`."""
        self.app_version = app_version
        """The version of the code in `agents`."""
        self.process_folder = process_folder
        """Where the processes of running calls are noted, so that they are found after a crash."""
        self.ending: set[Future] = set()
        """The jobs that are ending the processes of cancelled calls."""
        self.runs: dict[RunningEffect, None] = {}
        self.fresh_steps: dict[_Step, None] = {}
        self._announcer: asyncio.TimerHandle | None = None

    @property
    @abstractmethod
    def hooks(self) -> _Scheduler: ...

    def step_began(self, call: _Step) -> None:
        self.fresh_steps[call] = None
        if self._announcer is None:
            self._announcer = self.hooks.later(ANNOUNCE_STEPS_AFTER, self._announce_steps)

    def _announce_steps(self) -> None:
        steps, self.fresh_steps, self._announcer = self.fresh_steps, {}, None
        for call in steps:
            call.announce()
