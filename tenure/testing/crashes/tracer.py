"""Traces the agent's code through one run, for what the log does not show.

Each run is a new session, so its ids are new. Here a call gets a *place* that is the same in every
run: its parent's place, its task, its name, and its number among that task's calls of that name.
"""

from __future__ import annotations

import asyncio
import inspect
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from tenure.actors.wiring import Observer
from tenure.kernel.events import Json
from tenure.kernel.identity import digest
from tenure.kernel.model import CHILD
from tenure.kernel.results import Decision
from tenure.testing.crashes.lost_writes import _LostWrites, _StaleRead
from tenure.testing.crashes.reachable import Reachable
from tenure.turn.attempt import Attempt
from tenure.turn.frames import BaseCall, Frame, current
from tenure.turn.port import Agent, Agents
from tenure.turn.replay.delivery import SUSPEND_OWN_CODE_AFTER
from tenure.turn.turn import Turn

T = TypeVar("T")

SUSPEND_TIMEOUT = SUSPEND_OWN_CODE_AFTER + 1.0
"""How long to wait for a turn to be suspended, or to leave memory. One with a busy step cannot."""


class _CallInfo(NamedTuple):
    """A call that the agent made, whether or not it came to be recorded."""

    session: str
    place: str
    kind: str
    name: str
    identity: Json


class CallTracer:
    """Collects one run's calls, and the variables that their functions changed.

    `pinned` is shared with the runs that this one is compared with, and holds what they got from
    `turn.now()`, `turn.random()` and `turn.uuid()`.
    """

    def __init__(self, agents: Agents, pinned: dict[object, Any], *, replays: bool) -> None:
        self.pinned, self.replays = pinned, replays
        modules = (getattr(inspect.unwrap(agent), "__module__", "") for agent in agents.values())
        self.packages = frozenset(str(module).partition(".")[0] for module in modules)
        self.asked: dict[str, _CallInfo] = {}
        self.in_memory: dict[Attempt, None] = {}
        self.reached: dict[str, Reachable] = {}
        """By place, what each function could reach when it began."""
        self.ran: dict[str, tuple[Reachable, Reachable]] = {}
        """By call id, what each function could reach before and after it ran."""
        self.lost: list[_LostWrites] = []
        self.stale_reads: list[_StaleRead] = []
        self._children: dict[str, _CallInfo] = {}
        self._turns: dict[Attempt, _TracedTurn] = {}

    def observer(self) -> Observer:
        return Observer(
            around_code=lambda kind, name, spec: self._function_runs(),
            after_claim=lambda call: self._turns[call.attempt].claimed(call),
            wrap_agents=lambda agents: _TracedAgents(agents, self._run_agent),
        )

    def place_of(self, session_id: str) -> str:
        call = self._started(session_id)
        return call.place if call else ""

    def holds(self, session_id: str) -> bool:
        return any(attempt.spec.key.id == session_id for attempt in self.in_memory)

    def _started(self, session_id: str) -> _CallInfo | None:
        """The call that started a child's session."""
        return self._children.get(session_id.rpartition("/")[2])

    async def _run_agent(self, agent: Agent, turn: Turn) -> object:
        attempt = turn._attempt
        self.in_memory[attempt] = None
        try:
            if self.replays and (call := self._started(turn.session_id)):
                # A quick child would end before its parent had left memory.
                deadline = time.monotonic() + SUSPEND_TIMEOUT
                while self.holds(call.session) and time.monotonic() < deadline:
                    await asyncio.sleep(0.005)
            traced = self._turns[attempt] = _TracedTurn(turn, self)
            return await attempt.invoke(agent, (traced,), attempt.threads)
        finally:
            del self.in_memory[attempt]

    def note(self, call: BaseCall, asked: _CallInfo) -> None:
        self.asked[call.id] = asked
        if call.kind == CHILD:
            self._children[digest(call.id)] = asked

    @contextmanager
    def _function_runs(self) -> Iterator[None]:
        frame, active = current.get(), _active.get()
        if not (frame and active and active.call and active.call is frame.call):
            yield
            return
        call, before = active.call, active.reach()
        place, active.first = self.asked[call.id].place, active.first or before
        self.reached.setdefault(place, before)
        try:
            yield
        finally:
            after = active.reach()
            self.ran[call.target] = active.first, after
            for path, lost in active.lost.read_by(before, after):
                self.stale_reads.append(_StaleRead(_title(call), place, path, lost))


