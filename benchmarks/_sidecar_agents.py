"""Apart from the suite, so that the sidecar's start is not charged with the suite's imports."""

import asyncio

import tenure


async def echo(turn: tenure.Turn) -> object:
    return turn.inputs[0]


async def linger(turn: tenure.Turn) -> None:
    await turn.step("wait", asyncio.sleep, 3600)


AGENTS = {"echo": echo, "linger": linger}
