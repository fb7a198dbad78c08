"""Apart from the suite, so that the sidecar's start is not charged with the suite's imports."""

import asyncio
import ctypes
import time

import tenure
from benchmarks.systems.tenure import agent as three_steps


async def echo(turn: tenure.Turn) -> object:
    return turn.inputs[0]


async def linger(turn: tenure.Turn) -> None:
    await turn.step("wait", asyncio.sleep, 3600)


async def burn(turn: tenure.Turn) -> None:
    until = time.thread_time() + 0.05
    while time.thread_time() < until:
        sum(range(1000))


async def hog(turn: tenure.Turn) -> None:
    """Holds the GIL for as many seconds as its input says, as a call into C may."""
    await turn.step("hold", lambda: ctypes.PyDLL(None).sleep(int(turn.inputs[0])))


AGENTS = {"echo": echo, "linger": linger, "burn": burn, "hog": hog, "three_steps": three_steps}
