"""`tenure demo --console`: a small shop's agents, kept busy, to explore and to kill actors in."""

from __future__ import annotations

import asyncio
import random
from contextlib import aclosing, suppress
from functools import partial
from itertools import count
from pathlib import Path

import tenure
from tenure.api.runtime import Runtime
from tenure.cli.hosting.console import serve_console
from tenure.console.relay import pass_frames
from tenure.host.client import dialer
from tenure.host.endpoint import ANY_LOCAL_PORT
from tenure.host.host import Host
from tenure.kernel.errors import TenureError

_CUSTOMERS = [f"customer-{number}" for number in range(11, 25)]
_ITEMS = {"kettle": 42, "lamp": 65, "teapot": 28, "blanket": 89}
_ANSWERS = {
    "Where is my parcel?": "It left our warehouse this morning, and should reach you by Thursday.",
    "Can I return a gift?": "Yes, within thirty days. I can send you a label to print at home.",
    "Do you ship abroad?": "We ship to most of Europe. It takes about five working days.",
    "Is the lamp in stock?": "There are four left in brass, and plenty in white and in green.",
}
_OTHERWISE = "I am a demo, and know four answers. I have passed your message on to a colleague."
_QUESTIONS_OPEN = 3
_BANK_GOES_SILENT_ABOVE_USD = 60
_STOCK_SYSTEM_DOWN = 0.25


async def run_shop(home: Path, print_only: bool) -> None:
    """Runs the shop and its console, with default settings whatever the environment says."""
    settings = tenure.Settings(home=home, listen=ANY_LOCAL_PORT, shutdown_timeout=1)
    agents = {"support": _support, "refunds": _refunds, "reports": _reports, "stock": _stock}
    async with Host(agents, settings) as host:
        traffic = asyncio.create_task(_traffic(host.runtime()))
        try:
            await serve_console(
                partial(pass_frames, dialer(None, None, home)), print_only=print_only
            )
        finally:
            traffic.cancel()


# ---- Agents ----


async def _support(turn: tenure.Turn) -> str:
    async def answer(question: str) -> str:
        text = _ANSWERS.get(question, _OTHERWISE)
        for word in text.split():
            turn.emit(f"{word} ")
            await asyncio.sleep(random.uniform(0.05, 0.3))
        return text

    turn.phase("reading the account")
    await turn.step("look up", _look_up, "teapot")
    turn.phase("answering")
    return await turn.step("answer", answer, turn.text)


async def _refunds(turn: tenure.Turn) -> str:
    order = await turn.step("look up", _look_up, turn.text.split()[-1])
    if not await turn.approve("refund", preview=order):
        return "No refund."
    await turn.effect("refund", _refund, order, timeout=3)
    return f"Refunded ${order['usd']} for your {order['item']}."


async def _reports(turn: tenure.Turn) -> str:
    for number, item in enumerate(_ITEMS):
        turn.phase(f"counting {item}s", number / len(_ITEMS))
        turn.emit(f"{item}: {await turn.child('stock', item)} in stock\n")
    return "The stock report is ready."


async def _stock(turn: tenure.Turn) -> int:
    return await turn.step("count", _count, turn.text, retries=1)


async def _look_up(item: str) -> dict[str, int | str]:
    await asyncio.sleep(random.uniform(0.1, 0.8))
    return {"order": random.randrange(1000, 9999), "item": item, "usd": _ITEMS.get(item, 10)}


async def _refund(order: dict[str, int | str]) -> str:
    await asyncio.sleep(60 if int(order["usd"]) > _BANK_GOES_SILENT_ABOVE_USD else 1)
    return f"R-{order['order']}"


async def _count(item: str) -> int:
    await asyncio.sleep(random.uniform(2, 5))
    if random.random() < _STOCK_SYSTEM_DOWN:
        raise ConnectionError("The stock system does not answer.")
    return random.randrange(40)


# ---- Simulated customers ----


async def _traffic(runtime: Runtime) -> None:
    """Sends inputs for ever. Errors are ignored, as the user may kill any actor."""
    with suppress(TenureError):
        await _lose_a_reply(runtime)
    for tick in count():
        with suppress(TenureError):
            await _tick(runtime, tick)
        await asyncio.sleep(random.uniform(0.1, 0.7))


async def _tick(runtime: Runtime, tick: int) -> None:
    customer = random.choice(_CUSTOMERS)
    await runtime.session(customer, agent="support").send(random.choice(list(_ANSWERS)))
    if tick % 10 == 0 and len(await runtime.pending()) < _QUESTIONS_OPEN:
        request = f"Please refund my {random.choice(list(_ITEMS))}"
        await runtime.session(f"refund-{tick + 2}", agent="refunds").send(request)
    if tick % 90 == 0:
        await runtime.session("stock-report", agent="reports").send("Count the stock.")
    if tick % 25 == 12:
        await runtime.kill(f"/sessions/default/{customer}")


async def _lose_a_reply(runtime: Runtime) -> None:
    """Makes an effect time out, so that the inbox opens with an uncertain effect in it."""
    session = runtime.session("refund-1", agent="refunds")
    await session.send("Please refund my lamp")
    async with aclosing(session.events(follow=True)) as events:
        asked = await anext(event async for event in events if event.type == "approval.requested")
    await session.approve(asked.payload["id"])
