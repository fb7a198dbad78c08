"""What a function decided by a look-up holds on a replay, though the look-up has changed."""

import pytest
from agents import Agent, function_tool, handoff

from tenure.integrations.openai_agents import durable
from tenure.testing import throwaway
from tests.integrations.with_openai_agents.scripted import Scripted, call
from tests.integrations.with_openai_agents.server_cases import Files, reading
from tests.support.sessions import output, question


def mailing(world):
    @function_tool(needs_approval=True)
    async def mail():
        world.ran("mail")

    return mail


def first_result(items):
    return str(items[2]["output"])


async def replayed(world, agent, **options):
    """The look-up changes before the approval of `mail`. Any other is denied."""
    async with throwaway(durable(agent, **options)) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        if (asked := await question(session)).name != "mail":
            await session.deny(asked.id)
            asked = await question(session)
        world.flag = not world.flag
        await runtime.crash()
        await session.approve(asked.id)
        return await output(session, "m")


@pytest.mark.parametrize("read_only", [[], ["pay"]])
@pytest.mark.parametrize(
    ("setting", "flag", "heard", "runs"),
    [
        ("needs_approval", True, "denied", [["mail"]]),
        ("needs_approval", False, "paid", [["pay"], ["mail"]]),
        ("is_enabled", True, "paid", [["pay"], ["mail"]]),
    ],
)
async def test_a_tools_policy_is_not_asked_again(world, read_only, setting, flag, heard, runs):
    @function_tool(**{setting: lambda *_: world.flag})
    async def pay():
        world.ran("pay")
        return "paid"

    world.flag, model = flag, Scripted(world, call("pay"), call("mail"), first_result)
    agent = Agent("a", model=model, tools=[pay, mailing(world)])
    assert heard in await replayed(world, agent, read_only=read_only)
    assert world.runs == runs


async def test_a_handoff_that_was_enabled_is_so_on_a_replay(world):
    world.flag = True
    clerk = Agent("clerk", model=Scripted(world, call("mail"), "Sent."), tools=[mailing(world)])
    way = handoff(clerk, is_enabled=lambda *_: world.flag)
    agent = Agent("a", model=Scripted(world, call("transfer_to_clerk")), handoffs=[way])
    assert await replayed(world, agent) == "Sent."


@pytest.mark.parametrize("later", ["down", "empty"])
async def test_a_servers_tools_are_not_listed_again(world, later):
    class Changing(Files):
        async def list_tools(self, *given):
            if world.flag and later == "down":
                raise ConnectionError("It is down.")
            return [] if world.flag else await super().list_tools(*given)

    world.flag = False
    model = Scripted(world, call("read", path="a"), call("transfer_to_clerk"))
    clerk = Agent(
        "clerk", model=Scripted(world, call("mail"), first_result), tools=[mailing(world)]
    )
    agent = Agent("a", model=model, mcp_servers=[Changing(reading(world))], handoffs=[clerk])
    assert "in a" in await replayed(world, agent)
    assert world.runs == [["read", "a"], ["mail"]]
