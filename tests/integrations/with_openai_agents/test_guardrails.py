"""No text, result or message gets past a guardrail, whatever becomes of the turn."""

import asyncio
import json

import agents as sdk
import pytest
from agents import Agent, GuardrailFunctionOutput, function_tool

import tenure
from tenure.integrations.chat import Chat, follow
from tenure.integrations.openai_agents import durable
from tenure.integrations.openai_agents.items import UNCHECKED
from tenure.integrations.transcript import NOT_STARTED
from tenure.testing import throwaway
from tests.integrations.with_openai_agents.scripted import Scripted, call, echo
from tests.integrations.with_openai_agents.tool_cases import BANK, paying
from tests.support.sessions import outcome_of, output_of, payloads, question


def blocking(word, kind=sdk.input_guardrail):
    def check(context, agent, given):
        return GuardrailFunctionOutput(None, word in json.dumps(given))

    return kind(check)


async def heard_by_a_listener(session, content="go"):
    receipt, text = await session.send(content), ""
    async for delta in session.stream(receipt.input_id):
        text += delta
    return text, (await session.result(receipt.input_id)).outcome


async def test_a_result_that_a_guardrail_cannot_be_given_fails_the_turn_by_name(world):
    check = sdk.tool_output_guardrail(lambda data: sdk.ToolGuardrailFunctionOutput.allow())

    @function_tool(tool_output_guardrails=[check])
    def connect():
        return asyncio.Lock()

    agent = Agent("a", model=Scripted(world, call("connect"), echo), tools=[connect])
    async with throwaway(durable(agent)) as runtime:
        assert "'connect' has run, but its result" in (await outcome_of(runtime.session())).error


async def test_a_stop_lets_no_result_past_its_guardrail(world):
    check = sdk.tool_output_guardrail(
        lambda _: sdk.ToolGuardrailFunctionOutput.reject_content("No.")
    )

    @function_tool(tool_output_guardrails=[check])
    def ssn():
        return "123-45"

    @function_tool
    def picture():
        return sdk.ToolOutputImage(image_url="data:image/png,")

    model = Scripted(world, [call("ssn"), call("picture"), call("pay", usd=1)], "Stopped.")
    agent = Agent("a", model=model, tools=[ssn, picture, paying(world, needs_approval=True)])
    async with throwaway(durable(agent)) as runtime:
        await (session := runtime.session()).send("go")
        await question(session)
        await outcome_of(session, "stop", policy="interrupt")
    heard = [each["output"] for each in world.requests[-1]["input"] if "output" in each]
    assert heard == [
        UNCHECKED,
        [{"type": "input_image", "image_url": "data:image/png,"}],
        NOT_STARTED,
    ]


async def test_no_edit_gets_past_a_tools_input_guardrail(world):
    check = sdk.tool_input_guardrail(lambda data: sdk.ToolGuardrailFunctionOutput.allow())
    pay = paying(world, needs_approval=True, tool_input_guardrails=[check])
    agent = Agent("a", model=Scripted(world, call("pay", usd=1)), tools=[pay])
    async with throwaway(durable(agent)) as runtime:
        await (session := runtime.session()).send("go")
        with pytest.raises(tenure.TenureError, match="edit"):
            await session.approve((await question(session)).id, arguments={"usd": 900})


@pytest.mark.parametrize(
    ("answer", "heard"),
    [("Fine.", ("Looking.\n\nFine.", "succeeded")), ("The SECRET.", ("", "failed"))],
)
async def test_text_is_held_until_the_output_guardrails_have_passed(world, answer, heard):
    model = Scripted(world, ["Looking.", call("pay", usd=1)], answer)
    checks = [blocking("SECRET", sdk.output_guardrail)]
    agent = Agent("a", model=model, tools=[paying(world)], output_guardrails=checks)
    async with throwaway(durable(agent)) as runtime:
        assert await heard_by_a_listener(runtime.session()) == heard


