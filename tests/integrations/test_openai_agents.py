import pytest
from agents import Agent, LocalShellTool, RunContextWrapper, ToolOutputText, function_tool, handoff
from agents.testing import ScriptedModel, assistant_message, function_call
from pydantic import BaseModel

import tenure
from tenure.integrations.openai_agents import durable
from tenure.testing import throwaway
from tests.integrations.frameworks import openai_model
from tests.support.sessions import outcome_of, output, output_of, question


@pytest.mark.parametrize("wrap", [lambda agent: agent, handoff], ids=["agent", "handoff"])
async def test_the_agent_that_is_handed_to_is_recorded_too(model, wrap):
    ran = []

    @function_tool
    def mail() -> str:
        ran.append("mail")
        return "sent"

    @function_tool(needs_approval=True)
    def pay() -> str:
        ran.append("pay")
        return "paid"

    replies = [[("transfer_to_billing", {})], [("mail", {})], [("pay", {})], "Done."]
    model.script = lambda messages: replies.pop(0)
    billing = Agent("billing", model=openai_model(model.url), tools=[mail, pay])
    triage = Agent("triage", model=openai_model(model.url), handoffs=[wrap(billing)])
    billing.handoffs.append(triage)
    async with throwaway(durable(triage)) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        asked = await question(session)
        await runtime.crash()
        await session.approve(asked.id)
        assert await output(session, "m") == "Done."
    assert (ran, len(model.requests)) == (["mail", "pay"], 4)


@pytest.mark.parametrize("stream", [True, False])
async def test_typed_output_context_and_rich_tool_results_work(stream):
    class Answer(BaseModel):
        total: int

    @function_tool
    def whose(context: RunContextWrapper[str]) -> ToolOutputText:
        return ToolOutputText(text=context.context)

    steps = [[function_call("whose", {}, call_id="c")], [assistant_message('{"total": 3}')]]
    agent = Agent("a", model=(scripted := ScriptedModel(steps)), tools=[whose], output_type=Answer)
    async with throwaway(durable(agent, context=lambda t: t.session_id, stream=stream)) as runtime:
        assert await output_of(runtime.session("ann")) == {"total": 3}
    assert scripted.last_call.input[-1]["output"] == [{"type": "input_text", "text": "ann"}]


async def test_a_tool_that_raised_runs_again_only_when_a_person_says_so(model):
    ran = []

    @function_tool
    def pay(usd: int) -> str:
        ran.append(usd)
        raise TimeoutError

    calls = [{"usd": "not a number"}] * 2 + [{"usd": 5}] * 2
    model.script = lambda messages: [("pay", calls.pop(0))]
    async with throwaway(
        durable(Agent("a", model=openai_model(model.url), tools=[pay]))
    ) as runtime:
        session = runtime.session()
        await session.send("go")
        assert (await question(session)).preview == [{"usd": 5}]
    assert ran == [5]


async def test_an_agent_used_as_a_tool_is_one_effect_and_stays_out_of_the_transcript(model):
    replies = [[("ask", {"input": "inner question"})], "inner answer", "Done.", "Again."]
    model.script = lambda messages: replies.pop(0)
    expert = Agent("expert", model=openai_model(model.url))
    tool = expert.as_tool("ask", "Asks.", on_stream=lambda event: None)
    async with throwaway(durable(Agent("a", model=expert.model, tools=[tool]))) as runtime:
        session = runtime.session()
        await output_of(session)
        await output_of(session, "more")
    assert [text for _, text in model.heard()] == ["go", ["ask"], "inner answer", "Done.", "more"]


async def test_what_a_replay_would_repeat_is_refused():
    with pytest.raises(tenure.InvalidArgument, match="takes no 'session'"):
        durable(Agent("a"), session=object())
    agent = Agent("a", model=ScriptedModel([]), tools=[LocalShellTool(executor=print)])
    async with throwaway(durable(agent)) as runtime:
        assert "cannot record a LocalShellTool" in (await outcome_of(runtime.session())).error
