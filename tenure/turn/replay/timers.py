"""asyncio's and anyio's timeouts, for as long as they stand around recorded calls.

A timeout starts on the loop's own clock. Once its task waits on a recorded call, directly or
through other tasks, the turn *adopts* it: the session keeps its deadline, and its firing is a
result like any other. So it outlives parking, and a replay gets it where the first run did.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import Context, copy_context
from functools import partial
from types import FrameType
from typing import Protocol

from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.identity import call_family
from tenure.kernel.model import TIMER, Call
from tenure.turn import internals
from tenure.turn.activity import Activity
from tenure.turn.base import BaseAttempt
from tenure.turn.frames import BaseCall, Branch, CallIds, Frame, Timer
from tenure.turn.internals import Task
from tenure.turn.replay.order import HandOver, Order


class _Delivery(Protocol):
    caught_up: bool
    time: float

    @property
    def order(self) -> Order: ...
    def enter(self, frame: Frame) -> CallIds: ...
    def offer(self, id: str, hand_over: HandOver) -> None: ...
    def apply(self, frame: Frame, call: Call) -> None: ...
    def probe(self) -> None: ...


class Timeouts:
    """The timeouts that are running in one attempt."""

    def __init__(self, attempt: BaseAttempt, activity: Activity, delivery: _Delivery) -> None:
        self._attempt, self._activity, self._delivery = attempt, activity, delivery
        self.running: dict[Timer, None] = {}
        self.recorded: dict[str, Timer] = {}
        """The adopted ones, by id."""
        self.unrecorded: dict[Timer, None] = {}
        """Adopted ones that are not on record. A replay holds them until it has caught up."""
        self.fired_in: dict[FrameType, str] = {}
        self.dropped: set[str] = set()
        """Cancelled ones, which the session may fire before it hears of that."""
        self._unadopted: dict[Timer, None] = {}
        self._to_review: dict[Timer, None] = {}
        self._deadlines: dict[int, tuple[float, str]] = {}
        """Each adopted deadline and its first timer, by the identity of the number. Equal numbers
        would not do: on a replay, two `timeout(60)` can begin in one tick of the loop's clock."""

    def create(
        self,
        branch: Branch,
        when: float,
        callback: Callable[..., object],
        args: tuple[object, ...],
        context: Context | None,
        cancels: bool,
    ) -> Timer:
        def fire() -> None:
            run(internals.fire_timeout, callback, args, self._attempt.env.loop.time())

        run = (copy_context() if context is None else context).run
        timer = Timer(branch, when, fire, self.cancel, cancels)
        self.running[timer] = self._unadopted[timer] = None
        timer.branch.timers += (timer,)
        self._set_alarm(timer)
        if branch.frame.open_calls:
            self._review_soon(timer)
        return timer

    def cancel(self, timer: Timer) -> None:
        if timer not in self.running:
            return
        attempt, on_record = self._attempt, timer.id and timer not in self.unrecorded
        self._forget(timer)
        if on_record and not attempt.stopping:
            self.dropped.add(timer.id)
            attempt.record.calls.pop(timer.id, None)
            self._delivery.order.drop(timer.id)
            attempt.channel.mark(e.ItemAbandoned(timer.id, TIMER, TIMER))

    def stop(self) -> None:
        """The attempt is over, so code that is still unwinding goes by the loop's clock again."""
        for timer in self.recorded.values():
            self._set_alarm(timer)
        self.fired_in.clear()

    # ---- Adopting ----

    def enclose(self, call: BaseCall) -> None:
        """Adopts the timeouts that a call is made inside of."""
        for timer in list(self._around(call)):
            if not timer.id:
                self._adopt(timer, call.id)
        branch = call.branch.parent
        while branch:
            for timer in branch.timers:
                if not timer.id:
                    self._review_soon(timer)
            branch = branch.parent

    def cancelling(self, call: BaseCall) -> list[str]:
        """The timers after which the agent will no longer wait for this call."""
        around = self._around(call, cancelling=True)
        return [timer.id for timer in around if timer.cancels and timer.id]

    def review(self, head: str | None) -> None:
        """Adopts timeouts that have come to wait for calls that were made earlier."""
        if self._to_review:
            timers, self._to_review = self._to_review, {}
            for timer in timers:
                self._adopt_if_waiting(timer, queues=False)
        record = self._attempt.record.calls.get(head) if head and self._unadopted else None
        if record and record.kind == TIMER and head not in self.recorded:
            for timer in list(self._unadopted):
                if timer.branch.path == record.task:
                    self._adopt_if_waiting(timer, queues=True)

    def review_all(self) -> bool:
        """Returns whether it has adopted any."""
        timers = list(self._unadopted)
        for timer in timers:
            self._adopt_if_waiting(timer, queues=False)
        return len(self._unadopted) < len(timers)

    def record_all(self) -> None:
        for timer in list(self.unrecorded):
            self._record(timer)

    def record_stalled(self, *, anyway: bool) -> bool:
        """Lets those run whose tasks are all in calls. Slow I/O on a replay is no cause to fire."""
        activity = self._activity
        stalled = [
            timer
            for timer in self.unrecorded
            if anyway
            or all(b.open_calls or activity.waits_for_the_turn(t) for t, b in self._under(timer))
        ]
        for timer in stalled:
            self._record(timer)
        return bool(stalled)

    def fire_unrecorded(self, by: float) -> bool:
        """Stored format 1 has no timers. One that ran out before the next result had fired."""
        passed = by - self._delivery.time
        timer = min(self.unrecorded, key=lambda timer: timer.seconds, default=None)
        if timer and timer.seconds <= passed:
            self._fire(timer)
        return timer is not None and timer not in self.running

    def offer(self, id: str) -> None:
        if timer := self.recorded.get(id):
            self._delivery.offer(id, partial(self._fire, timer))

    def _around(self, call: BaseCall, *, cancelling: bool = False) -> Iterator[Timer]:
        outer: BaseCall | None = call
        while outer and self.running:
            branch: Branch | None = outer.branch
            yield from outer.branch.timers
            while branch and branch.parent:
                if cancelling and not (branch.task and internals.shares_cancels(branch.task)):
                    return
                yield from (timer for timer in branch.enclosing if timer in self.running)
                branch = branch.parent
            outer = None if cancelling and outer.parent.action_id else outer.parent.call

    def _review_soon(self, timer: Timer) -> None:
        self._to_review[timer] = None
        self._delivery.probe()

    def _adopt_if_waiting(self, timer: Timer, *, queues: bool) -> None:
        """A task that has made no call may be a heartbeat, so only a lock counts for it.

        With `queues`, when the timeout is firing while the turn is awake, a queue counts too.
        """
        branch = timer.branch
        if timer not in self._unadopted or not branch.frame.open_calls:
            return
        waits = [internals.waits_for_lock]
        if branch.has_called or not branch.path:
            waits += [internals.waits_for_queue, internals.waits_for_event]
        elif queues:
            waits.append(internals.waits_for_queue)
        under = self._under(timer)
        if any(inner.open_calls or any(wait(task) for wait in waits) for task, inner in under):
            self._adopt(timer, branch.path)

    def _under(self, timer: Timer) -> Iterator[tuple[Task, Branch]]:
        """The timer's task, and the tasks of its frame that that one awaits, at any depth."""
        left: list[object] = [timer.branch.task]
        seen = set()
        while left:
            branch = timer.branch.frame.branch_of(left.pop())
            if branch and branch.task and branch not in seen:
                seen.add(branch)
                yield branch.task, branch
                left += internals.awaited_by(branch.task)

    def _adopt(self, timer: Timer, anchor: str) -> None:
        """The id comes from the first task or call under the timeout, which no I/O can change."""
        attempt, frame = self._attempt, timer.branch.frame
        ids = frame.ids or self._delivery.enter(frame)
        timer.id = ids.next_number(call_family(frame.id, TIMER, TIMER, timer.first_child or anchor))
        ids.taken.add(timer.id)
        self._note_deadline(timer)
        del self._unadopted[timer]
        self.recorded[timer.id] = timer
        if timer.alarm:
            timer.alarm.cancel()
        record = attempt.record.calls.get(timer.id)
        if record is None:
            self.unrecorded[timer] = None
            if self._delivery.caught_up:
                self._record(timer)
            else:
                self._delivery.probe()
        elif record.finished:
            self.offer(timer.id)

    def _note_deadline(self, timer: Timer) -> None:
        """A replay works a deadline out anew, so the session keeps its time for all its uses."""
        when = timer.when()
        if first := self._deadlines.get(id(when)):
            timer.shares = first[1]
        else:
            self._deadlines[id(when)] = when, timer.id

    def _record(self, timer: Timer) -> None:
        attempt, branch = self._attempt, timer.branch
        del self.unrecorded[timer]
        self.dropped.discard(timer.id)
        seconds = round(min(max(0.0, timer.when() - attempt.env.loop.time()), 1e15), 6)
        spec = e.CallSpec(timer.id, TIMER, TIMER, list(branch.frame.path), task=branch.path)
        spec.seconds, spec.shares = seconds, timer.shares or None
        attempt.channel.ride(c.Begin(attempt.spec.attempt, spec), urgent=True)

    # ---- Firing ----

    def _set_alarm(self, timer: Timer) -> None:
        hooks, due = self._attempt.env.hooks, partial(self._due, timer)
        left = timer.when() - self._attempt.env.loop.time()
        timer.alarm = hooks.later(left, due) if left > 0 else hooks.soon(due)

    def _due(self, timer: Timer) -> None:
        """Its time is up. On a busy loop, a task under it may be about to start or to wake."""
        attempt = self._attempt

        def decide() -> None:
            if not attempt.stopping:
                self._adopt_if_waiting(timer, queues=not attempt.channel.suspended)
            if timer in self.running and (attempt.stopping or not timer.id):
                self._fire(timer)

        if self._activity.has_had_tasks:
            self._activity.when_quiet(decide)
        else:
            decide()

    def _fire(self, timer: Timer) -> None:
        self._forget(timer)
        if record := self._attempt.record.calls.get(timer.id):
            self._delivery.apply(timer.branch.frame, record)
        for frame in internals.frames_of(timer.branch.task) if timer.branch.task else ():
            if timer.id:
                self.fired_in[frame] = timer.id
            else:
                self.fired_in.pop(frame, None)
        timer.fire()

    def _forget(self, timer: Timer) -> None:
        if timer.alarm:
            timer.alarm.cancel()
        for timers in (self.running, self._unadopted, self.unrecorded):
            timers.pop(timer, None)
        timer.branch.timers = tuple(each for each in timer.branch.timers if each is not timer)
        self.recorded.pop(timer.id, None)
