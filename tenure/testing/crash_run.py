"""One run of an agent on a new runtime, from its input to its end, with at most one crash."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from tenure.journal import codec
from tenure.journal.reading import Reader
from tenure.kernel import events as e
from tenure.kernel.events import Event, Json
from tenure.kernel.identity import action_id
from tenure.kernel.model import EFFECT, STEP
from tenure.kernel.results import Pending, Result
from tenure.ports.store import FIRST_KEY, Append
from tenure.testing import invariants
from tenure.testing.comparison import Observed
from tenure.testing.history import History
from tenure.testing.runtime import ThrowawayRuntime
from tenure.testing.slow_person import _SlowPerson
from tenure.testing.trial import Trial
from tenure.testing.watch import Watch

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


class _Plan(NamedTuple):
    order: tuple[int, ...] = ()
    """Which approval to answer, each time that several are open."""
    replays: bool = False
    moment: float = inf
    """The crash comes `when` this many of the `_MOMENTS` are stored: `before` or `after`."""
    when: str = "never"


class _Run:
    def __init__(
        self,
        runtime: ThrowawayRuntime,
        plan: _Plan,
        watch: Watch,
        approve: Callable[[Pending], bool],
        ignore: Callable[[Pending], bool],
    ) -> None:
        self._runtime, self._plan, self._watch, self._left = runtime, plan, watch, plan.moment
        self.person = _SlowPerson(
            runtime,
            watch,
            plan.order,
            approve,
            ignore,
            self._lost_results,
            prompt=plan.moment < inf,
        )
        self._first = runtime._life
        self._first.trip = self._trip
        self._loop, self._tripped = asyncio.get_running_loop(), asyncio.Event()
        self.crash: str | None = None

    def __str__(self) -> str:
        text = f"a crash {self.crash}" if self.crash else "no crash"
        text = "a replay at every wait" if self._plan.replays else text
        answers = ", then ".join(self.person.answers)
        return f"{text}, and answers in the order {answers}" if self.person.choices else text

    async def finish(self, content: object, timeout: float) -> Observed:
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
        history = History(self._reader, self._watch)
        trial = Trial(
            self.crash,
            result,
            Counter(ran.values()),
            [event async for event in session.events()],
            self._plan.replays,
            self.person.answers,
            history.turns[""].state,
            history.decisions(),
        )
        return Observed(trial, history, self._watch)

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
                if not runtime._life.over:
                    await self.person.look()
                await asyncio.sleep(0.005)
            return ending.result()
        finally:
            ending.cancel()

    def _has_work(self) -> bool:
        """Sub-agents may still be putting their letters away."""
        life = self._runtime._life
        return life.over or bool(life.store.unfinished("", FIRST_KEY, 1))

    def _lost_results(self) -> dict[str, Json]:
        return {
            action_id(event.payload["call"]): event.payload["value"]
            for event in self._events(self._first.lost)
            if event.type == e.ITEM_COMPLETED and event.payload["kind"] == EFFECT
        }

    def _trip(self, appends: Sequence[Append], when: str) -> None:
        if when != self._plan.when or self.crash:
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
