"""Runs attempts on the agent's event loop, and keeps track of the effects that outlive them."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any

from tenure import logs
from tenure.actors.bridge import Reply, bridge_to
from tenure.actors.directory import Ask, ignore
from tenure.actors.scope.attempt import Attempt
from tenure.actors.scope.calls import OpenCall
from tenure.actors.scope.effects import EffectRun
from tenure.actors.scope.turn import Turn
from tenure.actors.wiring import Agents
from tenure.kernel import commands as c
from tenure.kernel.change import Plan
from tenure.kernel.events import Origin, SessionKey
from tenure.values import exceptions

if TYPE_CHECKING:
    from tenure.actors.cluster.roster import Roster
    from tenure.actors.system import System
    from tenure.extensions.dispatcher import Toolbox

ANNOUNCE_STEPS_AFTER = 0.02
"""A step's start is written only if it lasts. Replay has no need of it, but operators do."""

_AGENT = Origin("agent")
_UNOBSERVED = nullcontext()


class Runner:
    def __init__(self, system: System, agents: Agents) -> None:
        self.system, self.agents, self.limits = system, agents, system.limits
        self.threads, self.randomness = system.ports.threads, system.ports.randomness
        self.now = system.ports.scheduler.monotonic
        self.loop = asyncio.get_running_loop()
        self.roster: Roster | None = system.peers.roster if system.peers else None
        self.thread = threading.get_ident()
        self.bridge = bridge_to(self.loop)
        self.observe: Callable[[str, str, Plan], AbstractContextManager[object]]
        self.observe = lambda kind, name, plan: _UNOBSERVED
        """Wraps the user's code for each turn, step and effect, as a tracer needs to."""
        self.toolbox: Callable[[], Toolbox] | None = None
        """Gives what `Turn.tool` calls."""
        self.attempts: dict[SessionKey, Attempt] = {}
        self.fresh_steps: dict[OpenCall, None] = {}
        self._announcer: asyncio.TimerHandle | None = None
        self._context = copy_context()
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._runs: dict[SessionKey, dict[str, EffectRun]] = {}
        self._runs_lock = threading.Lock()
        self._soon, self._ask = system.ports.scheduler.soon, system.directory.ask

    @property
    def contended(self) -> bool:
        return self.system.slots.contended

    # ---- From sessions, on the scheduler ----

    def start(self, plan: Plan) -> Attempt:
        attempt = Attempt(self, plan)
        self.bridge.call(self._launch, attempt)
        return attempt

    def live_runs(self, key: SessionKey) -> frozenset[str]:
        with self._runs_lock:
            return frozenset(self._runs.get(key, ()))

    # ---- On the agent's loop ----

    def ask(self, plan: Plan, command: c.Command) -> asyncio.Future[Any]:
        reply = Reply(self.bridge)
        self._soon(self._ask, plan.key, Ask(command, _AGENT, root=plan.root), reply)
        return reply.future

    def tell(self, plan: Plan, command: c.Command) -> None:
        self._soon(self._ask, plan.key, Ask(command, _AGENT, root=plan.root), ignore)

    def step_began(self, call: OpenCall) -> None:
        self.fresh_steps[call] = None
        if self._announcer is None:
            self._announcer = self.loop.call_later(ANNOUNCE_STEPS_AFTER, self._announce_steps)

    def run_began(self, run: EffectRun) -> None:
        with self._runs_lock:
            self._runs.setdefault(run.key, {})[run.id] = run

    def run_ended(self, run: EffectRun) -> None:
        with self._runs_lock:
            self._runs[run.key].pop(run.id, None)
            if not self._runs[run.key]:
                del self._runs[run.key]

    async def drain(self, seconds: float) -> None:
        """Lets effects finish and fenced agents unwind. An effect that is too slow is cut off."""
        deadline = self.now() + seconds
        while (runs := self._all_runs()) and (left := deadline - self.now()) > 0:
            await asyncio.wait([run.task for run in runs], timeout=left)
        for run in runs:
            run.cut("The runtime stopped before it ended.")
        for run in runs:
            either = [run.task, run.reported_cut]
            timeout = max(0, deadline + 0.5 - self.now())
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if self._tasks:
            left = min(deadline - self.now(), self.limits.cancel_timeout)
            await asyncio.wait(self._tasks, timeout=max(0, left))

    async def close(self) -> bool:
        """Cancels what is left, and says whether every effect had ended."""
        if self._announcer:
            self._announcer.cancel()
        runs = self._all_runs()
        tasks: list[asyncio.Task[Any]] = [*self._tasks, *(run.task for run in runs)]
        tasks += [run.work for run in runs if run.work]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=0.1)
        return not runs

    def _all_runs(self) -> list[EffectRun]:
        return [run for runs in self._runs.values() for run in runs.values()]

    def _launch(self, attempt: Attempt) -> None:
        key = attempt.plan.key
        running = attempt.run(Turn(attempt), self.attempts.get(key))
        self.attempts[key] = attempt
        task = attempt.task = self.loop.create_task(running, context=self._context.copy())
        self._tasks[task] = None
        task.add_done_callback(partial(self._finished, attempt))

    def _finished(self, attempt: Attempt, task: asyncio.Task[None]) -> None:
        plan = attempt.plan
        del self._tasks[task]
        attempt.root = None  # The last cycle, so that the turn's memory goes without a collection.
        if self.attempts.get(plan.key) is attempt:
            del self.attempts[plan.key]
        if self.system.stopped:
            return
        if task.cancelled():
            self.tell(plan, c.Suspend(plan.attempt, "died", []))
        elif error := task.exception():
            failure = {"error": exceptions.describe(error), "traceback": exceptions.trace(error)}
            self.tell(plan, c.End(plan.attempt, "failed", failure))
            logs.error("attempt.crashed", **failure)

    def _announce_steps(self) -> None:
        steps, self.fresh_steps, self._announcer = self.fresh_steps, {}, None
        for call in steps:
            plan = call.attempt.plan
            if not call.attempt.stopping:
                self.tell(plan, c.RecordStep(plan.attempt, call.about, None))
