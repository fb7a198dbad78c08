"""The protocol's agents, and a few more that give the console something to show."""

import asyncio
from dataclasses import dataclass
from datetime import date
from typing import Literal

from tenure import Action
from tests.protocol import app
from tests.support.world import World


async def wait(turn):
    await turn.step("ponder", World(turn.text).wait)


async def limited(turn):
    await turn.step("call", World(turn.text).wait, limit="api")


async def parrot(turn):
    """Puts its input everywhere that an agent can put text."""
    turn.phase(turn.text)
    turn.emit(turn.text)
    await turn.approve(turn.text, preview={turn.text: turn.text})
    raise ValueError(turn.text)


async def transfer(turn):
    decision = await turn.approve("transfer", preview=turn.inputs[0], editable=True)
    return [decision.approved, decision.by, decision.reason, decision.arguments]


async def both(turn):
    return [bool(each) for each in await asyncio.gather(turn.approve("one"), turn.approve("two"))]


async def refund(turn):
    world = World(turn.text)

    async def send(usd):
        world.write(usd)
        await world.wait()

    return await turn.effect("refund", send, 42)


@dataclass
class Booking:
    name: str
    day: date
    guests: int
    meal: Literal["fish", "tofu"]
    outside: bool
    allergies: list[str]
    note: str | None = None


async def book(turn):
    return [await turn.ask(turn.text, type=Booking), await turn.receive("paid")]


async def chat(turn):
    if turn.text == "fail":
        raise ValueError("It was told to.")
    return turn.text


async def muse(turn):
    turn.keep_text()
    turn.emit("Let me think")
    await wait(turn)


async def pay(turn):
    return await turn.effect("pay", lambda: "paid", action=Action("bank"))


async def greet(turn):
    return await turn.tool("hello.greet", {"name": turn.text})


AGENTS = app.AGENTS | {
    agent.__name__: agent
    for agent in (wait, limited, parrot, transfer, both, refund, book, chat, muse, pay, greet)
}
