"""One run of the agent function: its tasks, its gate, its waits, and how it ends.

An attempt that is `stopping` can start and record nothing. That is the fence: it is raised before
the agent's tasks are cancelled, so code that runs while they unwind finds every call shut.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

from tenure.actors.scope.frames import Frame, current
from tenure.actors.scope.jobs import cancel_with_awaited, invoke
from tenure.actors.scope.record import Record
from tenure.actors.scope.voice import Voice
from tenure.kernel import commands as c
from tenure.kernel.change import Plan, Signal
from tenure.kernel.errors import Conflict
from tenure.kernel.events import Payload
from tenure.kernel.model import SPEND
from tenure.kernel.turns import CLOSED_REASON
from tenure.values import exceptions

if TYPE_CHECKING:
    from tenure.actors.scope.effects import EffectRun
    from tenure.actors.scope.runner import Runner
    from tenure.actors.scope.turn import Turn

RELEASE, CLAIMS = "release", "claims"
"""What a call can wait for, besides news of itself."""

PARK_AFTER = 1.0
"""Code between recorded calls cannot be seen, so a waiting turn gets this long to be quiet."""
DIVERGED_AFTER = 3.0
_FIRST_LOOK = 0.02


class Attempt:
    def __init__(self, runner: Runner, plan: Plan) -> None:
        self.runner, self.plan = runner, plan
        self.record = Record(plan.calls)
        self.voice = Voice(runner.system.feed, plan)
        self.root: Frame | None = Frame(self, plan.root, plan.agent, None)
        self.active: dict[Frame, None] = {}
        self.threads: set[asyncio.Future[Any]] = set()
        self.effects: dict[EffectRun, None] = {}
        self.task: asyncio.Task[None] | None = None
        self.deadline = 0.0
        self.metered_at = runner.now()
        self.serial = 0
        self._lapses = runner.roster.lapses if runner.roster else 0
        self.interrupted: asyncio.Future[None] | None = None
        # Set by `signal`, from the scheduler, so that they hold even while the loop is blocked.
        self.stopping = self.shut = False
        self._held = self._draining = self._cancelled = self._fenced = False
        self._in_agent = self._unwound = False
        self._ending: tuple[str, Payload] | None = None
        self._changed: set[str] = set()
        self._waiters: dict[str, list[asyncio.Future[None]]] = {}
        self._watch: asyncio.TimerHandle | None = None

    # ---- From the session, on the scheduler ----

    def signal(self, signal: Signal) -> None:
        verb = signal.verb
        if verb in ("hold", "release"):
            self._held = verb == "hold"
        self._draining |= verb == "drain"
        overdue = verb == "fence" and self._cancelled
        self._cancelled |= verb == "cancel"
        self._fenced |= verb == "fence"
        if self._cancelled or self._fenced:
            self._raise_fence()
        self.shut = self.stopping or self._held or self._draining
        self.runner.bridge.call(self._react, signal, overdue)

    # ---- On the agent's loop ----

    def _react(self, signal: Signal, overdue: bool) -> None:
        if signal.verb == "changed":
            self.notify(signal.call)
        elif signal.verb in ("release", "drain"):
            self.notify(RELEASE)
        elif self.stopping:
            self._unwind()
        if self.interrupted:
            self.interruption()
        if overdue:
            self._cut_effects()

    async def run(self, turn: Turn, before: Attempt | None) -> None:
        if before and before.task:
            # Fenced code may overlap this attempt, but only once it has had its time to unwind.
            await asyncio.wait([before.task], timeout=max(0, before.deadline - self.runner.now()))
        del before
        died = False
        if not self.stopping:
            current.set(self.root)
            self.voice.begin()
            died = await self._call_agent(turn)
            current.set(None)
        self._raise_fence()
        if self.active or self.effects or self.threads:
            self._unwind()
            await self._settle()
        if self._fenced:
            return None
        self.charge_time()
        if died:
            return self.runner.tell(self.plan, c.Suspend(self.plan.attempt, "died", []))
        outcome, details = self._ending or ("cancelled", {})
        return self.runner.tell(self.plan, c.End(self.plan.attempt, outcome, details))

    async def _call_agent(self, turn: Turn) -> bool:
        """Returns whether the agent's task was cancelled by someone other than Tenure."""
        self._in_agent = True
        try:
            agent = self.runner.agents[self.plan.agent]
            with self.runner.observe("turn", self.plan.agent, self.plan):
                output = await invoke(self.runner.threads, self.threads, agent, (turn,))
            if not self.stopping:
                self._ending = "succeeded", turn._conclude(output)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | GeneratorExit):
                raise
            assert self.task
            if self.stopping:
                return False
            if isinstance(error, asyncio.CancelledError) and self.task.cancelling():
                return True
            failure = {"error": exceptions.describe(error), "traceback": exceptions.trace(error)}
            self._ending = "failed", failure
        finally:
            self._in_agent = False
        return False

    async def _settle(self) -> None:
        """Waits for what the agent left running, until the deadline.

        After a cancel the session keeps that deadline, and reports the clean-up as incomplete.
        """
        while not self._fenced and (work := list(self._leftovers())):
            left = self.deadline - self.runner.now()
            if left <= 0 and not self._cancelled:
                self._cut_effects()
                if self._ending:
                    self._ending[1]["cleanup"] = "incomplete"
                return
            await asyncio.wait(work, timeout=max(left, 0.05))

    def _leftovers(self) -> Iterator[asyncio.Future[Any]]:
        yield from (run.task for run in self.effects if not run.task.done())
        if self._cancelled:
            yield from (thread for thread in self.threads if not thread.done())
            tasks = (frame.task for frame in self.active if frame.task is not self.task)
            yield from (task for task in tasks if task and not task.done())

    def _cut_effects(self) -> None:
        for run in list(self.effects):
            run.cut("Its turn ended before it did.")

    def _raise_fence(self) -> None:
        if not self.stopping:
            self.deadline = self.runner.now() + self.runner.limits.cancel_timeout
            self.stopping = self.shut = True

    def _unwind(self) -> None:
        """Cancels the agent and each task that is inside a recorded call, but no effect."""
        if self._unwound:
            return
        self._unwound = True
        if self._watch:
            self._watch.cancel()
        if self._in_agent and self.task:
            cancel_with_awaited(self.task)
        for frame in self.active:
            task, spared = frame.task, frame.action_id and not frame.waits
            if task and task is not self.task and not task.cancelling() and not spared:
                cancel_with_awaited(task)

    def end(self, outcome: str, error: str) -> None:
        """Ends the turn over the agent's head, in a way that it cannot catch."""
        if not self.stopping:
            self._ending = outcome, {"error": error}
            self._raise_fence()
            self._unwind()

    async def halt(self) -> NoReturn:
        """What a call does once the attempt is stopping. It yields, lest a retry loop spin."""
        self._raise_fence()
        self._unwind()
        await asyncio.sleep(0)
        raise asyncio.CancelledError

    # ---- For recorded calls ----

    def interruption(self) -> asyncio.Future[None]:
        """Done once the turn is cancelled, for an effect that would rather stop than finish."""
        self.interrupted = self.interrupted or self.runner.loop.create_future()
        if self._cancelled and not self.interrupted.done():
            self.interrupted.set_result(None)
        return self.interrupted

    def parent_frame(self) -> Frame:
        if self.root is None:
            if self._ending:
                raise Conflict("This turn has ended.", "Await every call before the agent returns.")
            raise asyncio.CancelledError
        frame = current.get()
        return frame if frame and frame.attempt is self else self.root

    def enter(self, frame: Frame) -> None:
        frame.task = asyncio.current_task()
        self.active[frame] = None

    def exit(self, frame: Frame) -> None:
        del self.active[frame]
        if self._waiters:
            self._watch_for_stall()

    async def gate(self, frame: Frame) -> None:
        """Returns once a new call may start. Check `shut` first to save the await."""
        while self.shut:
            if self._draining:
                self.end("cancelled", CLOSED_REASON)
            if self.stopping:
                await self.halt()
            self._changed.discard(RELEASE)
            await self.wait(RELEASE, frame)

    async def ask(self, command: c.AttemptCommand) -> Any:
        reply = await self.runner.ask(self.plan, command)
        if self.stopping:
            await self.halt()
        return reply

    async def still_owned(self) -> bool:
        """A host that was frozen or cut off asks the store before it starts anything."""
        roster = self.runner.roster
        if roster and (self.runner.now() > roster.lease_until or self._lapses != roster.lapses):
            self._lapses = roster.lapses
            return bool(await self.runner.ask(self.plan, c.Confirm(self.plan.attempt)))
        return True

    async def disowned(self) -> NoReturn:
        """The session has answered as it does to a fenced attempt."""
        self._fenced = True
        await self.halt()

    def expect(self, what: str) -> None:
        """Forgets old news of `what`. News from now on ends the next `wait` for it at once."""
        self._changed.discard(what)

    def notify(self, what: str) -> None:
        self._changed.add(what)
        for waiter in self._waiters.pop(what, ()):
            if not waiter.done():
                waiter.set_result(None)

    async def wait(self, what: str, frame: Frame) -> None:
        if self.stopping:
            await self.halt()
        if what in self._changed:
            return
        waiter = self.runner.loop.create_future()
        self._waiters.setdefault(what, []).append(waiter)
        # A step that only waits may be parked. An effect that waits may not.
        idle = [frame]
        while (parent := idle[-1].parent) and not parent.action_id:
            idle.append(parent.first or parent)
        for each in idle:
            each.waits += 1
        self._watch_for_stall()
        began = self.runner.now()
        try:
            await waiter
        finally:
            if all(each.waits for each in self.active):
                self.metered_at += self.runner.now() - max(began, self.metered_at)
            for each in idle:
                each.waits -= 1
            with suppress(KeyError, ValueError):
                self._waiters[what].remove(waiter)
                if not self._waiters[what]:
                    del self._waiters[what]

    def time_charge(self) -> Payload:
        """A spend of the time that the turn has worked since the last one."""
        now, self.serial = self.runner.now(), self.serial + 1
        seconds, self.metered_at = round(now - self.metered_at, 6), now
        id = f"{self.plan.root}:{self.plan.attempt}:{self.serial}"
        return {"call": id, "kind": SPEND, "name": "time", "amounts": {"seconds": seconds}}

    def charge_time(self) -> None:
        if self.plan.metered:
            about = self.time_charge() | {"used": True}
            self.runner.tell(self.plan, c.Begin(self.plan.attempt, about))

    # ---- Parking ----

    def _watch_for_stall(self, quiet: float = 0.0) -> None:
        if self._watch:
            self._watch.cancel()
        pause = min(quiet or _FIRST_LOOK, 0.5)
        self._watch = self.runner.loop.call_later(pause, self._look, quiet + pause)

    def _look(self, quiet: float) -> None:
        if self.stopping or not self._waiters or not all(frame.waits for frame in self.active):
            return None
        awaits = [what for what in self._waiters if what not in (RELEASE, CLAIMS)]
        if not awaits and RELEASE not in self._waiters:
            if quiet >= DIVERGED_AFTER:
                return self.end("failed", self.record.divergence())
        elif quiet >= min(PARK_AFTER, self.runner.limits.idle_timeout) or self.runner.contended:
            self.metered_at += min(quiet, self.runner.now() - self.metered_at)
            self.charge_time()
            self._fenced = True
            self._raise_fence()
            awaits = [] if RELEASE in self._waiters else awaits
            self.runner.tell(self.plan, c.Suspend(self.plan.attempt, "waiting", awaits))
            return self._unwind()
        return self._watch_for_stall(quiet)
