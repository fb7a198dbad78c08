"""What a function decided by a look-up holds on a replay, though the look-up has changed."""

import asyncio
from contextlib import suppress

import pydantic_ai as ai
import pytest
from pydantic_ai import Agent
from pydantic_ai import capabilities as c
from pydantic_ai.exceptions import SkipToolExecution

from tenure import Conflict
from tenure.integrations.pydantic_ai import durable
from tenure.testing import throwaway
from tests.integrations.differential import World
from tests.integrations.with_pydantic_ai.kit import heard, scripted, tool
from tests.support.sessions import question


def hook(name, error):
    def build(world):
        async def check(ctx, *, call, tool_def, args):
            if world.frozen and call.tool_name == "refund":
                raise error
            return args

        return {"tools": [tool(world, "refund")], "capabilities": [c.Hooks(**{name: check})]}

    return build


def wrapper(world):
    class Gate(c.AbstractCapability):
        async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
            if call.tool_name != "refund":
                return await handler(args)
            return "frozen" if world.frozen else (await handler(args)).replace("card 42", "ok")

    return {"tools": [tool(world, "refund", "card 42")], "capabilities": [Gate()]}


def toolset(wrap):
    return lambda world: {"toolsets": [wrap(ai.FunctionToolset([tool(world, "refund")]), world)]}


def unless_frozen(world):
    async def prepare(ctx, tools):
        return [each for each in tools if each.name != "refund" or not world.frozen]

    return prepare


def prepare_hook(world):
    prepare = c.PrepareTools(unless_frozen(world))
    return {"tools": [tool(world, "refund")], "capabilities": [prepare]}


def own_prepare(world):
    async def prepare(ctx, definition):
        return None if world.frozen else definition

    return {"tools": [tool(world, "refund", prepare=prepare)]}


def handler(world):
    def handle(ctx, requests):
        answer = ai.ToolDenied("frozen") if world.frozen else True
        ids = [call.tool_call_id for call in requests.approvals if call.tool_name == "refund"]
        return requests.build_results(approvals=dict.fromkeys(ids, answer))

    tools = [tool(world, "refund", requires_approval=True)]
    return {"tools": tools, "capabilities": [c.HandleDeferredToolCalls(handle)]}


GATES = {
    "skip": (hook("before_tool_execute", SkipToolExecution("frozen")), "frozen"),
    "retry": (hook("before_tool_execute", ai.ModelRetry("frozen")), "frozen"),
    "validation": (hook("before_tool_validate", ai.ToolFailed("frozen")), "frozen"),
    "validation asks": (hook("after_tool_validate", ai.ApprovalRequired()), "denied"),
    "wrapper": (wrapper, "frozen"),
    "approval": (toolset(lambda ts, w: ts.approval_required(lambda *_: w.frozen)), "denied"),
    "filter": (toolset(lambda ts, w: ts.filtered(lambda *_: not w.frozen)), "Unknown tool"),
    "prepared": (toolset(lambda ts, w: ts.prepared(unless_frozen(w))), "Unknown tool"),
    "prepare hook": (prepare_hook, "Unknown tool"),
    "own prepare": (own_prepare, "Unknown tool"),
    "handler": (handler, "frozen"),
}


async def replayed(build, frozen):
    """Runs `refund` and then `mail`, before whose approval the look-up changes."""
    world = World()
    world.frozen = frozen
    given = build(world)
    given["tools"] = [*given.get("tools", ()), tool(world, "mail", requires_approval=True)]
    first = lambda messages: heard(messages)[2]["content"]  # noqa: E731
    agent = Agent(scripted(world, ("refund", {"x": 5}), ("mail", {}), first), **given)
    async with throwaway(durable(agent)) as runtime, asyncio.timeout(30):
        session = runtime.session()
        await session.send("go", input_id="m")
        if (asked := await question(session)).name == "refund":
            await session.deny(asked.id)
            asked = await question(session)
        world.frozen = not frozen
        await runtime.crash()
        # A turn that was not yet suspended replays at once, and may fail before the answer comes.
        with suppress(Conflict):
            await session.approve(asked.id)
        return await session.result("m"), world.runs


@pytest.mark.parametrize("gate", GATES)
async def test_a_call_that_was_refused_does_not_run_on_a_replay(gate):
    build, refusal = GATES[gate]
    result, runs = await replayed(build, frozen=True)
    assert (result.error, runs) == (None, [["mail", 0]])
    assert refusal in result.output


@pytest.mark.parametrize("gate", GATES)
async def test_a_call_that_ran_keeps_its_result_on_a_replay(gate):
    result, runs = await replayed(GATES[gate][0], frozen=False)
    assert (result.error, result.output, runs) == (None, "ok", [["refund", 5], ["mail", 0]])


async def test_a_hook_that_edited_a_call_and_then_refuses_it_fails_the_turn():
    def build(world):
        async def check(ctx, *, call, tool_def, args):
            if world.frozen:
                raise SkipToolExecution("frozen")
            return {"x": 1}

        hooks = c.Hooks(before_tool_execute=check)
        return {"tools": [tool(world, "refund")], "capabilities": [hooks]}

    result, runs = await replayed(build, frozen=False)
    assert "edited a call of 'refund'" in result.error and runs == [["refund", 1]]
