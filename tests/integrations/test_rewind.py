"""What a framework's model and state are after a rewind."""

import asyncio
import operator
from typing import Annotated

import pytest

from tenure.integrations import current_turn
from tenure.integrations.chat import Chat
from tenure.integrations.transcript import REWOUND
from tenure.testing import throwaway
from tests.integrations.frameworks import FRAMEWORKS
from tests.integrations.model_server import HANG, text_of
from tests.support.sessions import output_of
from tests.support.waiting import eventually


@pytest.mark.parametrize("build", FRAMEWORKS)
async def test_the_model_hears_of_kept_effects_only_and_a_stopped_turns_guard_stays(build, model):
    guards = []

    async def refund(order: int) -> str:
        """Refunds an order."""
        refunded = current_turn().state.setdefault("refunded", [])
        guards.append(list(refunded))
        refunded.append(order)
        return "refunded"

    def script(messages):
        last = text_of(messages[-1])
        if last.isdigit():
            return [("refund", {"order": int(last)})]
        return ["Wait", HANG] if last == "refunded" and len(guards) == 1 else "Fine."

    model.script = script
    async with throwaway(build(model.url, [refund])) as runtime:
        session = runtime.session()
        await output_of(session, "hello")
        await output_of(session, "cats")
        await session.rewind(1)
        await output_of(session, "dogs")
        start = [("user", "hello"), ("assistant", "Fine.")]
        assert model.heard() == [*start, ("user", "dogs")]

        receipt = await session.send("7")
        await eventually(lambda: asyncio.sleep(0, model.heard()[-1] == ("tool", "refunded")))
        await session.interrupt()
        await session.result(receipt.input_id)
        await session.rewind(1, effects="keep")
        fork = await session.fork()
        await output_of(session, "8")
        await output_of(session, "thanks")
        heard = model.heard()
        assert heard[:2] == start
        notice = f'{REWOUND}\n- refund({{"order":7}}) was done. Its result: "refunded"'
        assert heard[2][1].startswith(notice)
        assert sum(REWOUND in text for _, text in heard) == 1
        assert [each.said for each in (await Chat.of(session)).exchanges.values()] == [
            *("hello", "8", "thanks")
        ]
        await output_of(fork, "9")
        assert guards == [[], [7], [7]]


@pytest.mark.parametrize("build", FRAMEWORKS)
async def test_a_summariser_is_given_a_tools_result_as_the_model_was(build, model):
    async def look() -> str:
        """Looks."""
        return "seen"

    texts = []
    model.script = lambda messages: [("look", {})] if text_of(messages[-1]) == "a" else "Fine."
    options = {"max_history_tokens": 10, "summarize": lambda text: texts.append(text) or "Sum."}
    async with throwaway(build(model.url, [look], **options)) as runtime:
        await output_of(session := runtime.session(), "a")
        await output_of(session, "b")
    assert texts == ["User: a\n\nTool call: look({})\n\nTool result: seen\n\nAssistant: Fine."]


async def test_a_graphs_state_goes_back():
    from langgraph.graph import START, MessagesState, StateGraph

    from tenure.integrations.langgraph import durable

    class State(MessagesState):
        topics: Annotated[list, operator.add]

    def note(state):
        topic = state["messages"][-1].content
        reply = f"{len(state['messages'])} {' '.join([*state['topics'], topic])}"
        return {"topics": [topic], "messages": [("ai", reply)]}

    graph = StateGraph(State).add_node(note).add_edge(START, "note").compile()
    async with throwaway(durable(graph, step_nodes=["note"])) as runtime:
        session = runtime.session()
        await output_of(session, "a")
        await output_of(session, "b")
        await session.rewind(1)
        assert await output_of(session, "c") == "3 a c"
