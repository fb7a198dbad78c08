"""Cancels a turn's tasks, and waits for what they leave running."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextvars import ContextVar

from tenure.kernel.model import STEP
from tenure.turn import internals, subprocesses
from tenure.turn.activity import Activity
from tenure.turn.base import BaseAttempt
from tenure.turn.frames import BaseCall
from tenure.turn.internals import Future, Task
from tenure.turn.replay.timers import Timeouts

REFUSALS_NAMED_MAX = 32

current_block: ContextVar[CleanupBlock | None] = ContextVar("tenure_cleanup", default=None)


class CleanupBlock:
    """A `turn.cleanup()` block. Tasks that were started in it still see it after it has closed."""

    is_open = False
    outer: CleanupBlock | None = None


def in_cleanup() -> bool:
    block = current_block.get()
    return block is not None and block.is_open


class Scope:
    """An attempt's cancel scope: what the agent awaits, and every task in a recorded call.

    It spares the turn's other tasks, since a shared client may have started its own in the turn.
    """

    def __init__(self, attempt: BaseAttempt, activity: Activity, timers: Timeouts) -> None:
        self._attempt, self._activity, self._timers = attempt, activity, timers
        self.cleaning: dict[Task, None] = {}
        """The tasks that are inside a clean-up block."""
        self.refused: dict[str, None] = {}
        self.incomplete = False
        """Something that the agent left running has outlasted `cancel_timeout`."""
        self._unwinding: dict[Task, None] = {}
        self._unwound = False
        self._interrupted: asyncio.Future[None] | None = None

    def interruption(self) -> asyncio.Future[None]:
        """Done once the turn is cancelled, for an effect that would rather stop than finish."""
        loop = self._attempt.env.loop
        if in_cleanup():
            return loop.create_future()
        self._interrupted = self._interrupted or loop.create_future()
        self.tell_effects()
        return self._interrupted

    def tell_effects(self) -> None:
        if self._attempt.cancelling and self._interrupted and not self._interrupted.done():
            self._interrupted.set_result(None)

    def refuse(self, call: BaseCall) -> None:
        if len(self.refused) < REFUSALS_NAMED_MAX:
            self.refused[f"{call.kind} {call.name!r}"] = None

    # ---- Cancelling ----

    def cancel_agent(self) -> None:
        attempt = self._attempt
        attempt.cancelled = not attempt.stopping or attempt.cancelled
        if not attempt.stopping:
            for run in attempt.effects:
                run.note_cancel()
        if attempt.in_agent and attempt.task:
            self._cancel(attempt.task)

    def cancel_calls(self) -> None:
        """Cancels each task that is still inside a recorded call, but no effect."""
        attempt = self._attempt
        for call in list(self._activity.calls):
            task, at_work_in_effect = call.branch.task, call.parent.action_id and not call.waits
            spared = at_work_in_effect or (call.in_cleanup and not attempt.stopping)
            if task and not spared and task not in self._unwinding and task is not attempt.task:
                self._cancel(task)

    def unwind(self) -> None:
        """The attempt is stopping, so this time clean-up is not spared."""
        if not self._unwound:
            self._unwound = True
            self._unwinding.clear()
            self._timers.stop()
            self.cancel_agent()
            self.cancel_calls()
            for call in self._activity.calls:
                call.wake()  # One inside an effect may be waiting for a commit that will not come.

    def cut_effects(self) -> None:
        """Also ends the processes of the steps that have not heeded their cancel."""
        for call in self._activity.calls:
            if call.kind == STEP and call.frame:
                subprocesses.end(call.frame)
        for run in list(self._attempt.effects):
            run.cut("Its turn ended before it did.")

    def _cancel(self, task: Task) -> None:
        """Also cancels what the task awaits through `asyncio.wait`, which passes no cancel on."""
        cancels, left = {}, [task]
        while left:
            if (each := left.pop()) not in cancels:
                cancels[each] = each.cancelling()
                if self._attempt.stopping or each not in self.cleaning:
                    awaited = internals.awaited_by(each, shielded=False)
                    left += (inner for inner in awaited if inner in self._activity.tasks)
        for each, before in cancels.items():
            self._unwinding[each] = None
            if each.cancelling() == before and (each is task or internals.has_started(each)):
                each.cancel()

    # ---- After the agent has returned ----

    async def finish_cleanup(self) -> None:
        """Waits for the tasks that a cancel is unwinding, and for open clean-up blocks."""
        attempt, now = self._attempt, self._attempt.env.now
        deadline = now() + attempt.env.cancel_timeout
        if attempt.cancelled and not attempt.stopping:
            self.cancel_calls()
        while not attempt.stopping and (work := list(self._cleaning_up())):
            if now() > deadline and not attempt.cancelling:
                self.incomplete = True
                return
            await asyncio.wait(work, timeout=0.05)

    async def settle(self) -> None:
        """Waits for the effects that are still running, until the deadline.

        After a cancel the session keeps that deadline, and reports the clean-up as incomplete.
        """
        attempt = self._attempt
        while not attempt.fenced and (work := list(self._leftovers())):
            left = attempt.deadline - attempt.env.now()
            if left <= 0 and not attempt.cancelling:
                self.cut_effects()
                self.incomplete = True
                return
            await asyncio.wait(work, timeout=max(left, 0.05))

    def _cleaning_up(self) -> Iterator[Task]:
        tasks = (*self._unwinding, *self.cleaning)
        return (task for task in tasks if not task.done() and task is not self._attempt.task)

    def _leftovers(self) -> Iterator[Future]:
        yield from (run.task for run in self._attempt.effects if not run.task.done())
        if self._attempt.cancelling:
            yield from (thread for thread in self._attempt.threads if not thread.done())
