"""Models that break off, refuse for length, or would download a URL."""

import asyncio

import pydantic_ai as ai
import pytest
from pydantic_ai import Agent
from pydantic_ai.capabilities import FileUnderstanding
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

import tenure
from tenure.integrations.pydantic_ai import durable
from tenure.testing import throwaway
from tests.integrations.differential import World, replaying_after_every_call, see_through
from tests.integrations.frameworks import pydantic_model
from tests.integrations.model_server import STOP
from tests.integrations.with_pydantic_ai.kit import scripted
from tests.support.sessions import log, outcome_of, output_of


@pytest.mark.parametrize("wrap", [lambda model: model, WrapperModel, FallbackModel])
async def test_a_stream_with_no_finish_reason_is_tried_again(model, wrap):
    model.script = lambda messages: ["Do not pay.", STOP] if len(model.requests) == 1 else "Whole."
    async with throwaway(durable(Agent(wrap(pydantic_model(model.url))))) as runtime:
        assert await output_of(runtime.session()) == "Whole."


@pytest.mark.parametrize("how", ["async", "sync", "streamed", "failing"])
async def test_a_tools_direct_request_is_charged_once(how):
    world, prompt = World(), [ai.ModelRequest.user_text_prompt("Well?")]
    small, costs = scripted(World(), "Yes."), []

    async def look():
        if how == "streamed":
            async with model_request_stream(small, prompt) as streamed:
                _ = [event async for event in streamed]
            costs.append(streamed.get().usage.total_tokens)
        else:
            costs.append((await model_request(small, prompt)).usage.total_tokens)
        if how == "failing":
            raise ValueError("No.")

    def look_sync():
        costs.append(asyncio.run(model_request(small, prompt)).usage.total_tokens)

    tools = [ai.Tool(look_sync if how == "sync" else look, name="look")]
    agent = Agent(scripted(world, ("look", {}), "Done."), tools=tools)
    with replaying_after_every_call():
        async with throwaway(durable(agent, stream=False), max_waiting=0) as runtime:
            session = runtime.session(budget={"tokens": 1000})
            result = await see_through(session, "go", world)
            left = (await session.snapshot()).budget["tokens"]
    assert (result.outcome == "failed") == (how == "failing")
    assert len(costs) == 1 and 1000 - left == 10 * len(world.requests) + costs[0]


@pytest.mark.parametrize("summarize", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_conversation_that_outgrows_the_model_goes_on(summarize, stream):
    """With structured output, each turn ends in a result that is merged with the next prompt."""
    world, small = World(), World()

    def answer(messages):
        if sum(isinstance(message, ai.ModelResponse) for message in messages) > 1:
            return ai.ModelHTTPError(400, "scripted", {"code": "context_length_exceeded"})
        return ai.ToolCallPart("final_result", {"response": 1}, f"call_{len(world.requests)}")

    agent = Agent(scripted(world, answer), output_type=int, system_prompt="Be kind.")
    summarizer = scripted(small, "Letters.") if summarize else None
    async with throwaway(durable(agent, summarize=summarizer, stream=stream)) as runtime:
        session = runtime.session()
        for text in "abcdef":
            assert await output_of(session, text) == 1
            system, *parts = world.requests[-1]["parts"]
            assert (system["content"], parts[-1]["content"]) == ("Be kind.", text)
            has_summary = summarize and text > "b"
            assert ("Letters." in parts[0]["content"]) == has_summary
            kinds = [part["part_kind"] for part in parts[has_summary:-1]]
            assert kinds in ([], ["user-prompt", "tool-call", "tool-return"])
    assert bool(small.requests) == summarize


async def test_a_file_is_stored_once():
    file = tenure.File(b"\xff\xfe\xfd" * 300, "image/png")
    async with throwaway(durable(Agent(scripted(World(), "Seen.")))) as runtime:
        session = runtime.session()
        await output_of(session, ["Look.", file])
        await output_of(session, "Again.")
        stored = str([event.payload for event in await log(session)])
    assert stored.count(file.base64) + stored.count(file.base64.replace("/", "_")) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("described", [False, True])
async def test_a_url_that_the_model_cannot_take_is_not_downloaded(model, stream, described):
    capabilities = [FileUnderstanding(pydantic_model(model.url))] * described
    agent = Agent(pydantic_model(model.url), capabilities=capabilities)
    async with throwaway(durable(agent, stream=stream)) as runtime:
        session = runtime.session()
        result = await outcome_of(
            session, ["Read.", tenure.File(f"{model.url}/a.txt", "text/plain")]
        )
        assert "would download it" in result.error and model.requests == []


async def test_a_turn_that_ends_in_a_result_is_left_out_alone():
    world = World()
    agent = Agent(scripted(world, ("final_result", {"response": 1})), output_type=int)
    agent.system_prompt(dynamic=True)(lambda ctx: f"Answer {ctx.prompt}.")
    async with throwaway(durable(agent, last_turns=2)) as runtime:
        session = runtime.session()
        for text in "abcde":
            await output_of(session, text)
    parts = world.requests[-1]["parts"]
    said = [part["content"] for part in parts if part["part_kind"].endswith("prompt")]
    assert said == ["Answer e.", "c", "d", "e"]
