"""What a turn does under LangGraph, counted, and what must hold although it does so little."""

import sys
from collections import Counter
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel._messages import StreamMessagesHandler
from langgraph.types import interrupt

import tenure
from tenure.integrations.langgraph import durable
from tenure.testing import throwaway
from tests.integrations.differential import World, see_through
from tests.integrations.with_langgraph.kit import chain, model
from tests.support.sessions import output_of

INTEGRATIONS = str(Path(tenure.__file__).parent / "integrations")


async def look() -> str:
    """Looks."""
    return "seen"


def agent():
    return create_agent(model(World(), [("look", {})]), [look])


async def lines_run(session):
    """How often a turn runs a line of each function of the integrations."""
    counts = Counter()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(INTEGRATIONS):
            return None
        counts[frame.f_code.co_qualname] += event == "line"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        await output_of(session, "go")
    finally:
        sys.settrace(before)
    return counts


def ready_made():
    return durable(agent())


def with_own_edge():
    chat = model(World(), [("look", {})])

    async def think(state):
        return {"messages": [await chat.ainvoke(state["messages"])]}

    async def route(state):
        return "tools" if state["messages"][-1].tool_calls else END

    builder = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([look]))
    builder.set_entry_point("think").add_conditional_edges("think", route)
    return durable(builder.add_edge("tools", "think").compile(), step_nodes=["think"])


@pytest.mark.parametrize("build", [ready_made, with_own_edge])
async def test_old_messages_are_not_loaded_dumped_or_checked_one_by_one(build):
    async with throwaway(build()) as runtime:
        session = runtime.session()
        early, *_, late = [await lines_run(session) for _ in range(12)][3:]
    assert early["load"]
    assert late["load"] == early["load"]
    assert late["dump"] == early["dump"]
    assert not [name for name, more in (late - early).items() if more > 20]


async def test_a_chat_streams_with_no_queue_of_langgraphs_and_leaves_the_state_alone(monkeypatch):
    queued, opened = [], []
    monkeypatch.setattr(StreamMessagesHandler, "_emit", lambda *args, **_: queued.append(args))
    run = durable(agent())

    async def watched(turn):
        output = await run(turn)
        opened.append(turn._attempt.state is not None)
        return output

    async with throwaway(watched) as runtime:
        receipt = await (session := runtime.session()).send("go")
        assert "".join([each async for each in session.stream(receipt.input_id)]) == "seen"
    assert (queued, opened) == ([], [False])


@pytest.mark.parametrize("has_own_thread", [False, True])
async def test_a_called_graph_streams_unless_it_has_a_thread_of_its_own(has_own_thread):
    saver = InMemorySaver() if has_own_thread else None
    inner = create_agent(model(World(), "Inner."), checkpointer=saver)

    async def ask(state):
        own = {"configurable": {"thread_id": "inner"}}
        await inner.ainvoke({"messages": ["Hi."]}, own if has_own_thread else None)
        return {"messages": [AIMessage("Outer.")]}

    async with throwaway(durable(chain(MessagesState, ask), step_nodes=["ask"])) as runtime:
        receipt = await (session := runtime.session()).send("go")
        said = "".join([each async for each in session.stream(receipt.input_id)])
        assert (await session.result(receipt.input_id)).output == "Outer."
    assert ("Inner." in said) is not has_own_thread


async def test_a_replay_repeats_an_edges_edit_of_a_message_that_no_note_has_yet():
    ran = []

    def greet(state):
        return {"messages": [AIMessage("Hello")]}

    def route(state):
        ran.append(1)
        state["messages"][-1].additional_kwargs.setdefault("routed", []).append("report")
        return "report"

    def report(state):
        interrupt("Go on?")
        return {"messages": [AIMessage(str(state["messages"][-1].additional_kwargs))]}

    builder = StateGraph(MessagesState).add_node(greet).add_node(report).set_entry_point("greet")
    graph = builder.add_conditional_edges("greet", route).compile()
    async with throwaway(durable(graph, step_nodes=["greet", "report"]), max_waiting=0) as runtime:
        session = runtime.session()
        outputs = [(await see_through(session, text, World())).output for text in "ab"]
    assert (outputs, len(ran)) == (["{'routed': ['report']}"] * 2, 2)
