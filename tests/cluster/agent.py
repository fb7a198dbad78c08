"""An agent that does as each input says. Its world is the working directory."""

import asyncio
import os
import time

from tests.support.world import World

world = World(".")


async def agent(turn):
    verb, _, what = turn.text.partition(" ")
    world.write(os.getpid(), "runners")
    if verb == "wait":
        turn.emit(what)
        await turn.step("wait", world.wait, what)
        await turn.effect("write", world.write, what)
    elif verb == "linger":
        await turn.effect("write", _write_and_wait, what)
    elif verb in ("asleep", "busy"):
        await turn.effect("write", _block, verb)
    elif verb == "limited":
        await turn.step("call", _write_and_wait, what, "gate", limit="api")
    elif verb == "ask":
        await turn.approve("go on")
    elif verb == "tell":
        for number in range(3):
            await turn.signal(f"to-{number}", "hello")
            await turn.send(f"to-{number}", f"say {what}", input_id="m")
    elif verb == "work":
        await turn.step("think", asyncio.sleep, 0.02)
        await turn.effect("write", _write_slowly, what)
    return what


async def _write_and_wait(what, gate=None):
    world.write(what)
    await world.wait(gate or what)


async def _write_slowly(what):
    await asyncio.sleep(0.05)
    world.write(what)


def _block(how):
    world.write(how)
    until = time.monotonic() + 10
    while time.monotonic() < until:
        if how == "asleep":
            time.sleep(0.1)