@dataclass
class _ActiveCall:
    """A step or an effect, from when the agent makes it until it returns."""

    frame: Frame
    reach: Callable[[], Reachable]
    lost: _LostWrites
    call: BaseCall | None = None
    first: Reachable | None = None
    """What its function could reach when it first ran. None if the record has answered it."""


_active: ContextVar[_ActiveCall | None] = ContextVar("tenure_made", default=None)


class _TracedAgents(dict[str, Agent]):
    """Runs each agent through `run`. `turn.child` still finds the functions themselves in it."""

    def __init__(self, agents: Agents, run: Callable[[Agent, Turn], object]) -> None:
        super().__init__(agents)
        self._run = run

    def __getitem__(self, name: str) -> Agent:
        return partial(self._run, super().__getitem__(name))


def _traced(method: Any) -> Any:
    @wraps(method)
    async def call_traced(
        turn: _TracedTurn, name: str, fn: Any, *args: object, **options: Any
    ) -> Any:
        with turn.tracing(fn, args):
            return await method(turn, name, fn, *args, **options)

    return call_traced


class _TracedTurn(Turn):
    step, effect = _traced(Turn.step), _traced(Turn.effect)

    def __init__(self, turn: Turn, tracer: CallTracer) -> None:
        super().__init__(turn._attempt, turn._open_toolbox)
        self._tracer, self._lost = tracer, _LostWrites()
        self._counts: Counter[object] = Counter()
        tracer.lost.append(self._lost)

    def now(self) -> datetime:
        return self._pin("now", super().now())

    def random(self) -> float:
        return self._pin("random", super().random())

    def uuid(self) -> UUID:
        return self._pin("uuid", super().uuid())

    @wraps(Turn.approve)
    async def approve(self, name: str, **options: Any) -> Decision:
        decision = await super().approve(name, **options)
        return replace(decision, at=decision.at and self._pin(f"answer {name}", decision.at))

    @contextmanager
    def tracing(self, fn: Callable[..., object], args: tuple[object, ...]) -> Iterator[None]:
        reach = partial(Reachable, fn, args, self._tracer.packages)
        active, outer = _ActiveCall(self._attempt.frame(), reach, self._lost), _active.get()
        _active.set(active)
        try:
            yield
        finally:
            _active.set(outer)
            call = active.call
            ran = call and call.finished and not active.first and self._tracer.ran.get(call.target)
            if call and ran and not self._attempt.stopping:
                self._lost.skipped(_title(call), *ran, reach())

    def claimed(self, call: BaseCall) -> None:
        place = self._next_place(f"{call.kind} {call.name!r}")
        self._tracer.note(
            call, _CallInfo(self.session_id, place, call.kind, call.name, call.identity)
        )
        if (active := _active.get()) and active.frame is call.parent:
            active.call = call  # A guarded effect comes last, after the calls that admit it.

    def _pin(self, what: str, value: T) -> T:
        pinned: T = self._tracer.pinned.setdefault(self._next_place(what), value)
        return pinned

    def _next_place(self, what: str) -> str:
        frame, tracer = self._attempt.frame(), self._tracer
        branch = frame.branch()
        self._counts[branch, what] += 1
        parent = (
            tracer.asked[frame.call.id].place if frame.call else tracer.place_of(self.session_id)
        )
        return f"{parent}{branch.seed}/{what}#{self._counts[branch, what]}"


def _title(call: BaseCall) -> str:
    return f"{call.kind} {call.name!r}"
