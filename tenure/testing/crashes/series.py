"""Replays an agent at every wait, and crashes it before and after each of its recorded calls."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from typing import Any

from tenure.host.agent_names import named_agents
from tenure.host.settings import DEFAULTS
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.model import EFFECT, STEP
from tenure.kernel.results import Pending
from tenure.testing.crashes import comparison
from tenure.testing.crashes.history import RunHistory, Trial
from tenure.testing.crashes.responder import Script
from tenure.testing.crashes.run import _Run, _RunPlan
from tenure.testing.crashes.tracer import CallTracer
from tenure.testing.runtime import started
from tenure.turn.port import Agent, Agents


async def crash_at_every_call(
    agent: Agent | Agents,
    content: object,
    *,
    reset: Callable[[], object] | None = None,
    check: Callable[[Trial], object] | None = None,
    approve: Callable[[Pending], bool] = lambda request: True,
    answer: Callable[[Pending], object] | None = None,
    ignore: Callable[[Pending], bool] = lambda request: False,
    signals: Sequence[tuple[str, object]] = (),
    max_orders: int = 6,
    timeout: float = 60.0,
    **settings: Any,
) -> list[Trial]:
    """Sends `content` to a new runtime many times, and checks that no replay or crash shows.

    For each order of answers, up to `max_orders`, the agent runs once cleanly and once with a
    replay at every wait. In the first order, it also runs once for each place to crash.

    Raises `AssertionError`, naming the run and the cause, unless each keeps Tenure's invariants and
    has the result, the state and the decisions of its clean run. `reset` is called before each
    run, and `check` after it; either may be async. `approve` answers approvals and `answer` gives
    the values for questions, except for those that `ignore` leaves to time out. Each of `signals`
    is a name and a value, sent once a turn waits for it. An uncertain effect is settled by what
    really became of it, and the clock jumps over sleeps.
    """
    __tracebackhide__ = True
    if type(max_orders) is not int or max_orders < 1:
        raise InvalidArgument(
            f"max_orders must be a whole number from 1 up, not {max_orders!r}.",
            "Give 1 to try a single order of answers.",
        )
    script = Script(approve, answer, ignore, signals)
    series = _Series(named_agents(agent), content, reset, check, script, timeout, settings)
    orders: deque[tuple[int, ...]] = deque([()])
    baselines: list[_Baseline] = []
    while orders and len(baselines) < max_orders:
        baseline = await series.clean_run(orders.popleft())
        baselines.append(baseline)
        orders += islice(baseline.other_orders(), max_orders)
        if baseline.waits():
            await series.compare(baseline, _RunPlan(baseline.order, replays=True))
    for plan in _crashes():
        if not await series.compare(baselines[0], plan):
            break
    return series.trials


@dataclass
class _Baseline:
    """The clean run for one order of answers."""

    order: tuple[int, ...]
    choices: list[int]
    history: RunHistory
    unstable: set[str] | None = None
    """What differs even between clean runs. It takes a second one, so it is found on demand."""

    def other_orders(self) -> Iterator[tuple[int, ...]]:
        """The orders that begin as this one was told to, and then choose otherwise."""
        for made in range(len(self.order), len(self.choices)):
            for choice in reversed(range(1, self.choices[made])):
                yield (*self.order, *[0] * (made - len(self.order)), choice)

    def waits(self) -> bool:
        return any(call.kind not in (STEP, EFFECT) for call in self.history.tracer.asked.values())


@dataclass
class _Series:
    """The runs of one agent on one input."""

    agents: Agents
    content: object
    reset: Callable[[], object] | None
    check: Callable[[Trial], object] | None
    script: Script
    timeout: float
    settings: dict[str, Any]
    trials: list[Trial] = field(default_factory=list)

    async def clean_run(self, order: tuple[int, ...]) -> _Baseline:
        async with self._running(_RunPlan(order), {}) as (run, history):
            result = history.trial.result
            if result.outcome != "succeeded":
                raise AssertionError(f"the turn {result.outcome}: {result.error}")
            await self._accept(history.trial)
        return _Baseline(order, run.responder.choices, history)

    async def compare(self, baseline: _Baseline, plan: _RunPlan) -> bool:
        """Makes the planned run, and checks it. False if the turn ended before the crash."""
        clean = baseline.history
        async with self._running(plan, clean.tracer.pinned) as (run, history):
            if not (run.crash_point or plan.replays):
                return False
            problem = comparison.problem_with(history, clean, baseline.unstable or ())
            if not problem:
                await self._accept(replace(history.trial, raced=comparison.raced(history, clean)))
                return True
            if baseline.unstable is not None:
                raise AssertionError(problem)
        async with self._running(_RunPlan(baseline.order), clean.tracer.pinned) as (_, again):
            baseline.unstable = comparison.unstable_between(clean, again)
        if problem := comparison.problem_with(history, clean, baseline.unstable):
            raise AssertionError(f"With {run}: {problem}")
        return await self.compare(baseline, plan)  # The fakes must be this run's for `check`.

    @asynccontextmanager
    async def _running(
        self, plan: _RunPlan, pinned: dict[object, Any]
    ) -> AsyncIterator[tuple[_Run, RunHistory]]:
        await _call(self.reset)
        tracer = CallTracer(self.agents, pinned, replays=plan.replays)
        settings = self.settings | _overrides(plan, self.timeout)
        make = partial(_Run, plan, tracer, self.script)
        async with started(make, self.agents, settings) as run:
            try:
                yield run, await run.finish(self.content, self.timeout)
            except AssertionError as failure:
                raise AssertionError(f"With {run}: {failure}") from failure

    async def _accept(self, trial: Trial) -> None:
        await _call(self.check, trial)
        self.trials.append(trial)


def _overrides(plan: _RunPlan, timeout: float) -> dict[str, Any]:
    """Settings that force a replay at every wait, or that keep a clean run's turns in memory."""
    if plan.replays:
        return {"max_waiting": 0}
    in_memory = {"max_waiting": DEFAULTS["max_waiting"], "idle_timeout": timeout}
    return in_memory if plan.when == "never" else {}


def _crashes() -> Iterator[_RunPlan]:
    for moment in count(1):
        yield _RunPlan(moment=moment, when="before")
        yield _RunPlan(moment=moment, when="after")


async def _call(fn: Callable[..., object] | None, *args: object) -> None:
    if fn and inspect.isawaitable(value := fn(*args)):
        await value
