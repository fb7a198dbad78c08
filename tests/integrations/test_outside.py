"""In each framework, the world changes before a replay, and a Stop comes between two turns."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

import agents as sdk
import pydantic_ai as ai
import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime

from tenure.integrations import current_turn
from tenure.integrations.conversation import recording
from tenure.testing import throwaway
from tests.integrations.differential import Case, World, compare, see_through
from tests.integrations.with_langgraph import kit as langgraph_kit
from tests.integrations.with_openai_agents import scripted as openai_kit
from tests.integrations.with_pydantic_ai import kit as pydantic_kit


@dataclass
class Order:
    total: int = 0
    stock: int = 0
    log: list = field(default_factory=list)


def pydantic_ai(world, make, find, refund, is_large=lambda: False):
    async def find_order(ctx: ai.RunContext[Order]):
        return await find(ctx.deps)

    async def pay_back(ctx: ai.RunContext[Order]):
        return await refund(ctx.deps)

    def reply(messages):
        is_new = messages[-1].parts[-1].part_kind == "user-prompt"
        return ("pay_back", {}) if is_new else pydantic_kit.last_result(messages)

    model = pydantic_kit.scripted(world, ("find_order", {}), ("pay_back", {}), reply)
    guarded = ai.FunctionToolset([pay_back]).approval_required(lambda *_: is_large())
    agent = ai.Agent(model, deps_type=Order, tools=[find_order], toolsets=[guarded])
    return pydantic_kit.both(world, agent, deps=lambda turn: make())


def openai_agents(world, make, find, refund, is_large=lambda: False):
    @sdk.function_tool
    async def find_order(ctx: sdk.RunContextWrapper[Order]):
        return await find(ctx.context)

    @sdk.function_tool(needs_approval=lambda *_: is_large())
    async def pay_back(ctx: sdk.RunContextWrapper[Order]):
        return await refund(ctx.context)

    def reply(items):
        if items[-1].get("role") == "user":
            return openai_kit.call("pay_back", "again")
        return openai_kit.echo(items)

    model = openai_kit.Scripted(world, *map(openai_kit.call, ["find_order", "pay_back"]), reply)
    agent = sdk.Agent("a", model=model, tools=[find_order, pay_back])
    return openai_kit.both(world, agent, context=make)


def langgraph(world, make, find, refund, is_large=None):
    async def find_order(runtime: ToolRuntime[Order]):
        """Finds it."""
        return await find(runtime.context)

    async def pay_back(runtime: ToolRuntime[Order]):
        """Refunds it."""
        return await refund(runtime.context)

    def script(messages):
        if messages[-1].name == "pay_back":
            return messages[-1].text
        return [("pay_back" if messages[1:] else "find_order", {})]

    model = langgraph_kit.Scripted(world=world, script=script)
    graph = create_agent(model, [find_order, pay_back], context_schema=Order)
    return langgraph_kit.both(world, graph, context=make)


FRAMEWORKS = pytest.mark.parametrize("framework", [pydantic_ai, openai_agents, langgraph])


@FRAMEWORKS
async def test_a_replay_keeps_to_what_the_first_run_saw_of_the_world(framework):
    def build(world):
        async def find(order):
            order.total = world.outside("price", 500, 1)
            order.stock -= 1
            order.log.append("found")
            return "Found."

        async def refund(order):
            world.ran("refund", order.total)
            return repr(order)

        def load():
            """From a database, which by the time of a replay has other changes."""
            return Order(stock=10, total=world.outside("total", 0, 7))

        return framework(world, load, find, refund, lambda: world.outside("limit", True, False))

    await compare(Case("The world", build, expect=["Order(total=500, stock=9, log=['found'])"]))


@FRAMEWORKS
@pytest.mark.parametrize("is_one_object", [False, True])
async def test_what_a_tool_changed_is_there_after_a_stop(framework, is_one_object):
    one, waiting = Order(), asyncio.Event()

    async def find(order):
        order.total += 500
        order.log.append("found")
        return "Found."

    async def refund(order):
        if not waiting.is_set():
            waiting.set()
            await (current_turn().approve("Stop here") if recording() else asyncio.Event().wait())
        return repr(order)

    # Alone, whoever goes on after a cancel passes the same object again.
    own = Order()
    run = asyncio.ensure_future(framework(World(), lambda: own, find, refund).alone("go"))
    await waiting.wait()
    run.cancel()
    with suppress(asyncio.CancelledError):
        await run

    waiting.clear()
    agents = framework(world := World(), (lambda: one) if is_one_object else Order, find, refund)
    async with throwaway(agents.durable()) as runtime:
        assert (await see_through(session := runtime.session(), "go", world)).outcome == "cancelled"
        if not is_one_object:
            await runtime.restart()
        assert (await see_through(session, "go on", world)).output == repr(own)
    assert own == Order(total=500, log=["found"])
