"""Agents for the protocol's tests. The first is the default."""

import asyncio

from tests.support.world import World


async def echo(turn):
    return turn.inputs[0]


async def talk(turn):
    """Says three words, with a gate before each and an approval before the last."""
    world = World(turn.text)
    turn.phase("talking", 0.5)
    await world.wait("start")
    turn.emit("One 😀 ")
    await world.wait("middle")
    turn.emit("two ")
    await turn.approve("go on", preview={"some_key": 1})
    await world.wait("end")
    turn.emit("three.")
    return "One 😀 two three."


async def fickle(turn):
    """Says something else each time that it is started."""
    world = World(turn.text)

    async def think():
        text = "The answer is " + ["forty-two, I think", "six"][min(world.count("tries"), 2) - 1]
        turn.emit(text)
        await world.wait()
        return {"text": text}

    return await turn.step("think", think)


async def count(turn):
    async def one(number):
        await asyncio.sleep(0.001)
        return number

    for number in range(turn.inputs[0]):
        await turn.step("count", one, number)


async def grow(turn):
    return "x" * turn.inputs[0]


async def block(turn):
    World(turn.text).block()
    return "unblocked"


async def pay(turn):
    world = World(turn.text)

    def charge():
        world.write("charged")
        world.block()
        return "paid"

    return await turn.effect("charge", charge)


async def ask(turn):
    return bool(await turn.approve("proceed", preview=turn.text))


AGENTS = {agent.__name__: agent for agent in (echo, talk, fickle, count, grow, block, pay, ask)}
