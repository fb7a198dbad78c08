"""A replay has the tools that were listed at first, whatever has become of their source."""

import pydantic_ai as ai
import pytest
from fastmcp import FastMCP
from pydantic_ai.mcp import MCPToolset

from tenure.integrations.pydantic_ai import durable
from tenure.testing import throwaway
from tests.integrations.differential import World
from tests.integrations.with_pydantic_ai.kit import heard, scripted, tool
from tests.support.sessions import output, question


def results(messages):
    parts = (part for part in heard(messages) if part["part_kind"] == "tool-return")
    return " ".join(part["content"] if part["outcome"] == "success" else "retry" for part in parts)


async def replayed(world, toolset, *replies):
    """The source changes during the first approval, and is as it was once that call has run."""
    world.changed = False

    async def mail():
        world.changed = False
        return "sent"

    tools = [ai.Tool(mail, requires_approval=True)]
    agent = ai.Agent(scripted(world, *replies, results), tools=tools, toolsets=[toolset])
    async with throwaway(durable(agent)) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        asked = await question(session)
        world.changed = True
        await runtime.crash()
        await session.approve(asked.id)
        return await output(session, "m")


def dynamic(world, later, per_run_step=True, **options):
    def tools(ctx):
        return (
            later(world) if world.changed else ai.FunctionToolset([tool(world, "pay", **options)])
        )

    return ai.toolsets.DynamicToolset(tools, per_run_step=per_run_step)


def down(world):
    raise ConnectionError("The catalogue is down.")


def gone(world):
    return None


def reshaped(world):
    async def pay(x: str):
        world.ran("the new pay")

    return ai.FunctionToolset([pay])


def marked(world):
    marks = ai.tools.ToolAnnotations(read_only=True)
    return ai.FunctionToolset([tool(world, "pay", "paid again", annotations=marks)])


@pytest.mark.parametrize("per_run_step", [True, False])
@pytest.mark.parametrize("later", [down, gone, reshaped, marked])
async def test_a_dynamic_toolsets_calls_keep_their_results(later, per_run_step):
    toolset = dynamic(world := World(), later, per_run_step, args_validator=lambda ctx, x: None)
    calls = ("pay", {"x": "many"}), ("pay", {"x": 5}), ("mail", {})
    assert await replayed(world, toolset, *calls) == "retry ok sent"
    assert world.runs == [["pay", 5]]


async def test_an_approved_call_does_not_run_a_tool_that_has_changed_its_arguments():
    toolset = dynamic(world := World(), reshaped, requires_approval=True)
    assert await replayed(world, toolset, ("pay", {"x": 5})) == "retry"
    assert world.runs == []


async def test_a_source_that_stays_down_fails_the_turn_with_its_own_error():
    with pytest.raises(AssertionError, match="The catalogue is down"):
        await replayed(world := World(), dynamic(world, down, requires_approval=True), ("pay", {}))


@pytest.mark.parametrize("is_dynamic", [False, True])
async def test_a_server_that_is_down_does_not_alter_a_replay(is_dynamic):
    world, bank = World(), FastMCP("bank")

    @bank.tool(annotations={"readOnlyHint": True})
    async def pay() -> str:
        world.ran("pay")
        return "paid"

    class Flaky(MCPToolset):
        async def __aenter__(self):
            return down(world) if world.changed else await super().__aenter__()

    server = Flaky(bank)
    toolset = (lambda ctx: server) if is_dynamic else server
    assert await replayed(world, toolset, ("pay", {}), ("mail", {})) == "paid sent"
    assert world.runs == [["pay"]]
