"""A test agent that follows the script in its input, and can make every kind of recorded call.

An input is `{"id": ..., "script": [name, ...]}`. Its effects change nothing but the recorder's
notes, where each is known by its place in the script and not by any id of the runtime's. One
kind of line runs a whole random program, from `tenure.testing.programs`.
"""

from __future__ import annotations

import asyncio
import os
import time
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

from tenure.journal.codec import INLINE_MAX
from tenure.kernel.errors import EffectFailed, NotDone, Unavailable, Uncertain
from tenure.kernel.events import Json
from tenure.testing import programs
from tenure.testing.recorder import Recorder
from tenure.turn.calls.effects import Done
from tenure.turn.frames import action_id
from tenure.turn.port import Agents
from tenure.turn.turn import Turn

AGENT = "scripted"
PING = "ping"
"""The name of the signals that the script receives. No two have the same value."""
COIN = {"coins": 1}
LIMITS = {programs.LIMIT: {"concurrency": 2, "per_minute": 2000}}
TICK = {"id": "tick", "script": ["step"]}
"""The input of a schedule. It has no effect, since the ticks could not be told apart."""

_WEIGHTS = {
    "step": 6, "flaky_step": 2, "large_step": 0.1, "effect": 6, "idempotent": 2, "reconciled": 3,
    "blocking": 2, "timed_out": 2, "uncertain": 1, "retried": 2, "nested": 1, "parallel": 3,
    "approval": 3, "steering": 2, "sleep": 1.5, "child": 2, "spend": 1.5, "history": 1,
    "receive": 3, "ask": 2, "tell": 2, "program": 6,
}  # fmt: skip


def script(input_id: str, longest: int = 3) -> Json:
    """The same id always gives the same input."""
    random = Random(input_id)
    names = random.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=random.randint(1, longest))
    return {"id": input_id, "script": names}


def agents(
    recorder: Recorder, random: Random, *, limited: bool = False, versions: int = 2
) -> Agents:
    """The scripted agent, and one for its programs' children. Chance picks among the `versions`.

    If they are `limited`, their host must have the setting `LIMITS`.
    """
    version = random.randrange(versions)

    async def agent(turn: Turn) -> int:
        lines = _ScriptLines(turn, recorder, random, version, limited)
        try:
            for content in turn.inputs:
                for place, name in enumerate(content["script"]):
                    await getattr(lines, name)(f"{content['id']}/{place}")
        finally:
            lines.ended = True
        turn.state["succeeded"] = turn.state.get("succeeded", 0) + 1
        return turn.number

    return {AGENT: agent, programs.AGENT: programs.agent(recorder, random, version, limited)}


