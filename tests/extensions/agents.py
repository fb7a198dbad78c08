"""An agent that calls the tools that its input names, and a host for it that can be killed."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

import tenure


async def attempt(call):
    try:
        return await call
    except tenure.TenureError as error:
        outcome = getattr(error, "outcome", "rejected")
        return {"outcome": outcome, "code": error.code, "message": str(error)}


async def caller(turn):
    """An input is `[name, arguments]`, or a list of those to run at once."""
    (order,) = turn.inputs
    if isinstance(order[0], list):
        return await asyncio.gather(*(attempt(turn.tool(*each)) for each in order))
    name, arguments, *how = order
    return await attempt(turn.tool(name, arguments, **dict(*how)))


class Bench:
    """Makes tool calls through `caller`, and reads what they recorded."""

    def __init__(self, runtime):
        self.runtime = runtime

    async def start(self, *order, session="s", **options):
        handle = self.runtime.session(session, **options)
        receipt = await handle.send(list(order))
        return asyncio.ensure_future(handle.result(receipt.input_id))

    async def call(self, *order, **options):
        result = await (await self.start(*order, **options))
        assert result.outcome == "succeeded", result.error
        return result.output

    async def events(self, type, session="s"):
        return [e.payload async for e in self.runtime.session(session).events() if e.type == type]

    async def outcomes(self, session="s"):
        finished = await self.events("tool.finished", session)
        return [each["outcome"] for each in finished if not each["helper"]]

    async def decisions(self, session="s"):
        decided = await self.events("broker.decided", session)
        return [(each["stage"], each["decision"]) for each in decided]

    async def budget(self, session="s"):
        return (await self.runtime.session(session).snapshot()).budget

    async def nodes(self):
        branches = (await self.runtime.tree()).children
        return [node for each in branches if each.path == "/extensions" for node in each.children]


@asynccontextmanager
async def bench_at(home, agent=caller, **settings):
    async with tenure.open(agent, home=home, **settings) as runtime:
        yield Bench(runtime)


def host_command(home, order, **options):
    return [sys.executable, "-m", __name__, home, json.dumps(order), json.dumps(options)]


async def main(home, order, options):
    async with bench_at(home) as bench:
        await bench.call(*json.loads(order), **json.loads(options))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
