"""Turns that were waiting: for a person, a timer or a child."""

import asyncio
from dataclasses import dataclass
from typing import ClassVar

from tests.support.sessions import question
from tests.upgrade.case import DAY, MILLENNIUM, Case, approval, completed, parked


class OneApproval(Case):
    outputs: ClassVar = {"go": ["hold", "refund"]}
    done = ("look up", "hold", "refund")

    async def agent(self, turn):
        await turn.step("look up", self.ledger.add, self.name, "look up")
        held = await turn.effect("hold", self.do, "hold")
        if await turn.approve("refund", preview={"order": 7}):
            return [held, await turn.effect("refund", self.do, "refund")]
        return None


@dataclass
class Invoice:
    case: Case
    number: str

    async def pay(self):
        return await self.case.do(self.number)


class SecondPaidFirst(Case):
    outputs: ClassVar = {"go": ["first", "second"]}
    done = ("first", "second")

    def payment(self, invoice):
        return invoice.pay

    async def agent(self, turn):
        async def one(invoice):
            if await turn.approve("pay", preview=invoice.number):
                return await turn.effect("pay", self.payment(invoice))
            return None

        return await asyncio.gather(one(Invoice(self, "first")), one(Invoice(self, "second")))

    async def before(self, session):
        await super().before(session)
        await session.approve(await approval(session, "second"))
        await completed(session, 1)
        await parked(session)


class SecondPaidFirstByLambda(SecondPaidFirst):
    def payment(self, invoice):
        return lambda: invoice.pay()


class DeniedThenWaiting(Case):
    outputs: ClassVar = {"go": ["Too old.", "voucher"]}
    done = ("voucher",)

    async def agent(self, turn):
        if decision := await turn.approve("refund", preview="refund"):
            return await turn.effect("refund", self.do, "refund")
        await turn.approve("voucher", preview="voucher")
        return [decision.reason, await turn.effect("voucher", self.do, "voucher")]

    async def before(self, session):
        await super().before(session)
        await session.deny(await approval(session, "refund"), reason="Too old.")
        await approval(session, "voucher")
        await parked(session)


class ApprovalThatExpired(Case):
    outputs: ClassVar = {"go": False}

    async def agent(self, turn):
        return bool(await turn.approve("refund", timeout=DAY))


class SleepThatIsOver(Case):
    outputs: ClassVar = {"go": "remind"}
    done = ("invite", "remind")
    seconds = DAY

    async def agent(self, turn):
        await turn.effect("invite", self.do, "invite")
        await turn.sleep(self.seconds)
        return await turn.effect("remind", self.do, "remind")


class SleepThatGoesOn(SleepThatIsOver):
    """An answer makes the turn replay, and the sleep beside it must not end."""

    outputs: ClassVar = {}
    outcomes: ClassVar = {"go": "cancelled"}
    done = ("invite", "note")
    seconds = MILLENNIUM

    async def agent(self, turn):
        async def note():
            await turn.approve("note")
            await turn.effect("note", self.do, "note")

        await asyncio.gather(super().agent(turn), note())

    async def after(self, session):
        await completed(session, 2)
        await parked(session)
        await session.interrupt()


class ChildThatWaits(Case):
    outputs: ClassVar = {"go": ["order", "ship", "bill"]}
    done = ("order", "pack", "ship", "bill")

    def agents(self):
        return super().agents() | {"shipper": self.shipper}

    async def agent(self, turn):
        ordered = await turn.effect("order", self.do, "order")
        shipped = await turn.child("shipper", "parcel")
        return [ordered, shipped, await turn.effect("bill", self.do, "bill")]

    async def shipper(self, turn):
        await turn.effect("pack", self.do, "pack")
        self.stalled.set()
        await turn.approve("ship")
        return await turn.effect("ship", self.do, "ship")

    async def before(self, session):
        await super().before(session)
        await self.stalled.wait()


class WaitForAnApproval(Case):
    outputs: ClassVar = {"go": ["hold", "refund"]}
    done = ("hold", "refund")

    async def agent(self, turn):
        held = await asyncio.wait_for(turn.effect("hold", self.do, "hold"), 60)
        await asyncio.wait_for(turn.approve("refund"), MILLENNIUM)
        return [held, await turn.effect("refund", self.do, "refund")]


class WaitForGaveUpOnAStep(Case):
    outputs: ClassVar = {"go": ["apologize", "close"]}
    done = ("apologize", "close")

    def slow_call(self, turn):
        return turn.step("quote", asyncio.Event().wait)

    async def agent(self, turn):
        try:
            said = await asyncio.wait_for(self.slow_call(turn), 2)
        except TimeoutError:
            said = await turn.effect("apologize", self.do, "apologize")
        await turn.approve("close")
        return [said, await turn.effect("close", self.do, "close")]


class WaitForGaveUpOnAnEffect(WaitForGaveUpOnAStep):
    """The effect finished after the agent had taken the other branch."""

    done = ("book", "apologize", "close")

    def slow_call(self, turn):
        async def book():
            await self.stalled.wait()
            return await self.do("book")

        return turn.effect("book", book)

    async def before(self, session):
        await session.send("go", input_id="go")
        await question(session)
        self.stalled.set()
        await completed(session, 2)
        await parked(session)
