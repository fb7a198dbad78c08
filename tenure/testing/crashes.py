"""Replays an agent at every wait, and crashes it before and after each of its recorded calls."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

from tenure.host.host import named_agents
from tenure.host.settings import DEFAULTS
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.model import EFFECT, STEP
from tenure.kernel.results import Pending
from tenure.testing import comparison
from tenure.testing.comparison import Observed
from tenure.testing.crash_run import _Plan, _Run
from tenure.testing.runtime import prepared
from tenure.testing.trial import Trial
from tenure.testing.watch import Watch
from tenure.turn.port import Agent, Agents

__all__ = ["Trial", "crash_at_every_call"]


async def crash_at_every_call(
    agent: Agent | Agents,
    content: object,
    *,
    reset: Callable[[], object] | None = None,
    check: Callable[[Trial], object] | None = None,
    approve: Callable[[Pending], bool] = lambda request: True,
    ignore: Callable[[Pending], bool] = lambda request: False,
    max_orders: int = 6,
    timeout: float = 60.0,
    **settings: Any,
) -> list[Trial]:
    """Sends `content` to a new runtime many times, and checks that no replay or crash shows.

    For each order of answers, up to `max_orders`, the agent runs once in peace and once with a
    replay at every wait. In the first order, it also runs once for each place to crash.

    Raises `AssertionError`, naming the run and the cause, unless each keeps Tenure's invariants and
    has the result, the state and the decisions of its run in peace. `reset` is called before each
    run, and `check` after it; either may be async. `approve` answers approvals, except those that
    `ignore` leaves to time out. An uncertain effect is settled by what really became of it, and the
    clock jumps over sleeps.
    """
    __tracebackhide__ = True
    if type(max_orders) is not int or max_orders < 1:
        raise InvalidArgument(
            f"max_orders must be a whole number from 1 up, not {max_orders!r}.",
            "Give 1 to try a single order of answers.",
        )
    series = _Series(named_agents(agent), content, reset, check, approve, ignore, timeout, settings)
    orders: deque[tuple[int, ...]] = deque([()])
    baselines: list[_Baseline] = []
    while orders and len(baselines) < max_orders:
        baseline = await series.in_peace(orders.popleft())
        baselines.append(baseline)
        orders += islice(baseline.other_orders(), max_orders)
        if baseline.waits():
            await series.against(baseline, _Plan(baseline.order, replays=True))
    for plan in _crashes():
        if not await series.against(baselines[0], plan):
            break
    return series.trials


@dataclass
class _Baseline:
    """The run in peace for one order of answers."""

    order: tuple[int, ...]
    choices: list[int]
    observed: Observed
    unsteady: set[str] | None = None
    """What differs even between runs in peace. It takes a second one, so it is found on demand."""

    def other_orders(self) -> Iterator[tuple[int, ...]]:
        """The orders that begin as this one was told to, and then choose otherwise."""
        for made in range(len(self.order), len(self.choices)):
            for choice in reversed(range(1, self.choices[made])):
                yield (*self.order, *[0] * (made - len(self.order)), choice)

    def waits(self) -> bool:
        return any(call.kind not in (STEP, EFFECT) for call in self.observed.watch.asked.values())


@dataclass
class _Series:
    """The runs of one agent on one input."""

    agents: Agents
    content: object
    reset: Callable[[], object] | None
    check: Callable[[Trial], object] | None
    approve: Callable[[Pending], bool]
    ignore: Callable[[Pending], bool]
    timeout: float
    settings: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)

    async def in_peace(self, order: tuple[int, ...]) -> _Baseline:
        async with self._running(_Plan(order), {}) as (run, observed):
            result = observed.trial.result
            if result.outcome != "succeeded":
                raise AssertionError(f"the turn {result.outcome}: {result.error}")
            await self._keep(observed.trial)
        return _Baseline(order, run.person.choices, observed)

    async def against(self, baseline: _Baseline, plan: _Plan) -> bool:
        """Returns False if the turn ended before the planned crash."""
        peaceful = baseline.observed
        async with self._running(plan, peaceful.watch.pinned) as (run, observed):
            if not (run.crash or plan.replays):
                return False
            fault = comparison.fault(observed, peaceful, baseline.unsteady or ())
            if not fault:
                await self._keep(
                    replace(observed.trial, raced=comparison.raced(observed, peaceful))
                )
                return True
            if baseline.unsteady is not None:
                raise AssertionError(fault)
        async with self._running(_Plan(baseline.order), peaceful.watch.pinned) as (_, again):
            baseline.unsteady = comparison.unsteady_between(peaceful, again)
        if fault := comparison.fault(observed, peaceful, baseline.unsteady):
            raise AssertionError(f"With {run}: {fault}")
        return await self.against(baseline, plan)  # The fakes must be this run's for `check`.

    @asynccontextmanager
    async def _running(
        self, plan: _Plan, pinned: dict[object, Any]
    ) -> AsyncIterator[tuple[_Run, Observed]]:
        await _call(self.reset)
        watch = Watch(self.agents, pinned, replays=plan.replays)
        settings = self.settings | _overrides(plan, self.timeout)
        async with prepared(self.agents, settings, watch.attach) as runtime:
            run = _Run(runtime, plan, watch, self.approve, self.ignore)
            try:
                yield run, await run.finish(self.content, self.timeout)
            except AssertionError as failure:
                raise AssertionError(f"With {run}: {failure}") from failure

    async def _keep(self, trial: Trial) -> None:
        await _call(self.check, trial)
        self.trials.append(trial)


def _overrides(plan: _Plan, timeout: float) -> dict[str, Any]:
    """A run in peace keeps its turns in memory, whatever the settings say."""
    if plan.replays:
        return {"max_waiting": 0}
    in_memory = {"max_waiting": DEFAULTS["max_waiting"], "idle_timeout": timeout}
    return in_memory if plan.when == "never" else {}


def _crashes() -> Iterator[_Plan]:
    for moment in count(1):
        yield _Plan(moment=moment, when="before")
        yield _Plan(moment=moment, when="after")


async def _call(fn: Callable[..., object] | None, *args: object) -> None:
    if fn and inspect.isawaitable(value := fn(*args)):
        await value
