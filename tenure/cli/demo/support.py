"""The demo's support agent. Run as a module, it is the process that the demo kills."""

from __future__ import annotations

import asyncio
import json
import os
import sys
from contextlib import aclosing
from pathlib import Path
from typing import Any

import tenure
from tenure.host.agent_names import DEFAULT_AGENT
from tenure.host.host import Host

CUSTOMER = "customer-42"
REQUEST_ID = "refund-order-7"
_BANK_REPLIES_AFTER = 60


def ledger_in(home: Path) -> Path:
    return home / "ledger.jsonl"


def refunds_in(home: Path) -> list[dict[str, object]]:
    """The ledger's whole lines."""
    text = ledger_in(home).read_text() if ledger_in(home).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


class SupportAgent:
    """The demo's agent. `ran` lists the calls that really ran in this process."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.ran: list[str] = []
        self.may_answer = asyncio.Event()

    def host(self) -> Host:
        """A host for this agent, with default settings whatever the environment says."""
        settings = tenure.Settings(home=self.home)
        return Host({DEFAULT_AGENT: self.support}, settings)

    async def support(self, turn: tenure.Turn) -> str:
        if not turn.text.startswith("Refund order"):
            return await turn.step("answer", self.answer, turn.inputs)
        order = await turn.step("look up", self.find_order, int(turn.text.split()[-1]))
        if not await turn.approve("refund", preview=order):
            return "No refund."
        reference = await turn.effect("refund", self.refund, order["order"], order["usd"])
        return f"Refunded ${order['usd']} for your {order['item']}, reference {reference}."

    async def answer(self, questions: list[str]) -> str:
        await self.may_answer.wait()
        return f"About {' and '.join(questions)}"

    def find_order(self, number: int) -> dict[str, Any]:
        self.ran.append("look up")
        return {"order": number, "item": "kettle", "usd": 42}

    async def refund(self, order: int, usd: int) -> str:
        self.ran.append("refund")
        reference = f"R-{len(refunds_in(self.home)) + 1}"
        entry = {"reference": reference, "order": order, "usd": usd, "key": tenure.action_id()}
        with ledger_in(self.home).open("a") as ledger:
            print(json.dumps(entry), file=ledger, flush=True)
            os.fsync(ledger.fileno())
        await asyncio.sleep(_BANK_REPLIES_AFTER)
        return reference


async def _request_refund(home: Path) -> None:
    async with SupportAgent(home).host() as host:
        session = host.runtime().session(CUSTOMER)
        await session.send("Refund order 7", input_id=REQUEST_ID)
        async with aclosing(session.events(follow=True)) as events:
            asked = await anext(e async for e in events if e.type == "approval.requested")
        await session.approve(asked.payload["id"], reason="Within the returns policy.")
        await session.result(REQUEST_ID)


if __name__ == "__main__":
    asyncio.run(_request_refund(Path(sys.argv[1])))
