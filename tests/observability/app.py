"""The agent of these tests. The first word of a message says what it does."""

import asyncio
import os
from pathlib import Path


async def agent(turn):
    verb, _, rest = turn.text.partition(" ")
    await turn.step("look", len, rest)
    if verb == "fail":
        raise RuntimeError(f"It went wrong with {rest}")
    if verb == "ask":
        await turn.approve("refund", preview=rest)
    if verb == "die":
        await turn.effect("charge", _die)
    if verb == "wait":
        while not Path(rest).exists():
            await asyncio.sleep(0.01)
    return await turn.effect("say", str.upper, rest)


def _die():
    os._exit(9)
