"""The answers that an `interrupt()` takes."""

import pytest
from langchain.agents import middleware as m
from langgraph.types import interrupt
from pydantic import BaseModel, field_validator

import tenure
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
async def test_an_interrupt_with_a_schema_is_a_question_for_staff(schema):
    graph = chain(Log, ("ask", lambda _: {"log": [interrupt("When?", response_schema=schema)]}))
    async with throwaway(durable(graph, step_nodes=["ask"]), max_waiting=0) as runtime:
        await (session := runtime.session()).send({"log": []}, input_id="m")
        asked = await question(session)
        assert (asked.kind, asked.to, asked.preview) == ("question", "staff", "When?")
        assert asked.schema == Row.model_json_schema()
        with pytest.raises(tenure.InvalidArgument, match="day: "):
            await session.answer(asked.id, {"day": 5.5})
        await session.answer(asked.id, {"day": "2030-01-02"})
        assert await output(session, "m") == {"log": [{"day": "2030-01-02"}]}


class Even(BaseModel):
    number: int

    @field_validator("number")
    @classmethod
    def is_even(cls, number):
        assert number % 2 == 0, "it is odd"
        return number


async def test_the_class_has_the_last_word_on_an_answer():
    graph = chain(Log, ("ask", lambda _: {"log": [interrupt("N?", response_schema=Even).number]}))
    async with throwaway(durable(graph, step_nodes=["ask"]), max_waiting=0) as runtime:
        await (session := runtime.session()).send({"log": []}, input_id="m")
        await session.answer((await question(session)).id, {"number": 1})
        again = await question(session)
        assert "it is odd" in again.reason
        await session.answer(again.id, {"number": 2})
        assert await output(session, "m") == {"log": [2]}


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
