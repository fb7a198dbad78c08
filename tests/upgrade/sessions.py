"""Sessions that hold more than one turn's record: state, queues, budgets and snapshots."""

import asyncio
from contextlib import suppress
from typing import ClassVar

from tests.support.sessions import log, logged, outcome_of, output, output_of, question, reaches
from tests.upgrade.case import DAY, Case, CutOff, parked
from tests.upgrade.failures import FailedTurn
from tests.upgrade.waits import OneApproval

LARGE = "A value that is stored as a blob. " * 3000


class Paused(OneApproval):
    async def before(self, session):
        await super().before(session)
        await session.pause()
        await session.approve((await question(session)).id)

    async def after(self, session):
        assert (await session.snapshot()).state == "PAUSED"
        await session.resume()


class BudgetSpent(Case):
    outputs: ClassVar = {"go": ["first", "second"]}
    done = ("first", "second")
    budget: ClassVar = {"euros": 15}

    async def agent(self, turn):
        return [await turn.effect("buy", self.do, each, cost={"euros": 10}) for each in self.done]

    async def before(self, session):
        await super().before(session)
        await reaches(session, "PAUSED")

    async def after(self, session):
        snapshot = await session.snapshot()
        assert (snapshot.state, snapshot.budget) == ("PAUSED", {"euros": 5})
        await session.top_up(euros=7)
        await output(session, "go")
        assert (await session.snapshot()).budget == {"euros": 2}


class BeingCancelled(CutOff):
    outputs: ClassVar = {"next": "next"}
    outcomes: ClassVar = {"go": "cancelled"}
    done = ("hold", "next")

    async def agent(self, turn):
        if turn.text == "go":
            await turn.effect("hold", self.do, "hold")
            with suppress(asyncio.CancelledError):
                await self.stall()
            await self.stall()
        return await turn.effect("finish", self.do, turn.text)

    async def before(self, session):
        await super().before(session)
        await session.send("next", input_id="next")
        await session.interrupt()
        await logged(session, "turn.cancelling")


class QueuedAndDelayedInputs(Case):
    outputs: ClassVar = {
        "go": [1, "go"],
        "queued": [2, "queued"],
        "part": [3, "one\ntwo"],
        "other part": [3, "one\ntwo"],
        "delayed": [4, "delayed"],
    }
    done = ("go", "queued", "one\ntwo", "delayed")

    async def agent(self, turn):
        if turn.text == "go":
            await turn.approve("start")
        return [turn.number, await turn.effect("handle", self.do, turn.text)]

    async def before(self, session):
        await super().before(session)
        await session.send("delayed", input_id="delayed", delay=DAY)
        await session.send("queued", input_id="queued")
        await session.send("one", input_id="part", policy="coalesce")
        await session.send("two", input_id="other part", policy="coalesce")

    async def after(self, session):
        assert (await session.send("queued", input_id="queued")).duplicate


class StateOfEarlierTurns(Case):
    outputs: ClassVar = {"go": {"items": ["tea", "milk", "go"], "past": ["tea", "milk"]}}

    async def agent(self, turn):
        turn.state.setdefault("items", []).append(turn.text)
        turn.state.setdefault("large", LARGE)
        assert await turn.step("read", lambda: LARGE) == turn.state["large"] == LARGE
        if turn.text == "go":
            await turn.approve("order")
        return {"items": turn.state["items"], "past": [past.text for past in await turn.history()]}

    async def before(self, session):
        await output_of(session, "tea")
        await output_of(session, "milk")
        await super().before(session)

    async def after(self, session):
        await output(session, "go")
        assert (await output_of(session, "jam"))["items"] == ["tea", "milk", "go", "jam"]


class Fork(StateOfEarlierTurns):
    def session(self, runtime):
        self.origin = runtime.session("origin of the fork", agent=self.name)
        return super().session(runtime)

    async def before(self, session):
        for text in ("tea", "milk", "left behind"):
            await output_of(self.origin, text)
        await self.origin.fork(session.id, after_turn=2)
        await session.send("go", input_id="go")
        await parked(session)


class PrunedWithAFailedTurn(FailedTurn):
    """The writer prunes this session before it begins the others."""

    async def agent(self, turn):
        if turn.text == "go":
            return await super().agent(turn)
        turn.state.setdefault("items", []).append(turn.text)
        return turn.state["items"]

    async def before(self, session):
        await outcome_of(session, "tea", input_id="tea")
        await super().before(session)

    async def after(self, session):
        assert (await log(session))[0].type == "session.snapshot"
        assert (await session.send("tea", input_id="tea")).duplicate
        await super().after(session)
        assert await output_of(session, "milk") == ["tea", "milk"]
