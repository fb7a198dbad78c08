"""One run of an agent on a new runtime, from its input to its end, with at most one crash."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from tenure.actors.wiring import Observer
from tenure.host.settings import Settings
from tenure.journal import codec
from tenure.journal.reading import Reader
from tenure.kernel import events as e
from tenure.kernel.events import Event, Json
from tenure.kernel.identity import action_id
from tenure.kernel.model import EFFECT, STEP
from tenure.kernel.results import Result
from tenure.ports.store import FIRST_KEY, Append
from tenure.testing import invariants
from tenure.testing.crashes.history import RunHistory, Trial
from tenure.testing.crashes.responder import Script, _Responder
from tenure.testing.crashes.tracer import CallTracer
from tenure.testing.runtime import ThrowawayRuntime
from tenure.turn.port import Agents

SESSION = "test"

_MOMENTS = {
    e.ItemStarted.TYPE: "the start of {kind} {name!r}",
    e.ItemCompleted.TYPE: "the result of {kind} {name!r}",
    e.ItemFailed.TYPE: "the failure of {kind} {name!r}",
    e.ApprovalRequested.TYPE: "the request for approval {name!r}",
    e.ApprovalGranted.TYPE: "the answer to approval {name!r}",
    e.ApprovalDenied.TYPE: "the answer to approval {name!r}",
    e.QuestionAsked.TYPE: "the question {preview!r}",
    e.QuestionAnswered.TYPE: "the answer to a question",
    e.SignalAdmitted.TYPE: "signal {name!r}",
    e.TurnEnded.TYPE: "the end of the turn",
}


class _RunPlan(NamedTuple):
    """What one run does: its order of answers, and its replays or its crash."""

    order: tuple[int, ...] = ()
    """Which approval to answer, each time that several are open."""
    replays: bool = False
    moment: float = inf
    """The crash comes `when` this many of the `_MOMENTS` are stored: `before` or `after`."""
    when: str = "never"


class _Run(ThrowawayRuntime):
    """A runtime that crashes where its plan says."""

    def __init__(
        self,
        plan: _RunPlan,
        tracer: CallTracer,
        script: Script,
        agents: Agents,
        settings: Settings,
    ) -> None:
        super().__init__(agents, settings)
        self._plan, self._tracer, self._left = plan, tracer, plan.moment
        self.responder = _Responder(
            self, tracer, plan.order, script, self._lost_results, prompt=plan.moment < inf
        )
        self._lost: list[Append] = []
        self._loop, self._at_crash_point = asyncio.get_running_loop(), asyncio.Event()
        self.crash_point: str | None = None

    def __str__(self) -> str:
        text = f"a crash {self.crash_point}" if self.crash_point else "no crash"
        text = "a replay at every wait" if self._plan.replays else text
        answers = ", then ".join(self.responder.answers)
        return f"{text}, and answers in the order {answers}" if self.responder.choices else text

    async def finish(self, content: object, timeout: float) -> RunHistory:
        session = self.session(SESSION)
        crashing = asyncio.ensure_future(self._crash_when_due(timeout))
        try:
            async with asyncio.timeout(timeout):
                result = await self._run_to_end(content)
        except TimeoutError:
            waiting_for = (await session.snapshot()).waiting_for
            raise AssertionError(f"after {timeout} s it still waits for: {waiting_for}") from None
        finally:
            self._left = inf
            if self.crash_point:
                await crashing
            crashing.cancel()
        if broken := invariants.check(self._reader, self.recorder.notes, ended=False):
            raise AssertionError("; ".join(map(str, broken)))
        ran = {n["action"]: n["name"] for n in self.recorder.notes if n["saw"] == "ran"}
        trial = Trial(
            self.crash_point,
            result,
            Counter(ran.values()),
            [event async for event in session.events()],
            self._plan.replays,
            self.responder.answers,
        )
        return RunHistory(self._reader, self._tracer, trial)

    def _observers(self) -> list[Observer]:
        return [*super()._observers(), self._tracer.observer()]

    @property
    def _reader(self) -> Reader:
        return self._current.host.system.reader

    async def _crash_when_due(self, timeout: float) -> None:
        await self._at_crash_point.wait()
        await self.crash(grace=timeout)

    async def _run_to_end(self, content: object) -> Result:
        session = self.session(SESSION)
        receipt = await session.send(content)
        self.recorder.note("receipt", SESSION, input=receipt.input_id, accepted=True)
        ending = asyncio.ensure_future(session.result(receipt.input_id))
        try:
            while not ending.done() or self._has_work():
                if not self._current.ended:
                    await self.responder.poll()
                await asyncio.sleep(0.005)
            return ending.result()
        finally:
            ending.cancel()

    def _has_work(self) -> bool:
        """Whether anything is unfinished: sub-agents may still be emptying their outboxes."""
        return self._current.ended or bool(self._current.store.unfinished("", FIRST_KEY, 1))

    def _lost_results(self) -> dict[str, Json]:
        """By action id, the results of effects that took place but were lost in the crash."""
        return {
            action_id(event.payload["call"]): event.payload["value"]
            for event in self._events(self._lost)
            if event.type == e.ItemCompleted.TYPE and event.payload["kind"] == EFFECT
        }

    def _on_commit(self, appends: Sequence[Append], when: str) -> None:
        if when != self._plan.when or self.crash_point:
            return
        for event in self._events(appends):
            # A step's start is written only if the step is slow, so it would upset the count.
            # A detached call has no commit of its own.
            announces_step = event.type == e.ItemStarted.TYPE and event.payload["kind"] == STEP
            is_rider = announces_step or event.payload.get("detached", False)
            self._left -= event.type in _MOMENTS and not is_rider
            if not self._left:
                self.crash_point = (
                    f"{when} {_MOMENTS[event.type].format(**event.payload)} is stored"
                )
                self._current.ended = self._current.crashed = True
                self._lost = self._current.lost
                self._loop.call_soon_threadsafe(self._at_crash_point.set)
                return

    def _events(self, appends: Sequence[Append]) -> Iterator[Event]:
        for key, stored in ((append.key, each) for append in appends for each in append.events):
            yield codec.read(key, stored, self._reader.blobs)
