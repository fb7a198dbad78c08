"""`sys.exit` in agent code ends at most its turn. One that left the loop would end this test."""

import asyncio
import sys

import anyio
import pytest

import tenure
from tests.support.sessions import outcome_of, output_of, question


async def leave():
    await asyncio.sleep(0)
    sys.exit(2)


async def gathered():
    await asyncio.gather(leave())


async def in_a_task_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(leave())


async def in_an_anyio_group():
    async with anyio.create_task_group() as group:
        group.start_soon(leave)


async def in_a_thread_of_a_task():
    await asyncio.wait_for(asyncio.create_task(asyncio.to_thread(sys.exit, 2)), 60)


async def while_it_is_cancelled():
    async def wait():
        try:
            await asyncio.Event().wait()
        finally:
            sys.exit(2)

    task = asyncio.create_task(wait())
    await asyncio.sleep(0)
    task.cancel()
    await task


def in_a_sync_function():
    sys.exit(2)


IN_TASKS = [
    gathered,
    in_a_task_group,
    in_an_anyio_group,
    in_a_thread_of_a_task,
    while_it_is_cancelled,
]
each_way = pytest.mark.parametrize("exits", [leave, in_a_sync_function, *IN_TASKS])


@pytest.mark.parametrize("exits", IN_TASKS)
async def test_in_the_agents_own_tasks_it_fails_the_turn(home, exits):
    async def agent(turn):
        return await exits() if turn.text == "exit" else "fine"

    async with tenure.open(agent, home=home) as runtime:
        result = await outcome_of(runtime.session("s"), "exit")
        assert result.outcome == "failed" and "SystemExit" in result.error
        assert await output_of(runtime.session("s")) == "fine"


@each_way
async def test_in_a_gathered_step_it_fails_the_step(home, exits):
    async def agent(turn):
        try:
            await asyncio.gather(turn.step("tool", exits))
        except RuntimeError as error:
            return str(error)

    async with tenure.open(agent, home=home) as runtime:
        assert "SystemExit" in await output_of(runtime.session("s"))


@each_way
async def test_in_a_gathered_effect_it_leaves_the_effect_in_doubt(home, exits):
    async def agent(turn):
        await asyncio.gather(turn.effect("tool", exits, reconcile=lambda id: gathered()))

    async with tenure.open(agent, home=home) as runtime:
        await runtime.session("s").send("go")
        assert (await question(runtime.session("s"))).reason.count("SystemExit") == 2
