"""What a Stop, a restart or a failure leaves of a graph's work."""

import asyncio
import operator
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send, interrupt

from tenure.integrations.langgraph import durable
from tenure.integrations.models import hosted_among
from tenure.integrations.transcript import NOT_STARTED, UNKNOWN
from tenure.testing import throwaway
from tests.integrations.differential import World
from tests.integrations.with_langgraph.kit import Scripted, chain, model, tool_loop, tool_named
from tests.support.sessions import outcome_of, output, output_of, question


class Order(TypedDict, total=False):
    ask: bool


class Books(Order, total=False):
    total: Annotated[int, operator.add]
    done: list


def confirm(state):
    if state["ask"]:
        interrupt("Go on?")


def init(state):
    return {"done": state.get("done", [])}


async def after_stops(agent, stopped, last, times=1):
    """Stops some turns at their question, and gives the output of the next."""
    async with throwaway(agent) as runtime:
        session = runtime.session()
        for _ in range(times):
            receipt = await session.send(stopped)
            await question(session)
            await session.interrupt()
            await session.result(receipt.input_id)
        return await output_of(session, last)


def recalling(*calls):
    """A model that makes these calls for "go", and otherwise says which results it has heard."""

    def script(messages):
        if messages[-1].text == "go":
            return list(calls)
        return " | ".join(each.text for each in messages if each.type == "tool")

    return Scripted(world=World(), script=script)


@pytest.mark.parametrize(("ends", "heard"), [("well", "refunded"), ("badly", UNKNOWN)])
async def test_a_call_that_a_node_of_ones_own_has_run_is_not_called_unstarted(ends, heard):
    began, stopped = asyncio.Event(), asyncio.Event()

    async def tools(state):
        began.set()
        if ends == "badly":
            raise KeyError("refnud")
        await stopped.wait()
        id = state["messages"][-1].tool_calls[0]["id"]
        return {"messages": [ToolMessage("refunded", tool_call_id=id)]}

    graph = tool_loop(recalling(("refund", {})), tools)
    async with throwaway(durable(graph, step_nodes=["think"], effect_nodes=["tools"])) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        await began.wait()
        if ends == "well":
            await session.interrupt()
            stopped.set()
        await session.result("m")
        assert await output_of(session, "and?") == heard


async def test_an_effect_node_that_only_asked_for_a_call_has_not_run_it():
    graph = tool_loop(recalling(("refund", {})), lambda state: interrupt("Go on?"))
    agent = durable(graph, step_nodes=["tools"], effect_nodes=["think"])
    assert await after_stops(agent, "go", "and?") == NOT_STARTED


@pytest.mark.parametrize("is_sync", [False, True])
async def test_a_stop_inside_a_sub_agent_is_no_failure_that_its_tool_can_catch(is_sync):
    began, stopped, caught = asyncio.Event(), asyncio.Event(), []

    async def work(state):
        began.set()
        await stopped.wait()

    inner = chain(Order, work, confirm)

    def in_thread():
        """Bills."""
        try:
            return inner.invoke({"ask": True})
        except Exception as error:
            caught.append(error)

    async def on_loop():
        """Bills."""
        try:
            return await inner.ainvoke({"ask": True})
        except Exception as error:
            caught.append(error)

    graph = create_agent(recalling(("bill", {})), [tool("bill")([on_loop, in_thread][is_sync])])
    async with throwaway(durable(graph, step_nodes=["confirm"])) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        await began.wait()
        await session.interrupt()
        stopped.set()
        await session.result("m")
        assert "It failed" not in await output_of(session, "and?")
    assert caught == []


@pytest.mark.parametrize("how", ["answers", "raises", "sync"])
async def test_a_call_that_a_wrapper_refused_does_not_run_on_a_replay(how):
    world, frozen = World(), [True]

    def refuse(request):
        if how == "raises":
            raise PermissionError("frozen")
        return ToolMessage("frozen", tool_call_id=request.tool_call["id"])

    def sync_gate(request, handler):
        return refuse(request) if frozen and request.tool.name == "refund" else handler(request)

    async def gate(request, handler):
        if frozen and request.tool.name == "refund":
            return refuse(request)
        return await handler(request)

    @tool
    def ask():
        """Asks."""
        return str(interrupt("Go on?"))

    wrapper = {"wrap_tool_call": sync_gate} if how == "sync" else {"awrap_tool_call": gate}
    node = ToolNode([tool_named(world, "refund"), ask], handle_tool_errors="frozen", **wrapper)
    graph = tool_loop(model(world, [("refund", {})], [("ask", {})]), node)
    async with throwaway(durable(graph, step_nodes=["think"])) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        asked = await question(session)
        frozen.clear()
        await runtime.crash()
        await session.approve(asked.id)
        assert await output(session, "m") == "frozen | True"
    assert not world.runs


@pytest.mark.parametrize("kind", ["step_nodes", "effect_nodes"])
@pytest.mark.parametrize("where", ["here", "in a subgraph", "on a copy"])
async def test_a_change_in_place_outlasts_a_stop(kind, where):
    def refund(state):
        state["done"].append("refund")

    if where == "on a copy":
        builder = StateGraph(Books).add_node(init).add_sequence([refund, confirm])
        builder.add_conditional_edges("init", lambda state: Send("refund", {"done": []}))
        graph = builder.add_edge(START, "init").compile()
    elif where == "here":
        graph = chain(Books, init, refund, confirm)
    else:
        graph = chain(Books, init, ("sub", chain(Books, refund, confirm)))
    marks = {"step_nodes": ["init", "confirm"], "effect_nodes": []}
    marks[kind].append("refund")
    state = await after_stops(durable(graph, **marks), {"ask": True}, {"ask": False}, times=2)
    assert state["done"] == ([] if where == "on a copy" else ["refund"] * 3)