@pytest.mark.parametrize(
    ("trips", "heard"), [(False, ("Hi.", "succeeded")), (True, ("", "failed"))]
)
async def test_text_is_held_until_a_slow_input_guardrail_has_passed(world, trips, heard):
    answered = asyncio.Event()

    class Hooks(sdk.RunHooks):
        async def on_llm_end(self, *_):
            answered.set()

    @sdk.input_guardrail
    async def slow(context, agent, input):
        await answered.wait()
        return GuardrailFunctionOutput(None, trips)

    agent = Agent("a", model=Scripted(world, "Hi."), input_guardrails=[slow])
    async with throwaway(durable(agent, hooks=Hooks())) as runtime:
        assert await heard_by_a_listener(runtime.session()) == heard


async def test_the_last_agent_keeps_the_conversation_and_the_top_one_checks_each_message(world):
    model = Scripted(world, call("pay", usd=1), "cars")
    cars = Agent("cars", model=model, tools=[paying(world, needs_approval=True)])
    model = Scripted(world, call("transfer_to_cars"), "desk")
    desk = Agent("desk", model=model, handoffs=[cars], input_guardrails=[blocking("bad")])
    async with throwaway(durable(desk, last_turns=0)) as runtime:
        await (session := runtime.session()).send("go")
        await question(session)
        assert (await outcome_of(session, "stop", policy="interrupt")).output == "cars"
        assert "InputGuardrailTripwireTriggered" in (await outcome_of(session, "bad")).error
        await runtime.crash()
        assert await output_of(await session.fork(), "good") == "cars"
        assert await output_of(runtime.session("new")) == "desk"


async def test_input_guardrails_check_a_message_that_steers(world):
    model = Scripted(world, call("pay", usd=1), "Done.")
    pay = paying(world, needs_approval=True)
    agent = Agent("a", model=model, tools=[pay], input_guardrails=[blocking("bad")])
    async with throwaway(durable(agent)) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        asked = await question(session)
        await session.steer("bad")
        await session.approve(asked.id)
        assert "InputGuardrailTripwireTriggered" in (await session.result("m")).error
        assert await output_of(session, "good") == "Done."
    assert "bad" not in json.dumps(world.requests)


async def test_an_answer_that_an_error_handler_replaced_is_not_shown(world):
    checks = [blocking("SECRET", sdk.output_guardrail)]
    model = Scripted(world, "The SECRET, and no JSON.")
    agent = Agent("a", model=model, output_type=list[int], output_guardrails=checks)
    handlers = {"invalid_final_output": lambda data: [1]}
    async with throwaway(durable(agent, error_handlers=handlers)) as runtime:
        assert await heard_by_a_listener(runtime.session()) == ("", "succeeded")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("ending", ["blocked", "blocked after a hosted call", "stopped"])
async def test_text_that_has_not_passed_reaches_no_front_end_and_no_later_turn(
    world, ending, stream
):
    """AG-UI and ACP show only what `follow` and `Chat` give."""
    checking = asyncio.Event()

    @sdk.output_guardrail
    async def check(context, agent, answer):
        if "SECRET" in answer and ending == "stopped":
            checking.set()
            await asyncio.Event().wait()
        return GuardrailFunctionOutput(answer, "SECRET" in answer)

    model = Scripted(world, call("pay", usd=1), "The SECRET.", "Fine.")
    tools = [paying(world), *([sdk.HostedMCPTool(BANK)] if "hosted" in ending else [])]
    agent = Agent("a", model=model, tools=tools, output_guardrails=[check])
    async with throwaway(durable(agent, stream=stream)) as runtime:
        await (session := runtime.session()).send("go", input_id="m")

        async def listen():
            return [news async for news in follow(runtime, session, "m", 0)]

        listening = asyncio.create_task(listen())
        if ending == "stopped":
            await checking.wait()
            await session.interrupt()
        live = await listening
        assert live[-1].outcome != "succeeded"
        assert await output_of(session, "and?") == "Fine."
        ended = await payloads(session, "turn.ended")
        shown = live, await listen(), await Chat.of(session), await session.snapshot(), ended
    assert "SECRET" not in repr(shown)
    assert "SECRET" not in json.dumps(world.requests) and "pay" in str(world.requests[-1]["input"])
