"""A user's program, for tests to kill: `python -m tests.faults.crash.app SETTINGS`.

It makes the calls that come on stdin, as `[agent, method, arguments]` on the session that is named
after that agent. It prints a line when it is ready and after each call, and stops on SIGTERM.
"""

import asyncio
import json
import os
import signal
import sys

import tenure
from tests.support.world import World

world = World(".")


async def worker(turn):
    await turn.step("read", world.write, turn.text, "reads")
    await turn.effect("pay", world.write, turn.text)
    return await turn.step("think", think, turn.text)


async def think(text):
    await world.wait()
    return text


async def asker(turn):
    try:
        [answer] = await asyncio.gather(
            turn.approve("refund", preview={"order": turn.text}), return_exceptions=True
        )
    finally:
        await turn.effect("refund", world.write, turn.text)
    return answer.approved


async def payer(turn):
    """Its input says how the effect is declared, and whether the gate comes before its line."""

    def pay():
        if "unsent" in turn.text:
            world.block()
        world.write(tenure.action_id())
        world.block()
        return "paid"

    def find(action_id):
        return tenure.Done("found") if action_id in world.lines() else tenure.NotDone

    reconcile = find if "reconcile" in turn.text else None
    return await turn.effect("pay", pay, idempotent="idempotent" in turn.text, reconcile=reconcile)


async def killer(turn):
    def pay_and_die():
        world.write("paid")
        os.kill(os.getpid(), signal.SIGKILL)

    await turn.effect("pay", pay_and_die)


async def echo(turn):
    return turn.text


AGENTS = {agent.__name__: agent for agent in (worker, asker, payer, killer, echo)}


async def obey(runtime):
    lines = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(lines)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lines.feed_eof)
    print("ready", flush=True)
    async for line in lines:
        agent, method, arguments = json.loads(line)
        print(await getattr(runtime.session(agent, agent=agent), method)(**arguments), flush=True)


async def main():
    try:
        async with tenure.open(AGENTS, **json.loads(sys.argv[1])) as runtime:
            await obey(runtime)
    except tenure.TenureError as error:
        print(error.code, error, flush=True)


if __name__ == "__main__":
    asyncio.run(main())
