"""Copied to a gateway's folder, from where only the runtime environment can bring it to a node."""

import asyncio
import os

from tests.support.world import World

VERSION = 1


async def where(turn):
    return {"pid": os.getpid(), "version": VERSION, "files": sorted(os.listdir())}


async def paying(turn):
    world = World(turn.metadata["world"])

    async def pay():
        await world.wait()
        return world.write(turn.session_id)

    await turn.effect("pay", pay)
    await turn.step("rest", asyncio.sleep, 0)
    return os.getpid()


async def waiting(turn):
    await World(turn.metadata["world"]).wait()
    return turn.text


async def asking(turn):
    await turn.approve("ok?")
    return VERSION


async def blocking(turn):
    World(turn.metadata["world"]).block()
    return turn.text


AGENTS = {
    "where": where,
    "asking": asking,
    "blocking": blocking,
    "paying": paying,
    "waiting": waiting,
}
