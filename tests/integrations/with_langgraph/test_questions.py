"""The answers that an `interrupt()` takes."""

import pytest
from langchain.agents import middleware as m
from langgraph.types import interrupt

from tenure.integrations.langgraph import durable
from tenure.testing import throwaway
from tests.integrations.differential import World, see_through
from tests.integrations.with_langgraph.agents import (
    mailer,
)
from tests.integrations.with_langgraph.graphs import Log, Row
from tests.integrations.with_langgraph.kit import chain
from tests.support.sessions import output, question


@pytest.mark.parametrize("schema", [Row, Row.model_json_schema()], ids=["class", "dict"])
async def test_an_answer_that_does_not_fit_the_schema_is_asked_for_again(schema):
    answers = [True, {"day": 5.5}, {"day": "2030-01-02"}]
    world = World(lambda name, preview: answers.pop(0))
    graph = chain(Log, ("ask", lambda _: {"log": [interrupt("When?", response_schema=schema)]}))
    async with throwaway(durable(graph, step_nodes=["ask"]), max_waiting=0) as runtime:
        result = await see_through(runtime.session(), {"log": []}, world)
    assert result.output == {"log": [{"day": "2030-01-02"}]}
    first, _, last = (preview for _, preview in world.questions)
    assert first == {"question": "When?", "response_schema": Row.model_json_schema()}
    assert last["error"].startswith("day: ")


@pytest.mark.parametrize(
    ("answers", "ending"),
    [([{"day": "never"}, {"day": "2030-01-02"}], "succeeded"), ([False], "failed")],
)
async def test_the_class_has_the_last_word_on_an_answer(answers, ending):
    world = World(lambda name, preview: answers[len(world.questions) - 1])
    graph = chain(Log, ("ask", lambda _: {"log": [interrupt("When?", response_schema=Row)]}))
    async with throwaway(durable(graph, step_nodes=["ask"]), max_waiting=0) as runtime:
        result = await see_through(runtime.session(), {"log": []}, world)
    assert (result.outcome, len(world.questions)) == (ending, len(answers))
    assert ending == "succeeded" or "was denied" in result.error


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_a_person_can_respond_in_a_tools_place(mode):
    world = World()
    only = {"mail": {"allowed_decisions": ["respond"]}}
    graph = mailer(world, m.HumanInTheLoopMiddleware(only, interrupt_mode=mode))
    async with throwaway(durable(graph)) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        await session.approve((await question(session)).id, arguments="She has left.")
        assert (await output(session, "m"), world.runs) == ("She has left.", [])


async def test_an_mcp_servers_question_is_an_approval():
    request = {"key": "k", "message": "When?", "requested_schema": Row.model_json_schema()}
    asked = {"type": "mcp_elicitation", "tool_name": "book", "requests": [request]}
    graph = chain(Log, ("ask", lambda _: {"log": [interrupt(asked), interrupt(asked)]}))
    answers = [{"day": "2030-01-02"}, False]
    async with throwaway(durable(graph, step_nodes=["ask"])) as runtime:
        world = World(lambda name, preview: answers.pop(0))
        result = await see_through(runtime.session(), {"log": []}, world)
    assert [each["responses"]["k"] for each in result.output["log"]] == [
        {"action": "accept", "content": {"day": "2030-01-02"}},
        {"action": "decline"},
    ]
