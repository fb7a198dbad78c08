"""A restored session shares a past with its original, which went on without it."""

import pytest

import tenure
from tests.maintenance.clerk import command
from tests.support.sessions import output, output_of, question
from tests.support.waiting import eventually
from tests.support.world import World


async def parent(turn):
    await turn.approve("delegate")
    return await turn.child("child", "refund")


async def child(turn):
    await turn.effect("write", World(".").write, turn.text)


async def test_a_copys_sub_agent_asks_before_an_effect_that_the_originals_may_have_run(world):
    agents = {"parent": parent, "child": child}
    async with tenure.open(agents) as runtime:
        session = runtime.session("s")
        await session.send("go", input_id="m")
        approval = await question(session)
        await command("backup", "copy")
        await session.approve(approval.id)
        await output(session, "m")
    async with tenure.open(agents, home="copy") as runtime:
        await runtime.session("s").approve(approval.id)

        async def asked_or_repeated():
            return await runtime.pending() or world.lines()[1:]

        [confirmation] = await eventually(asked_or_repeated)
        assert world.lines() == ["refund"]
        assert confirmation.kind == "confirmation"


@pytest.mark.parametrize("what", ["action", "approval"])
async def test_a_copy_hands_out_no_id_that_its_original_used_for_something_else(what):
    async def agent(turn):
        if turn.text == "approval":
            await turn.approve("pay")
        return await turn.effect("pay", tenure.action_id)

    async def next_id(runtime):
        if what == "action":
            return await output_of(runtime.session("s"), what)
        await runtime.session("s").send(what)
        return (await question(runtime.session("s"))).id

    async with tenure.open(agent) as runtime:
        await output_of(runtime.session("s"))
        await command("backup", "copy")
        original = await next_id(runtime)
    async with tenure.open(agent, home="copy") as runtime:
        assert await next_id(runtime) != original
