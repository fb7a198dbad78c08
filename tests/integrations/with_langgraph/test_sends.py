"""A `Send`'s timeout, where it is not the one that LangGraph alone would apply."""

import asyncio

from langgraph.graph import START, StateGraph
from langgraph.types import Send

from tenure.integrations.langgraph import durable
from tenure.testing import throwaway
from tests.integrations.with_langgraph.graphs import Log
from tests.integrations.with_langgraph.kit import chain
from tests.support.sessions import outcome_of, output_of, question


async def hang(state):
    await asyncio.Event().wait()


def sending_to(node, **how):
    builder = StateGraph(Log).add_node("work", node, **how)
    builder.add_conditional_edges(START, lambda state: Send("work", state, timeout=0.01))
    return builder.compile()


async def test_an_effect_that_passes_it_waits_for_a_person():
    async with throwaway(durable(sending_to(hang), effect_nodes=["work"])) as runtime:
        await (session := runtime.session()).send({"log": []})
        assert (await question(session)).kind == "confirmation"


async def test_it_does_not_hold_for_the_nodes_error_handler():
    async def handle(state):
        await asyncio.sleep(0.05)
        return {"log": ["handled"]}

    graph = sending_to(hang, error_handler=handle)
    async with throwaway(durable(graph, step_nodes=["work", "__error_handler__work"])) as runtime:
        assert await output_of(runtime.session(), {"log": []}) == {"log": ["handled"]}


async def test_it_is_refused_for_a_subgraph():
    async with throwaway(durable(sending_to(chain(Log, hang)), step_nodes=["hang"])) as runtime:
        assert "'work' has a timeout" in (await outcome_of(runtime.session(), {"log": []})).error
