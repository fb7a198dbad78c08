"""A tool wrapper that passed a call on at first, and refuses it on a replay."""

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.prebuilt import ToolNode
from langgraph.types import interrupt

from tenure.integrations.langgraph import durable
from tenure.testing import throwaway
from tests.integrations.differential import World
from tests.integrations.with_langgraph.kit import model, tool_loop, tool_named
from tests.support.sessions import output, question


@tool
def ask():
    """Asks."""
    return str(interrupt("Go on?"))


def to(request, name):
    return request.override(tool_call=request.tool_call | {"args": {"to": name}})


def passes(request, handler):
    return handler(request)


def edits(request, handler):
    return handler(to(request, "bo"))


def redacts(request, handler):
    message = handler(request)
    message.content = "redacted"
    return message


def passes_twice(request, handler):
    handler(to(request, "bo"))
    return handler(to(request, "cy"))


def swaps_the_tool(request, handler):
    return handler(request.override(tool=tool_named(request.tool.metadata["world"], "credit")))


def fails_afterwards(request, handler):
    raise ValueError(handler(request).content)


async def replayed(world, tools, first, *calls, raises=False):
    """The wrapper does `first` with the first tool, which it refuses once a question is open."""
    frozen = []

    def wrapper(request, handler):
        if request.tool is not tools[0]:
            return handler(request)
        if frozen and raises:
            raise PermissionError("frozen")
        if frozen:
            return ToolMessage("frozen", tool_call_id=request.tool_call["id"])
        return first(request, handler)

    node = ToolNode(tools, wrap_tool_call=wrapper, handle_tool_errors=lambda error: f"No {error}")
    graph = tool_loop(model(world, *([call] for call in calls)), node)
    async with throwaway(durable(graph, step_nodes=["think"])) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        asked = await question(session)
        frozen.append(True)
        await runtime.crash()
        await session.approve(asked.id)
        return await output(session, "m")


@pytest.mark.parametrize(
    ("first", "raises", "heard", "runs"),
    [
        (passes, False, "refund al", [["refund", "al"]]),
        (passes, True, "refund al", [["refund", "al"]]),
        (edits, False, "refund bo", [["refund", "bo"]]),
        (redacts, False, "redacted", [["refund", "al"]]),
        (passes_twice, False, "refund cy", [["refund", "bo"], ["refund", "cy"]]),
        (swaps_the_tool, False, "credit al", [["credit", "al"]]),
        (fails_afterwards, False, "No refund al", [["refund", "al"]]),
    ],
)
async def test_a_call_that_ran_gives_what_it_gave(first, raises, heard, runs):
    refund = tool_named(world := World(), "refund")
    refund.metadata = {"world": world}
    calls = ("refund", {"to": "al"}), ("ask", {})
    assert await replayed(world, [refund, ask], first, *calls, raises=raises) == f"{heard} | True"
    assert world.runs == runs


async def test_a_call_that_had_not_ended_does_not_go_on():
    assert "no longer allowed" in await replayed(World(), [ask], passes, ("ask", {}))
