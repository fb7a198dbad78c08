"""Sub-agents and summarisers: they are recorded wherever they run, and count against limits."""

import asyncio

import pydantic_ai as ai
import pytest
from pydantic_ai import Agent, RunContext

from tenure.integrations.pydantic_ai import durable
from tenure.testing import throwaway
from tests.integrations.differential import World
from tests.integrations.with_pydantic_ai.kit import both, last_result, scripted, tool
from tests.support.sessions import outcome_of, output, output_of, payloads, question


@pytest.fixture
def world():
    return World()


async def test_an_agent_on_a_threads_own_loop_is_recorded_and_may_ask(world):
    mail = tool(world, "mail", "sent", requires_approval=True)
    clerk = Agent(scripted(world, ("mail", {}), last_result), tools=[mail])

    def delegate() -> str:
        return asyncio.run(clerk.run("go")).output

    agent = Agent(scripted(world, ("delegate", {}), last_result), tools=[delegate])
    async with throwaway(durable(agent)) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        await session.approve((await question(session)).id)
        assert await output(session, "m") == "sent"
        names = [each["name"] for each in await payloads(session, "item.completed")]
    assert names.count("spend") == len(world.requests) == 4


async def test_a_streamed_run_on_a_threads_own_loop_is_refused(world):
    async def stream():
        async with Agent(scripted(world, "Found.")).run_stream("go") as streamed:
            return await streamed.get_output()

    def delegate() -> str:
        return asyncio.run(stream())

    async with throwaway(durable(Agent(scripted(world, ("delegate", {})), tools=[delegate]))) as rt:
        assert "thread's own event loop" in (await outcome_of(rt.session())).error


async def test_a_run_outside_a_turn_is_still_named_by_its_variable(world):
    durable(Agent(scripted(world, "a")))
    clerk = Agent(scripted(world, "a"))
    await clerk.run("go")
    assert clerk.name == "clerk"


def fanning_out(world, limit):
    limits = ai.UsageLimits(request_limit=limit)
    clerk = Agent(scripted(world, ("look", {}), "Found."), tools=[tool(world, "look")])

    async def delegate(ctx: RunContext, n: int) -> str:
        return (await clerk.run("go", usage=ctx.usage, usage_limits=limits)).output

    async def count(ctx: RunContext) -> list[int]:
        return [ctx.usage.requests, ctx.usage.tool_calls, ctx.usage.total_tokens]

    model = scripted(world, [("delegate", {"n": n}) for n in range(4)], ("count", {}), last_result)
    tools = [delegate, ai.Tool(count, requires_approval=True)]
    return both(world, Agent(model, tools=tools), tenure={"stream": False}, usage_limits=limits)


async def test_concurrent_sub_agents_share_a_limit(world):
    async with throwaway(fanning_out(world, 5).durable()) as runtime:
        assert "UsageLimitExceeded" in (await outcome_of(runtime.session())).error
    assert len(world.requests) <= 5


async def test_a_replay_counts_each_concurrent_sub_agent_once(world):
    assert await fanning_out(World(), 50).alone("go") == "[10, 8, 100]"
    async with throwaway(fanning_out(world, 50).durable()) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        asked = await question(session)
        await runtime.crash()
        await session.approve(asked.id)
        assert await output(session, "m") == "[10, 8, 100]"


@pytest.mark.parametrize("limit", [10, None], ids=["ahead", "when refused"])
async def test_a_summariser_counts_in_the_runs_usage(world, limit):
    async def count(ctx: RunContext) -> int:
        return ctx.usage.requests

    def reply(messages):
        if messages[-1].parts[-1].part_kind == "tool-return":
            return last_result(messages)
        if messages[-1].parts[-1].content == "first":
            return "Hello. " * 50
        if "Hello." in repr(messages):
            return ai.ModelHTTPError(400, "scripted", {"code": "context_length_exceeded"})
        return ("count", {})

    agent = Agent(scripted(world, reply), tools=[ai.Tool(count, requires_approval=True)])
    options = {"max_history_tokens": limit, "summarize": scripted(world, "A greeting.")}
    async with throwaway(durable(agent, stream=False, **options)) as runtime:
        await output_of(session := runtime.session(), "first")
        await session.send("second", input_id="m")
        asked = await question(session)
        await runtime.crash()
        await session.approve(asked.id)
        assert await output(session, "m") == "2"
