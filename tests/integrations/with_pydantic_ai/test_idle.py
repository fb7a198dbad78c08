"""A run that only waits gives up its slot at once."""

import asyncio

import pydantic_ai as ai
import pytest
from pydantic_ai.capabilities import Hooks

from tenure.integrations.pydantic_ai import durable
from tenure.integrations.pydantic_ai.idle import is_idle
from tenure.testing import throwaway
from tenure.turn.replay import delivery
from tests.integrations.differential import World
from tests.integrations.with_pydantic_ai.kit import scripted, tool
from tests.support.sessions import logged


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("first", ["pay", "delegate"])
async def test_the_frameworks_own_tasks_keep_no_slot(first, stream, monkeypatch):
    monkeypatch.setattr(delivery, "SUSPEND_OWN_CODE_AFTER", 3600)
    pay = tool(world := World(), "pay", requires_approval=True)

    async def delegate():
        await ai.Agent(scripted(world, ("pay", {})), tools=[pay]).run("go")

    agent = ai.Agent(scripted(world, (first, {})), tools=[pay, delegate])
    async with throwaway(durable(agent, stream=stream)) as runtime:
        await (session := runtime.session()).send("go")
        assert await logged(session, "turn.suspended")


async def test_a_hook_that_waits_for_an_event_is_not_idle():
    tasks, released = asyncio.Queue(), asyncio.Event()

    async def hook(ctx, request_context):
        tasks.put_nowait(asyncio.current_task())
        await released.wait()
        return request_context

    agent = ai.Agent(scripted(World(), "Hi."), capabilities=[Hooks(before_model_request=hook)])
    running = asyncio.create_task(agent.run("go"))
    assert not is_idle(await tasks.get())
    released.set()
    await running
