"""Turns in which a call was cut off or had failed."""

import asyncio
from typing import ClassVar

import tenure
from tests.support.sessions import outcome_of, output
from tests.upgrade.case import Case, CutOff, completed


class EffectThatLanded(CutOff):
    outputs: ClassVar = {"go": ["charge", "receipt"]}
    done = ("charge", "receipt")
    confirmations = (1,)

    def charge(self, turn):
        return turn.effect("charge", self.do_and_stall, "charge")

    async def agent(self, turn):
        return [await self.charge(turn), await turn.effect("receipt", self.do, "receipt")]

    async def stall_and_do(self, what):
        await self.stall()
        return await self.do(what)

    def look_up(self, action_id):
        found = self.ledger.find(action_id)
        return tenure.Done(found) if found else tenure.NotDone


class EffectThatDidNotLand(EffectThatLanded):
    def charge(self, turn):
        return turn.effect("charge", self.stall_and_do, "charge")


class IdempotentEffect(EffectThatLanded):
    confirmations = (0,)

    def charge(self, turn):
        async def once_for_each_id():
            return self.ledger.find(tenure.action_id()) or await self.do_and_stall("charge")

        return turn.effect("charge", once_for_each_id, idempotent=True)


class ReconciledAsDone(EffectThatLanded):
    confirmations = (0,)

    def charge(self, turn):
        return turn.effect("charge", self.do_and_stall, "charge", reconcile=self.look_up)


class ReconciledAsNotDone(EffectThatLanded):
    confirmations = (0, 1)
    """A person is asked unless the store shows that the old host is dead."""

    def charge(self, turn):
        return turn.effect("charge", self.stall_and_do, "charge", reconcile=self.look_up)


class OverlappingLookalikes(CutOff):
    """The log does not say which task ran which of the two, so a person is asked about each."""

    outputs: ClassVar = {"go": ["first", "second"]}
    done = ("first", "second")
    confirmations = (2,)

    async def agent(self, turn):
        async def first():
            await self.stalled.wait()
            return await self.do("first")

        paid = await asyncio.gather(
            turn.effect("pay", lambda: first()),
            turn.effect("pay", lambda: self.do_and_stall("second")),
        )
        return sorted(paid)

    async def before(self, session):
        await super().before(session)
        await completed(session, 1)

    async def after(self, session):
        self.stalled.set()


class StepThatHoldsAnEffect(CutOff):
    outputs: ClassVar = {"go": ["reserve", "confirm"]}
    done = ("reserve", "confirm")

    async def agent(self, turn):
        async def book():
            reserved = await turn.effect("reserve", self.do, "reserve")
            await self.stall()
            return [reserved, await turn.effect("confirm", self.do, "confirm")]

        return await turn.step("book", book)


class StepOnItsSecondTry(Case):
    outputs: ClassVar = {"go": ["reserve", "confirm"]}
    done = ("reserve", "confirm")

    def check(self, turn):
        return self.fail_once()

    async def agent(self, turn):
        async def book():
            reserved = await turn.effect("reserve", self.do, "reserve")
            await self.check(turn)
            await turn.approve("confirm")
            return [reserved, await turn.effect("confirm", self.do, "confirm")]

        return await turn.step("book", book, retries=1)


class StepOnItsSecondTryAfterAFailedCall(StepOnItsSecondTry):
    def check(self, turn):
        return turn.step("check", self.fail_once)


class KeyedEffectWithALostReply(Case):
    outputs: ClassVar = {"go": "charge"}
    done = ("charge",)
    confirmations = (1,)

    async def charge(self, note):
        await self.do("charge")
        await self.fail_once()
        return "charge"

    async def agent(self, turn):
        try:
            return await turn.effect("charge", self.charge, "first try", key="order 7")
        except ConnectionError:
            await turn.approve("try again")
            return await turn.effect("charge", self.charge, "second try", key="order 7")


class FailedTurn(Case):
    outcomes: ClassVar = {"go": "failed"}
    done = ("charge", "receipt")

    async def agent(self, turn):
        charged = await turn.effect("charge", self.do, "charge")
        await turn.step("print", self.fail_once)
        return [charged, await turn.effect("receipt", self.do, "receipt")]

    async def before(self, session):
        assert (await outcome_of(session, input_id="go")).outcome == "failed"

    async def after(self, session):
        receipt = await session.retry()
        assert await output(session, receipt.input_id) == ["charge", "receipt"]
