"""What an attempt is doing: working in a call, running its own code, or only waiting."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

from tenure.kernel.events import CallSpec
from tenure.kernel.model import SPEND
from tenure.turn import internals
from tenure.turn.base import BaseAttempt
from tenure.turn.frames import BaseCall
from tenure.turn.internals import Future, Task


class Activity:
    """The open calls and the live tasks of an attempt, and the time that it has worked."""

    has_had_tasks = False
    _is_idle: Callable[[Task], bool] | None = None

    def __init__(self, attempt: BaseAttempt) -> None:
        self._attempt, self._now = attempt, attempt.env.now
        self.calls: dict[BaseCall, None] = {}
        self.busy = 0
        """How many of the open calls are at work, and not just waiting."""
        self.tasks: dict[Task, None] = {}
        """The turn's live tasks, but for the agent's own."""
        self.waiters: set[Future] = set()
        """What the tasks that wait in a recorded call are blocked on."""
        self.watchers: dict[str, dict[BaseCall, None]] | None = None
        """Calls that wait for a change in another call, or in the gate."""
        self._on_quiet: list[Callable[[], None]] | None = None
        self._metered = attempt.spec.metered
        self._paid_until = self._now() if self._metered else 0.0
        self._idle_since: float | None = None
        self._charges = 0

    # ---- Calls ----

    def open(self, call: BaseCall) -> None:
        self.calls[call] = None
        self.busy += 1
        call.branch.has_called = True
        call.branch.open_calls += 1
        call.parent.open_calls += 1
        if self._metered:
            self._meter()

    def close(self, call: BaseCall) -> None:
        del self.calls[call]
        self.busy -= not call.waits
        call.branch.open_calls -= 1
        call.parent.open_calls -= 1
        if self._metered:
            self._meter()

    @cached_property
    def queued(self) -> dict[BaseCall, str]:
        """The calls that wait for a shared limit, each with its name."""
        return {}

    @property
    def will_have_results(self) -> bool:
        """Whether a call is at work, or will be with no one's help."""
        return bool(self.busy or self.queued)

    @property
    def keeps_a_function_waiting(self) -> bool:
        """Whether a step or an effect waits for the gate or a budget before its function runs."""
        watching = (call for calls in (self.watchers or {}).values() for call in calls)
        return any(call.frame and call.waits for call in watching)

    def count_wait(self, call: BaseCall | None, change: int) -> None:
        """A step or an effect counts as waiting while a call inside it does."""
        while call:
            was_busy = not call.waits
            call.waits += change
            if call in self.calls:
                self.busy += (not call.waits) - was_busy
            call = call.parent.call
        if self._metered:
            self._meter()

    @contextmanager
    def watching(self, what: str, call: BaseCall) -> Iterator[None]:
        watchers = self.watchers = self.watchers or {}
        watchers.setdefault(what, {})[call] = None
        try:
            yield
        finally:
            del watchers[what][call]
            if not watchers[what]:
                del watchers[what]

    def wake_watchers(self, what: str) -> None:
        for call in (self.watchers or {}).get(what, ()):
            call.wake()

    # ---- Tasks ----

    @cached_property
    def _unchecked(self) -> OrderedDict[Task, None]:
        """The tasks that have woken since it was last seen what they wait for."""
        return OrderedDict.fromkeys([self._attempt.task] if self._attempt.task else [])

    def track(self, task: Task, on_done: Callable[[], object] | None = None) -> None:
        def done(_: object) -> None:
            self.tasks.pop(task, None)
            self._unchecked.pop(task, None)
            if on_done:
                on_done()

        self.tasks[task] = self._unchecked[task] = None
        self.has_had_tasks = True
        self._attempt.env.hooks.when_done(task, done)

    def when_quiet(self, then: Callable[[], None]) -> None:
        """Calls `then` once no task can go on. Separate probes would restart each other."""
        if self._on_quiet is None:
            self._on_quiet = []
            self._attempt.env.hooks.when_quiet(self._attempt, self._went_quiet)
        self._on_quiet.append(then)

    def _went_quiet(self) -> None:
        waiting, self._on_quiet = self._on_quiet or [], None
        for then in waiting:
            then()

    async def quiet(self) -> None:
        """Returns once the turn's other tasks have done all that they can without waiting."""
        waiter = self._attempt.env.loop.create_future()

        def wake() -> None:
            if not waiter.done():
                waiter.set_result(None)

        self.when_quiet(wake)
        await waiter

    def in_own_code(self) -> bool:
        """Whether a task may go on by itself, as it waits for more than the turn's calls and tasks.

        A task is looked at again only once it has woken, so this costs the same for any number.
        """
        while self._unchecked:
            task = next(iter(self._unchecked))
            if not task.done():
                waiter = internals.waiter_of(task)
                if waiter is None or not self.waits_for_the_turn(task):
                    return True
                self._check_again(task, waiter)
            del self._unchecked[task]
        return False

    def count_as_idle(self, is_idle: Callable[[Task], bool]) -> None:
        """For an integration: these tasks of its framework only wait for the turn's others."""
        self._is_idle = is_idle

    def has_work_of_its_own(self) -> bool:
        """As `in_own_code`, but for the tasks that a framework knows to be idle."""
        if self._is_idle is None:
            return self.in_own_code()
        tasks = (task for task in self._unchecked if not task.done())
        return not all(self.waits_for_the_turn(task) or self._is_idle(task) for task in tasks)

    def waits_for_the_turn(self, task: Task) -> bool:
        if internals.waiter_of(task) in self.waiters:
            return True
        awaited = internals.awaited_by(task)
        return bool(awaited) and all(each in self.tasks for each in awaited)

    def _check_again(self, task: Task, waiter: Future) -> None:
        self._attempt.env.hooks.when_done(waiter, lambda _: self._unchecked.setdefault(task))

    # ---- Time ----

    @property
    def has_charged(self) -> bool:
        return bool(self._charges)

    def unpaid(self) -> float:
        """The seconds that the turn has worked since its last charge."""
        return max(0.0, (self._idle_since or self._now()) - self._paid_until)

    def time_charge(self) -> CallSpec:
        spec, seconds = self._attempt.spec, self.unpaid()
        self._paid_until += seconds
        self._charges += 1
        id, amounts = f"{spec.root}:{spec.attempt}:{self._charges}", {"seconds": round(seconds, 6)}
        return CallSpec(id, SPEND, "time", amounts=amounts)

    def _meter(self) -> None:
        idle = bool(self.calls) and not self.busy
        if idle and self._idle_since is None:
            self._idle_since = self._now()
        elif not idle and self._idle_since is not None:
            self._paid_until += self._now() - self._idle_since
            self._idle_since = None
