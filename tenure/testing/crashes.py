"""Crashes an agent before and after each of its recorded calls in turn."""

from __future__ import annotations

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from math import inf
from typing import Any

from tenure.journal import codec
from tenure.journal.reading import Reader
from tenure.kernel import events as e
from tenure.kernel.answers import Pending, Result
from tenure.kernel.events import Event, Json
from tenure.kernel.identity import action_id
from tenure.kernel.model import EFFECT, STEP
from tenure.ports.store import FIRST_KEY, Append
from tenure.testing import invariants
from tenure.testing.runtime import ThrowawayRuntime, throwaway
from tenure.turn.port import Agent, Agents

SESSION = "test"

_MOMENTS = {
    e.ITEM_STARTED: "the start of {kind} {name!r}",
    e.ITEM_COMPLETED: "the result of {kind} {name!r}",
    e.ITEM_FAILED: "the failure of {kind} {name!r}",
    e.APPROVAL_REQUESTED: "the request for approval {name!r}",
    e.APPROVAL_GRANTED: "the answer to approval {name!r}",
    e.APPROVAL_DENIED: "the answer to approval {name!r}",
    e.TURN_ENDED: "the end of the turn",
}


@dataclass(frozen=True)
class Trial:
    """One run of the agent. `crash` says where it was crashed, and is None if it was not."""

    crash: str | None
    result: Result
    effects: Counter[str]
    """By name, the effects that ran. Runs that share an action id count as one."""
    events: list[Event]


async def crash_at_every_call(
    agent: Agent | Agents,
    content: object,
    *,
    reset: Callable[[], object] | None = None,
    check: Callable[[Trial], object] | None = None,
    approve: Callable[[Pending], bool] = lambda request: True,
    timeout: float = 60.0,
    **settings: Any,
) -> list[Trial]:
    """Sends `content` to a new runtime: once in peace, and then once for each place to crash.

    Raises `AssertionError`, naming the place, unless every run keeps Tenure's invariants and ends
    with the result and the effects of the first. `reset` is called before each run, and `check`
    after it; either may be async. `approve` answers approvals, an uncertain effect is settled by
    what really became of it, and the clock jumps over sleeps.
    """
    __tracebackhide__ = True
    trials: list[Trial] = []
    for moment, when in _places():
        await _call(reset)
        async with throwaway(agent, **settings) as runtime:
            run = _Run(runtime, moment, when, approve)
            try:
                trial = await run.finish(content, timeout)
                if trials and trial.crash is None:
                    break
                _compare(trial, trials[0] if trials else trial)
                await _call(check, trial)
            except AssertionError as failure:
                where = f"With a crash {run.crash}" if run.crash else "With no crash"
                raise AssertionError(f"{where}: {failure}") from failure
        trials.append(trial)
    return trials


def _places() -> Iterator[tuple[float, str]]:
    yield inf, "never"
    for moment in count(1):
        yield moment, "before"
        yield moment, "after"


async def _call(fn: Callable[..., object] | None, *args: object) -> None:
    if fn and inspect.isawaitable(value := fn(*args)):
        await value


def _compare(trial: Trial, peaceful: Trial) -> None:
    if trial.crash is None and trial.result.outcome != "succeeded":
        raise AssertionError(f"the turn {trial.result.outcome}: {trial.result.error}")
    if trial.result != peaceful.result:
        raise AssertionError(f"it ended with {trial.result}, not {peaceful.result}.")
    if trial.effects != peaceful.effects:
        raise AssertionError(f"it ran {dict(trial.effects)}, not {dict(peaceful.effects)}.")


