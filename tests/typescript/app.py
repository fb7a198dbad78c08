import asyncio
import os
import signal
from pathlib import Path


async def echo(turn):
    return turn.inputs[0]


async def dies_once(turn):
    """Its host is killed in mid-answer, and the step then says something else."""

    async def answer():
        first = not Path("died").exists()
        turn.emit("Hello 😀, ")
        turn.emit("wrong 😀" if first else "right 😁")
        while first and not Path("heard").exists():
            await asyncio.sleep(0.01)
        if first:
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        while not Path("heard again").exists():
            await asyncio.sleep(0.01)
        turn.emit(".")

    await turn.step("answer", answer)
    return "done"


async def asks(turn):
    return bool(await turn.approve("refund"))


AGENTS = {"echo": echo, "dies_once": dies_once, "asks": asks}
