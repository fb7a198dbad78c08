"""One run of the agent function: what it hears from its session, its gate, and how it ends.

An attempt that is `stopping` can start and record nothing. That is the fence: it is raised before
the agent's tasks are cancelled, so code that runs while they unwind finds every call shut. An
interrupt is milder. It reaches the agent in order, like a result, and leaves clean-up open.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from tenure.kernel import commands as c
from tenure.kernel.change import AttemptSpec, Signal
from tenure.kernel.errors import Conflict, InvalidArgument
from tenure.kernel.events import Payload
from tenure.kernel.model import EFFECT, TIMER, Call
from tenure.kernel.turns import CLOSED_REASON
from tenure.turn import internals
from tenure.turn.activity import Activity
from tenure.turn.causes import causes_of
from tenure.turn.channel import Channel
from tenure.turn.cleanup import in_cleanup
from tenure.turn.delivery import Delivery
from tenure.turn.emitter import Emitter
from tenure.turn.frames import Frame, current
from tenure.turn.internals import Future, Task
from tenure.turn.jobs import invoke
from tenure.turn.lookalikes import Lookalikes
from tenure.turn.port import CheckLease
from tenure.turn.record import Record
from tenure.turn.timers import Timers
from tenure.values import exceptions
from tenure.values.data import to_data

if TYPE_CHECKING:
    from tenure.turn.calls import OpenCall
    from tenure.turn.effects import EffectRun
    from tenure.turn.runner import Runner
    from tenure.turn.state import State
    from tenure.turn.turn import Turn

REFUSALS_NAMED_MAX = 32


class Attempt:
    task: Task | None = None
    state: State | None = None
    deadline = 0.0
    runs = 0
    root_tracked = False
    cancelled = False
    """The cancel has been handed to the agent."""
    # Set by `hear`, on the session's thread, so that they hold even while the loop is blocked.
    stopping = shut = cancelling = False
    _held = _draining = _fenced = False
    _in_agent = _unwound = False
    _ending: tuple[str, Payload] | None = None
    _interrupted: asyncio.Future[None] | None = None

    def __init__(self, runner: Runner, spec: AttemptSpec, lease: int | None) -> None:
        self.runner, self.spec, self.lease = runner, spec, lease
        self.cancelling = self.shut = spec.cancelled is not None
        self.threads: set[Future] = set()
        self.effects: dict[EffectRun, None] = {}
        self.at_gate: dict[OpenCall, None] = {}
        self.cleaning: dict[Task, None] = {}
        self.writers: dict[str, Frame] = {}
        """The runs whose changes to `turn.state` are waiting to be applied, by call."""
        self.committing: set[str] = set()
        """The steps whose results are on their way to the session."""
        self._heard = spec.attempt
        self._watchers: dict[str, list[OpenCall]] = {}
        self._unwinding: dict[Future, None] = {}
        self._refused: dict[str, None] = {}

    def begin(self) -> None:
        """Makes the attempt's parts, on the agent's loop, since a long record takes its time."""
        spec = self.spec
        self.record, self.channel = Record(spec), Channel(self.runner, spec)
        self.activity, self.timers = Activity(self), Timers(self)
        self.delivery, self.lookalikes = Delivery(self), Lookalikes(self.record)
        self.emitter = Emitter(self.channel, spec)
        self.root: Frame | None = Frame(self, spec.root, None)

    # ---- From the session, on any thread ----

    def hear(self, signal: Signal) -> None:
        verb = signal.verb
        if verb == "changed":
            return self.runner.bridge.call(self._changed, signal.call)
        if verb in ("hold", "release"):
            self._held = verb == "hold"
        self._draining |= verb == "drain"
        self.cancelling |= verb == "cancel"
        self._fenced |= verb == "fence"
        if self._fenced:
            self._raise_fence()
        self.shut = self.stopping or self._held or self._draining or self.cancelling
        return self.runner.bridge.call(self._react, signal)

    # ---- On the agent's loop ----

    def _changed(self, call: Call) -> None:
        self._heard = call.changed
        if call.kind == TIMER and call.id in self.timers.dropped:
            return
        self.record.keep(call)
        self.committing.discard(call.id)
        if call.kind == EFFECT:
            self.lookalikes.note(call)
        for watcher in self._watchers.get(call.id, ()):
            watcher.wake()
        if not self.stopping:
            self.delivery.changed(call)

    def _react(self, signal: Signal) -> None:
        if signal.verb == "fence":
            self.channel.close()
            for run in self.effects:
                run.park()
            self._unwind()
            if signal.cancelled:
                self._cut_effects()
        elif signal.verb == "resume":
            self.channel.resume()
        elif signal.cancelled:
            self._take_cancel(signal.cancelled)
        for call in self.at_gate:
            call.wake()
        self.delivery.nudge()

    async def run(self, turn: Turn, before: Attempt | None) -> None:
        if before and before.task:
            # Fenced code may overlap this attempt, but only once it has had its time to unwind.
            await asyncio.wait([before.task], timeout=max(0, before.deadline - self.runner.now()))
        del before
        died = not self.stopping and await self._call_agent(turn)
        if self.cleaning or self._unwinding:
            await self._finish_cleanup()
        self._raise_fence()
        if self.activity.calls or self.effects or self.threads:
            self._unwind()
            await self._settle()
        if self._fenced:
            return None
        self.charge_time()
        if died:
            return self.channel.tell(c.Suspend(self.spec.attempt, "died"))
        return self.channel.tell(c.End(self.spec.attempt, *self._conclusion()))

    def release(self) -> None:
        """Undoes the attempt's cycles, so that a turn's memory goes without a collection."""
        self.delivery.stop()
        self.timers.stop()
        self.root = None

    async def _call_agent(self, turn: Turn) -> bool:
        """Returns whether the agent's task was cancelled by someone other than Tenure."""
        spec, root = self.spec, self.root
        assert root
        root.task = self.task = asyncio.current_task()
        self._in_agent, token = True, current.set(root)
        self.emitter.begin()
        self.delivery.start(root)
        if spec.cancelled:
            self._take_cancel(spec.cancelled)
        try:
            agent = self.runner.agents[spec.agent]
            with self.runner.observe("turn", spec.agent, spec):
                output = await invoke(self.runner.threads, self.threads, agent, (turn,))
            if not self.stopping:
                self._ending = (
                    "succeeded",
                    {"output": to_data(output, "The agent's output", "rich")},
                )
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | GeneratorExit):
                raise
            assert self.task
            if self.stopping or self.cancelled:
                return False
            if isinstance(error, asyncio.CancelledError) and self.task.cancelling():
                return True
            self._ending = "failed", self._failure(error)
        finally:
            self._in_agent = False
        current.reset(token)
        return False

    def _failure(self, error: BaseException) -> Payload:
        return {
            "error": exceptions.describe(error),
            "traceback": exceptions.trace(error),
            "causes": causes_of(error, self.timers.fired_in),
        }

    def _conclusion(self) -> tuple[str, Payload]:
        outcome, details = self._ending or ("cancelled", {})
        if outcome == "succeeded":
            self.channel.drop_riders()
            try:
                if self.state and self._unwound:
                    self.delivery.apply_rest()
                if self.state and (edits := self.state.conclude(self.spec.turn)):
                    details["state"] = edits
            except (InvalidArgument, Conflict) as refusal:
                outcome, details = "failed", self._failure(refusal)
        if self._refused:
            details["refused"] = list(self._refused)
        if self.spec.cancelled and (self.record.binding or outcome == "failed"):
            details["cleanup"] = "incomplete"
        return outcome, details

    async def _finish_cleanup(self) -> None:
        """Waits for the tasks that a cancel is unwinding, and for open clean-up blocks."""
        deadline = self.runner.now() + self.runner.cancel_timeout
        if self.cancelled:
            self.cancel_calls()
        while not self.stopping and (work := self._cleaning_up()):
            left = deadline - self.runner.now()
            if left <= 0 and not self.cancelling:
                return self._mark_incomplete()
            await asyncio.wait(work, timeout=min(max(left, 0.01), 0.05))
        return None

    def _cleaning_up(self) -> list[Future]:
        tasks = (*self._unwinding, *self.cleaning)
        return [task for task in tasks if not task.done() and task is not self.task]

    async def _settle(self) -> None:
        """Waits for what the agent left running, until the deadline.

        After a cancel the session keeps that deadline, and reports the clean-up as incomplete.
        """
        while not self._fenced and (work := list(self._leftovers())):
            left = self.deadline - self.runner.now()
            if left <= 0 and not self.cancelling:
                self._cut_effects()
                return self._mark_incomplete()
            await asyncio.wait(work, timeout=max(left, 0.05))
        return None

    def _leftovers(self) -> Iterator[Future]:
        yield from (run.task for run in self.effects if not run.task.done())
        if self.cancelling:
            yield from (thread for thread in self.threads if not thread.done())

    def _mark_incomplete(self) -> None:
        if self._ending:
            self._ending[1]["cleanup"] = "incomplete"

    def _cut_effects(self) -> None:
        for run in list(self.effects):
            run.cut("Its turn ended before it did.")

    # ---- Cancelling ----

    def _take_cancel(self, cancelled: Payload) -> None:
        self.delivery.cancel(cancelled["seq"], cancelled["time"])
        if self._interrupted:
            self._interrupted.set_result(None)
            self._interrupted = None

    def cancel_agent(self) -> None:
        self.cancelled = True
        if self._in_agent and self.task:
            self._cancel(self.task)

    def cancel_calls(self) -> None:
        """Cancels each task that is still inside a recorded call, but no effect."""
        for call in list(self.activity.calls):
            task = call.branch.task
            at_work_in_effect = call.parent.action_id and not call.waits
            if not task or at_work_in_effect or (call.in_cleanup and not self.stopping):
                continue
            if task not in self._unwinding and (task is not self.task or self._in_agent):
                self._cancel(task)

    def _cancel(self, task: Task) -> None:
        """Also cancels what the task awaits through `asyncio.wait`, which passes no cancel on."""
        tasks, left = {}, [task]
        while left:
            if (each := left.pop()) not in tasks:
                tasks[each] = each.cancelling()
                if self.stopping or each not in self.cleaning:
                    awaited = internals.awaited_by(each, shielded=False)
                    left += (inner for inner in awaited if inner in self.activity.tasks)
        for each, before in tasks.items():
            self._unwinding[each] = None
            if each.cancelling() == before:
                each.cancel()

    def _raise_fence(self) -> None:
        if not self.stopping:
            self.deadline = self.runner.now() + self.runner.cancel_timeout
            self.stopping = self.shut = True

    def _unwind(self) -> None:
        if not self._unwound:
            self._unwound = True
            self._unwinding.clear()
            self.timers.stop()
            if self._in_agent and self.task:
                self._cancel(self.task)
            self.cancel_calls()

    def fail(self, error: str) -> None:
        """Ends the turn over the agent's head, in a way that it cannot catch."""
        if not self.stopping:
            self._ending = "failed", {"error": error}
            self._raise_fence()
            self._unwind()

    def give_up(self, reason: str) -> None:
        """Has the turn cancelled, as an interrupt does."""
        self.channel.tell(c.Cancel(self.spec.attempt, reason))

    async def halt(self) -> NoReturn:
        """What a call does once the attempt is stopping. It yields, lest a retry loop spin."""
        self._raise_fence()
        self._unwind()
        await asyncio.sleep(0)
        raise asyncio.CancelledError

    def interruption(self) -> asyncio.Future[None]:
        """Done once the turn is cancelled, for an effect that would rather stop than finish."""
        future = self.runner.loop.create_future()
        if in_cleanup():
            return future
        if self.cancelling:
            future.set_result(None)
            return future
        self._interrupted = self._interrupted or future
        return self._interrupted

    def left_cleanup(self, task: Task) -> None:
        del self.cleaning[task]

    # ---- For recorded calls ----

    def frame(self) -> Frame:
        """The frame that the calling code is in."""
        if self.root is None:
            if self._ending:
                raise Conflict("This turn has ended.", "Await every call before the agent returns.")
            raise asyncio.CancelledError
        frame = current.get()
        return frame if frame and frame.attempt is self else self.root

    async def check_open(self, call: OpenCall) -> None:
        """A fenced attempt is not even told what is on record. A cancelled one only cleans up."""
        if self.stopping:
            await self.halt()
        if self.cancelled and not call.in_cleanup:
            self._refuse(call)
            await asyncio.sleep(0)
            raise asyncio.CancelledError

    async def lets_pass(self, call: OpenCall) -> bool:
        await self.check_open(call)
        if self._draining and not (self.cancelling or call.in_cleanup):
            self._refuse(call)
            self.give_up(CLOSED_REASON)
        return call.in_cleanup if self.cancelling or self._draining else not self._held

    def _refuse(self, call: OpenCall) -> None:
        if len(self._refused) < REFUSALS_NAMED_MAX:
            self._refused[f"{call.kind} {call.name!r}"] = None

    async def ask(self, command: c.AttemptCommand) -> Any:
        """The session's reply. None is what a fenced attempt gets."""
        reply = await self.channel.ask(command)
        if reply is None and type(command) in (c.Begin, c.Doubt):
            self._fenced = True
        if self.stopping or self._fenced:
            await self.halt()
        return reply

    async def still_owned(self) -> bool:
        """A host that was frozen or cut off asks the store before it starts anything."""
        if self.lease is None:
            return True
        lease = await self.channel.request(CheckLease(self.lease))
        self.lease = self.lease if lease is None else lease
        return lease is not None

    async def disowned(self) -> NoReturn:
        """The session has answered as it does to a fenced attempt."""
        self._fenced = True
        await self.halt()

    @contextmanager
    def watching(self, id: str, call: OpenCall) -> Iterator[None]:
        """Wakes a call whenever another's record changes."""
        self._watchers.setdefault(id, []).append(call)
        try:
            yield
        finally:
            self._watchers[id].remove(call)
            if not self._watchers[id]:
                del self._watchers[id]

    def suspend(self) -> None:
        """Gives up the slot. The attempt goes on where it is if the session resumes it in time."""
        self.charge_time()
        reason: Any = "paused" if self.at_gate else "waiting"
        effects = [run.call for run in self.effects]
        self.channel.tell(c.Suspend(self.spec.attempt, reason, self._heard, effects))
        self.channel.suspended = True

    def charge_time(self) -> None:
        if self.spec.metered:
            about = self.activity.time_charge() | {"used": True}
            self.channel.tell(c.Begin(self.spec.attempt, about))

    # ---- State ----

    def open_state(self) -> State:
        if self.state is None:
            from tenure.turn.state import State  # An agent that keeps none starts sooner.

            self.state = State(self.spec.data, self._writer)
        return self.state

    def apply_edits(self, frame: Frame, call: Call) -> None:
        pending, into = self.writers.pop(call.id, None), frame if frame.call else None
        self.open_state().apply(call.outcome["state"], pending=pending, into=into)

    def _writer(self) -> Frame | None:
        frame = current.get()
        return frame if frame and frame.call and frame.attempt is self else None
