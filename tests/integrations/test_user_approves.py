"""Which of a framework's questions are put to the user."""

import pytest

import tenure
from tenure.testing import throwaway
from tests.integrations.frameworks import FRAMEWORKS, langchain_model, pydantic_ai
from tests.support.sessions import question, questions


async def ship() -> str:
    """Ships the order."""
    return "shipped"


async def refund() -> str:
    """Refunds the order."""
    return "refunded"


@pytest.mark.parametrize("build", FRAMEWORKS)
async def test_only_the_named_tools_are_for_the_user_to_approve(build, model):
    model.script = lambda messages: [("ship", {}), ("refund", {})]
    agent = build(model.url, [ship, refund], ask=["ship", "refund"], user_approves=["ship"])
    async with throwaway(agent) as runtime:
        await (session := runtime.session()).send("go")
        asked = await questions(session, 2)
    assert [(each.name, each.to) for each in asked] == [("refund", "staff"), ("ship", "user")]
    assert [each.editable for each in asked] == [True, False]


async def test_the_user_gives_the_result_of_a_tool_that_takes_no_approval(model):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware

    from tenure.integrations.langgraph import durable

    model.script = lambda messages: [("ship", {})]
    middleware = HumanInTheLoopMiddleware({"ship": {"allowed_decisions": ["respond"]}})
    graph = create_agent(langchain_model(model.url), [ship], middleware=[middleware])
    async with throwaway(durable(graph, user_approves=["ship"])) as runtime:
        await (session := runtime.session()).send("go")
        asked = await question(session)
    assert (asked.to, asked.editable) == ("user", True)


@pytest.mark.parametrize("names", [["shop"], "ship"])
def test_a_name_that_is_no_tools_is_refused(model, names):
    with pytest.raises(tenure.InvalidArgument, match="'ship'"):
        pydantic_ai(model.url, [ship], user_approves=names)


@pytest.mark.parametrize(("named", "to"), [("build", "staff"), ("result of build", "user")])
async def test_a_deferred_calls_result_is_the_users_to_give_only_if_it_is_named(model, named, to):
    from pydantic_ai import CallDeferred

    async def build() -> str:
        """Builds it elsewhere."""
        raise CallDeferred

    model.script = lambda messages: [("build", {})]
    async with throwaway(pydantic_ai(model.url, [build], user_approves=[named])) as runtime:
        await (session := runtime.session()).send("go")
        asked = await question(session)
    assert (asked.name, asked.to, asked.kind) == ("result of build", to, "question")


@pytest.mark.parametrize(("names", "to"), [([], "staff"), (["interrupt"], "user")])
async def test_a_graphs_own_question_is_named_interrupt(names, to):
    from langgraph.types import interrupt

    from tenure.integrations.langgraph import durable
    from tests.integrations.with_langgraph.graphs import Log
    from tests.integrations.with_langgraph.kit import chain

    graph = chain(Log, ("ask", lambda _: {"log": [interrupt("When?")]}))
    async with throwaway(durable(graph, step_nodes=["ask"], user_approves=names)) as runtime:
        await (session := runtime.session()).send({"log": []})
        assert (await question(session)).to == to