class _Run:
    def __init__(
        self,
        runtime: ThrowawayRuntime,
        moment: float,
        when: str,
        approve: Callable[[Pending], bool],
    ) -> None:
        self._runtime, self._left, self._when, self._approve = runtime, moment, when, approve
        self._first = runtime._life
        self._first.trip = self._trip
        self._loop, self._tripped = asyncio.get_running_loop(), asyncio.Event()
        self.crash: str | None = None

    async def finish(self, content: object, timeout: float) -> Trial:
        runtime, session = self._runtime, self._runtime.session(SESSION)
        crashing = asyncio.ensure_future(self._crash_when_tripped(timeout))
        try:
            async with asyncio.timeout(timeout):
                result = await self._see_through(content)
        except TimeoutError:
            waiting_for = (await session.snapshot()).waiting_for
            raise AssertionError(f"after {timeout} s it still waits for: {waiting_for}") from None
        finally:
            self._left = inf
            if self.crash:
                await crashing
            crashing.cancel()
        if broken := invariants.check(self._reader, runtime.witness.notes, ended=False):
            raise AssertionError("; ".join(map(str, broken)))
        ran = {n["action"]: n["name"] for n in runtime.witness.notes if n["saw"] == "ran"}
        return Trial(self.crash, result, Counter(ran.values()), [v async for v in session.events()])

    @property
    def _reader(self) -> Reader:
        return self._runtime._life.host.system.reader

    async def _crash_when_tripped(self, timeout: float) -> None:
        await self._tripped.wait()
        await self._runtime.crash(grace=timeout)

    async def _see_through(self, content: object) -> Result:
        runtime, session = self._runtime, self._runtime.session(SESSION)
        receipt = await session.send(content)
        runtime.witness.note("receipt", SESSION, input=receipt.input_id, accepted=True)
        ending = asyncio.ensure_future(session.result(receipt.input_id))
        try:
            while not ending.done() or self._has_work():
                await self._help()
                await asyncio.sleep(0.005)
            return ending.result()
        finally:
            ending.cancel()

    def _has_work(self) -> bool:
        """Sub-agents may still be putting their letters away."""
        return self._runtime._life.over or bool(self._reader.store.unfinished("", FIRST_KEY, 1))

    async def _help(self) -> None:
        """Timers are read first, so that an approval is answered rather than left to expire."""
        runtime = self._runtime
        if runtime._life.over:
            return
        timers = self._reader.store.timers((-inf, FIRST_KEY), 1)
        questions = await runtime.pending()
        for question in questions:
            await self._answer(question)
        if timers and not questions:
            await runtime.advance(max(0, timers[0][0] - runtime.now()))

    async def _answer(self, question: Pending) -> None:
        session = self._runtime.session(question.session_id)
        if question.kind == "approval":
            return await (session.approve if self._approve(question) else session.deny)(question.id)
        results = self._lost_results()
        verdict: Any = "done" if question.action_id in results else "retry"
        about = {"id": question.id, "action": question.action_id, "verdict": verdict}
        self._runtime.witness.note("verdict", session.id, **about)
        return await session.resolve(question.id, verdict, results.get(str(question.action_id)))

    def _lost_results(self) -> dict[str, Json]:
        return {
            action_id(event.payload["call"]): event.payload["value"]
            for event in self._events(self._first.lost)
            if event.type == e.ITEM_COMPLETED and event.payload["kind"] == EFFECT
        }

    def _trip(self, appends: Sequence[Append], when: str) -> None:
        if when != self._when or self.crash:
            return
        for event in self._events(appends):
            # A step's start is written only if the step is slow, so it would upset the count.
            announces_step = event.type == e.ITEM_STARTED and event.payload["kind"] == STEP
            self._left -= event.type in _MOMENTS and not announces_step
            if not self._left:
                self.crash = f"{when} {_MOMENTS[event.type].format(**event.payload)} is stored"
                self._first.over = self._first.crashed = True
                self._loop.call_soon_threadsafe(self._tripped.set)
                return

    def _events(self, appends: Sequence[Append]) -> Iterator[Event]:
        for key, sealed in ((append.key, each) for append in appends for each in append.events):
            yield codec.read(key, sealed, self._reader.blobs)