async def test_a_subgraphs_memory_outlasts_a_stop():
    seen = []

    def pay(state):
        seen.append(state["total"])
        return {"total": 500}

    async def main(state):
        return await inner.ainvoke(state)

    inner = chain(Books, pay, confirm, checkpointer=True)
    for node in (inner, main):
        steps = ["confirm", "sub"] if node is main else ["confirm"]
        agent = durable(chain(Order, ("sub", node)), effect_nodes=["pay"], step_nodes=steps)
        await after_stops(agent, {"ask": True}, {"ask": False}, times=2)
    assert seen == [0, 500, 1000] * 2


async def test_a_sub_agents_memory_has_a_result_for_each_call_after_a_stop():
    paid = asyncio.Event()

    @tool
    async def pay():
        """Pays."""
        paid.set()
        return "paid"

    @tool
    async def mail():
        """Mails."""
        await paid.wait()
        return interrupt("Go on?")

    class Job(TypedDict):
        text: str

    async def main(state):
        answer = await inner.ainvoke({"messages": [("user", state["text"])]})
        return {"text": answer["messages"][-1].text}

    inner = create_agent(recalling(("pay", {}), ("mail", {})), [pay, mail], checkpointer=True)
    agent = durable(chain(Job, main), step_nodes=["main"])
    assert await after_stops(agent, {"text": "go"}, {"text": "and?"}) == {
        "text": f"paid | {UNKNOWN}"
    }


@pytest.mark.parametrize(("gives", "total"), [(Order, 0), (Books, 500)])
async def test_a_stopped_subgraph_leaves_its_parent_only_its_output_channels(gives, total):
    def pay(state):
        return {"total": 500} if state["ask"] else {}

    inner = chain(Books, pay, confirm, input_schema=Order, output_schema=gives)
    agent = durable(chain(Books, ("sub", inner)), effect_nodes=["pay"], step_nodes=["confirm"])
    assert (await after_stops(agent, {"ask": True}, {"ask": False}))["total"] == total


async def test_a_tool_that_appends_and_then_interrupts_appends_once():
    class State(MessagesState):
        charges: Annotated[list, operator.add]

    @tool
    def charge(runtime: ToolRuntime):
        """Charges."""
        runtime.state["charges"].append(500)
        interrupt("Go on?")
        return str(runtime.state["charges"])

    graph = tool_loop(model(World(), [("charge", {})]), [charge], State)
    async with throwaway(durable(graph, step_nodes=["think"])) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        await session.approve((await question(session)).id)
        assert await output(session, "m") == "[500]"


async def test_a_change_in_place_that_could_double_fails_its_call():
    class State(MessagesState):
        charges: Annotated[list, operator.add]

    beside = asyncio.Barrier(2)

    @tool
    async def charge(runtime: ToolRuntime):
        """Charges."""
        await beside.wait()
        runtime.state["charges"].append(500)
        interrupt("Go on?")

    @tool
    async def look(runtime: ToolRuntime):
        """Looks."""
        await beside.wait()

    graph = tool_loop(model(World(), [("charge", {}), ("look", {})]), [charge, look], State)
    async with throwaway(durable(graph, step_nodes=["think"])) as runtime:
        assert "might make that change twice" in (await outcome_of(runtime.session())).error


@pytest.mark.parametrize("in_a_list", [False, True])
async def test_an_error_inside_a_command_is_a_failure(in_a_list):
    world = World()

    @tool
    def pay(runtime: ToolRuntime):
        """Pays."""
        world.ran("pay")
        error = ToolMessage("It broke.", status="error", tool_call_id=runtime.tool_call_id)
        command = Command(update={"messages": [error]})
        return [command] if in_a_list else command

    graph = create_agent(model(world, [("pay", {})], [("pay", {})]), [pay])
    async with throwaway(durable(graph)) as runtime:
        session = runtime.session()
        await session.send("go")
        assert (await question(session)).kind == "confirmation"
    assert len(world.runs) == 1


@pytest.mark.parametrize(
    ("container", "acts"),
    [
        ({"type": "auto"}, False),
        ({"type": "auto", "network_policy": {"type": "disabled"}}, False),
        ({"type": "auto", "network_policy": {"type": "allowlist"}}, True),
        ("cntr_1", True),
    ],
)
def test_hosted_code_acts_if_it_has_a_network_or_a_lasting_container(container, acts):
    names = list(hosted_among([{"type": "code_interpreter", "container": container}]))
    assert names == ["code_interpreter"] * acts


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("approved", [False, True])
async def test_an_answer_holds_though_the_wrapper_no_longer_asks(approved, crashes):
    world, after_hours = World(), [True]

    async def gate(request, handler):
        if after_hours and not interrupt("Refund?"):
            return ToolMessage("denied", tool_call_id=request.tool_call["id"])
        return await handler(request)

    node = ToolNode([tool_named(world, "refund")], awrap_tool_call=gate)
    graph = tool_loop(model(world, [("refund", {})]), node)
    async with throwaway(durable(graph, step_nodes=["think"])) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        asked = await question(session)
        after_hours.clear()
        if crashes:
            await runtime.crash()
        await (session.approve if approved else session.deny)(asked.id)
        assert ("refund" if approved else "denied") in await output(session, "m")
    assert len(world.runs) == approved