class _ScriptLines:
    """A method for each kind of script line. `what` identifies the line across replays."""

    def __init__(
        self, turn: Turn, recorder: Recorder, random: Random, version: int, limited: bool
    ) -> None:
        self._turn, self._recorder, self._random, self._version = turn, recorder, random, version
        self._limited, self.ended = limited, False

    async def step(self, what: str) -> None:
        self._expect(what, await self._turn.step("read", self._read, what))

    async def flaky_step(self, what: str) -> None:
        async def read() -> str:
            self._maybe_raise(0.5, self._random.choice([ConnectionError, Unavailable]))
            return what

        self._expect(what, await self._turn.step("flaky", read, key=what, retries=1))

    async def large_step(self, what: str) -> None:
        large = what.ljust(INLINE_MAX + 1)
        self._expect(large, await self._turn.step("large", self._read, large))

    async def effect(self, what: str, **how: Any) -> None:
        act: Any = self._act
        if self._limited and not how and Random(what).random() < 0.5:
            act, how = self._act_under_limit, {"limit": programs.LIMIT}
        self._expect(what, await self._turn.effect("act", act, what, **how))

    async def idempotent(self, what: str) -> None:
        self._expect(what, await self._turn.effect("put", self._act, what, True, idempotent=True))

    async def reconciled(self, what: str) -> None:
        await self.effect(what, reconcile=partial(self._reconcile, what))

    async def blocking(self, what: str) -> None:
        """A sync effect, whose thread may outlive the timeout and land after `reconcile` looks."""
        how: Any = {"timeout": 0.05, "reconcile": partial(self._reconcile, what)}
        self._expect(what, await self._turn.effect("block", self._start_and_land, what, **how))

    async def timed_out(self, what: str) -> None:
        await self.effect(what, timeout=0.01, reconcile=partial(self._reconcile, what))

    async def uncertain(self, what: str) -> None:
        await self._turn.effect("doubt", self._act_unreliably, what, True)

    async def retried(self, what: str) -> None:
        """The agent's own loop calls again after an error that may hide a lost reply."""
        for _ in range(2):
            with suppress(ConnectionError, NotDone, EffectFailed):
                await self._turn.effect("try", self._act_unreliably, what, False)
                return

    async def nested(self, what: str) -> None:
        async def tool() -> None:
            await self.effect(what)
            self._maybe_raise(0.3, ConnectionError)

        await self._turn.step("tool", tool, key=what, retries=1)

    async def parallel(self, what: str) -> None:
        names = Random(what).choices(["effect", "approval", "flaky_step", "sleep", "child"], k=2)
        await asyncio.gather(*(getattr(self, n)(f"{what}.{at}") for at, n in enumerate(names)))

    async def approval(self, what: str) -> None:
        """Asks first. Neither parking nor a stop may run the `finally` with no decision."""
        decision = None
        try:
            timeout = (random := Random(what)).choice([None, 0.5])
            to: Any = random.choice(["staff", "user"])
            decision = await self._turn.approve("go on", preview=what, timeout=timeout, to=to)
        finally:
            if decision is None:
                await self._turn.effect("unasked", self._note_wrong, f"{what} ran unanswered.")
        if decision:
            await self.effect(what)

    async def receive(self, what: str) -> None:
        """Waits for a signal, against a timeout of its own, the turn's, or another call."""
        random = Random(what)
        how, seconds = random.choice(["own", "turn's", "race"]), random.choice([0, 0, 0.3, 2])
        if random.random() < 0.5:
            await self._turn.signal(self._turn.session_id, PING, what)
        with suppress(TimeoutError):
            if how == "race":
                racing = self._turn.sleep(seconds), self._receive(what)
                tasks = [asyncio.create_task(each) for each in racing]
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
            elif how == "own":
                await self._receive(what, seconds)
            else:
                async with asyncio.timeout(seconds):
                    await self._receive(what)

    async def ask(self, what: str) -> None:
        with suppress(TimeoutError):
            self._expect(what, await self._turn.ask(what, timeout=Random(what).choice([None, 0.5])))

    async def tell(self, what: str) -> None:
        """Sends a signal to its own session, and an input to another."""
        turn, session = self._turn, self._turn.session_id
        await turn.signal(session, PING, what)
        self._recorder.note("signalled", session, value=what)
        await turn.send(f"{session[:200]} inbox", {"id": what, "script": []}, agent=AGENT)
        self._recorder.note("told", f"{session[:200]} inbox", what=what)

    async def steering(self, what: str) -> None:
        self._turn.emit(what)
        await self._turn.steering()

    async def sleep(self, what: str) -> None:
        await self._turn.sleep(Random(what).choice([0.01, 0.3, 1.5]))

    async def child(self, what: str) -> None:
        if what.count("/") < 3:
            await self._turn.child(AGENT, script(what, longest=2))

    async def spend(self, what: str) -> None:
        await self._turn.spend(**COIN)
        await self.effect(what, cost=COIN)

    async def history(self, what: str) -> None:
        succeeded = sum(past.outcome == "succeeded" for past in await self._turn.history())
        self._expect(succeeded, self._turn.state.get("succeeded", 0))

    async def program(self, what: str) -> None:
        """Runs a random program, but not in a child, which a retry resumes after its clean-up."""
        if what.count("/") == 1:
            tree = programs.generate(what, anyio=False)
            turn, recorder, version = self._turn, self._recorder, self._version
            await programs.play(turn, recorder, self._random, version, what, tree, self._limited)

    async def _receive(self, what: str, timeout: float | None = None) -> None:
        value = await self._turn.receive(PING, timeout=timeout)
        self._recorder.note("received", self._turn.session_id, what=what, value=value)

    async def _read(self, what: str) -> str:
        await self._jitter()
        return what

    async def _act(self, what: str, idempotent: bool = False) -> str:
        await self._jitter()
        self._land(what, idempotent)
        await self._jitter()
        return what

    async def _act_under_limit(self, what: str) -> str:
        began = time.monotonic()
        await self._act(what)
        self._recorder.note("limited", "", began=began, ended=time.monotonic(), pid=os.getpid())
        return what

    async def _act_unreliably(self, what: str, as_uncertain: bool) -> str:
        self._maybe_raise(0.2, NotDone)
        await self._act(what)
        self._maybe_raise(0.5, Uncertain if as_uncertain else ConnectionError)
        return what

    def _start_and_land(self, what: str) -> str:
        if self.ended:
            self._recorder.note("late", self._turn.session_id, what=what)
        return self._land(what)

    def _land(self, what: str, idempotent: bool = False) -> str:
        fields = {"action": action_id(), "what": what, "idempotent": idempotent}
        self._recorder.note("landed", self._turn.session_id, **fields)
        return what

    async def _reconcile(self, what: str, action: str) -> object:
        found = self._recorder.seen("landed", self._turn.session_id, action=action)
        await self._jitter()
        return Done(what) if found else NotDone

    async def _note_wrong(self, detail: str) -> None:
        self._recorder.note("wrong", self._turn.session_id, detail=detail)

    def _expect(self, wanted: object, found: object) -> None:
        if found != wanted:
            detail = f"Turn {self._turn.number} got {found!r:.80} for {wanted!r:.80}."
            self._recorder.note("wrong", self._turn.session_id, detail=detail)

    async def _jitter(self) -> None:
        await asyncio.sleep(self._random.choice([0, 0, 0.002, 0.03, 0.3]))

    def _maybe_raise(self, chance: float, error: type[Exception]) -> None:
        if self._random.random() < chance:
            raise error("As scripted.")
