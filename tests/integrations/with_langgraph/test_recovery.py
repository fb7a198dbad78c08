import operator
from datetime import date
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Send, interrupt

import tenure
from tenure.integrations.langgraph import durable
from tenure.testing import throwaway
from tests.integrations.frameworks import langchain_model
from tests.support.sessions import outcome_of, output, output_of, question


@pytest.fixture
def ran():
    return []


@pytest.fixture
def mail(ran):
    @tool
    def mail(to: str) -> str:
        """Mails someone."""
        ran.append(to)
        return "sent"

    return mail


def once(*calls):
    return lambda messages: list(calls) if messages[-1]["role"] == "user" else "Done."


def hand_made(url, tools_node):
    chat = langchain_model(url)

    async def think(state):
        return {"messages": [*state["messages"], await chat.ainvoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node(think).add_node("tools", tools_node)
    builder.add_edge(START, "think").add_edge("tools", "think")
    return builder.add_conditional_edges("think", tools_condition).compile()


async def answered_across_a_crash(runtime, session, **answer):
    asked = await question(session)
    await runtime.crash()
    await session.approve(asked.id, **answer)
    return asked.preview


async def test_a_tool_that_interrupts_does_not_make_its_siblings_run_again(model, mail, ran):
    @tool
    def pay() -> str:
        """Pays."""
        ran.append([interrupt("How much?"), interrupt("Sure?")])
        return "paid"

    model.script = once(("mail", {"to": "ann"}), ("pay", {}))
    agent = durable(hand_made(model.url, ToolNode([mail, pay])), step_nodes=["think"])
    async with throwaway(agent) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        assert await answered_across_a_crash(runtime, session, arguments=5) == "How much?"
        assert await answered_across_a_crash(runtime, session) == "Sure?"
        assert await output(session, "m") == "Done."
    assert (ran, len(model.requests)) == (["ann", [5, True]], 2)


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_an_agent_in_a_subgraph_is_recorded_too(model, mail, ran, mode):
    asking = HumanInTheLoopMiddleware({"mail": True}, interrupt_mode=mode)
    inner = create_agent(langchain_model(model.url), [mail], middleware=[asking])
    graph = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner").compile()
    model.script = once(("mail", {"to": "ann"}))
    edit = {"arguments": {"to": "bob"}} if mode == "batched" else {}
    async with throwaway(durable(graph)) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        assert await answered_across_a_crash(runtime, session, **edit) == {"to": "ann"}
        assert await output(session, "m") == "Done."
    assert (ran, len(model.requests)) == (["bob" if edit else "ann"], 2)


@pytest.mark.parametrize("effect_nodes", [[], ["tools"]])
async def test_a_tool_called_by_hand_runs_only_in_a_node_that_is_an_effect(
    model, mail, ran, effect_nodes
):
    def by_hand(state):
        return {"messages": [mail.invoke(call) for call in state["messages"][-1].tool_calls]}

    model.script = once(("mail", {"to": "ann"}))
    step_nodes = {"think", "tools"} - {*effect_nodes}
    agent = durable(hand_made(model.url, by_hand), step_nodes=step_nodes, effect_nodes=effect_nodes)
    async with throwaway(agent) as runtime:
        result = await outcome_of(runtime.session())
    if effect_nodes:
        assert (result.output, ran) == ("Done.", ["ann"])
    else:
        assert ("outside a ToolNode" in result.error, ran) == (True, [])


async def test_state_that_is_no_message_lasts_from_turn_to_turn_with_its_types():
    class State(TypedDict):
        days: list[int]
        booked: Annotated[list[date], operator.add]

    def book(day):
        return {"booked": [date(2030, 1, day)]}

    def fan_out(state):
        assert all(isinstance(each, date) for each in state["booked"])
        return [Send("book", day) for day in state["days"]]

    graph = StateGraph(State).add_node(book).add_conditional_edges(START, fan_out).compile()
    async with throwaway(durable(graph, step_nodes=["book"])) as runtime:
        session = runtime.session()
        await output_of(session, {"days": [1, 2]})
        await runtime.crash()
        booked = (await output_of(session, {"days": [3]}))["booked"]
    assert booked == ["2030-01-01", "2030-01-02", "2030-01-03"]


def test_a_graph_that_cannot_be_run_is_refused_at_once(model, mail):
    with pytest.raises(tenure.InvalidArgument, match="compile"):
        durable(StateGraph(MessagesState))
    with pytest.raises(tenure.InvalidArgument, match="think, tools"):
        durable(hand_made(model.url, lambda state: {}), effect_nodes=["tool"])


def test_a_node_that_may_change_the_world_is_not_taken_for_safe_to_repeat(model):
    inner = hand_made(model.url, lambda state: {})
    outer = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner").compile()
    with pytest.raises(tenure.InvalidArgument, match=r"after a crash: \['tools'\]"):
        durable(outer, step_nodes=["think"])
