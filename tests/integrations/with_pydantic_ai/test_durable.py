import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ApprovalRequired, FunctionToolset, ModelRetry, RunContext, Tool
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.models.test import TestModel as Scripted
from pydantic_ai.tools import ToolAnnotations

from tenure.integrations.pydantic_ai import durable
from tenure.testing import throwaway
from tests.integrations.frameworks import pydantic_model
from tests.support.sessions import output, output_of, payloads, question


def once(*calls):
    return lambda messages: "Done." if any(m["role"] == "tool" for m in messages) else list(calls)


async def test_typed_output_deps_and_read_only_marks_work_as_they_do_without_tenure():
    class Answer(BaseModel):
        total: int

    def whose(ctx: RunContext[str]) -> str:
        return ctx.deps

    tools = [Tool(whose, annotations=ToolAnnotations(read_only=True))]
    agent = Agent(Scripted(custom_output_args={"total": 3}), output_type=Answer, tools=tools)
    async with throwaway(durable(agent, deps=lambda turn: turn.session_id)) as runtime:
        session = runtime.session("ann")
        assert await output_of(session) == await output_of(session) == {"total": 3}
        done = await payloads(session, "item.completed")
    assert [(d["kind"], d["value"]) for d in done if d["name"] == "whose"] == [("step", "ann")]
    assert (await agent.run("outside a turn", deps="x")).output == Answer(total=3)


@pytest.mark.parametrize("given_to", ["agent", "run"])
async def test_a_toolset_with_no_id_is_recorded_and_a_tool_may_ask_for_approval(model, given_to):
    ran = []

    def mail(to: str) -> str:
        ran.append(to)
        return "sent"

    def pay(ctx: RunContext, usd: int) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        ran.append(usd)
        return "paid"

    model.script = once(("mail", {"to": "ann"}), ("pay", {"usd": 500}))
    toolsets = {given_to: [FunctionToolset([mail, pay])]}
    agent = Agent(pydantic_model(model.url), toolsets=toolsets.get("agent"))
    async with throwaway(durable(agent, toolsets=toolsets.get("run", ()))) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        asked = await question(session)
        await runtime.crash()
        await session.approve(asked.id, arguments={"usd": 5})
        assert await output(session, "m") == "Done."
    assert ran == ["ann", 5]


async def test_an_effect_that_asks_for_a_retry_runs_again_only_when_a_person_says_so(model):
    ran = []

    def pay() -> str:
        ran.append(None)
        raise ModelRetry("The bank did not answer.")

    model.script = lambda messages: [("pay", {})]
    async with throwaway(durable(Agent(pydantic_model(model.url), tools=[pay]))) as runtime:
        session = runtime.session()
        await session.send("go")
        assert (await question(session)).kind == "confirmation"
    assert len(ran) == 1 and "The bank did not answer." in model.heard()[-1][1]


async def test_history_that_a_processor_has_rewritten_stays_rewritten(model):
    seen = []

    def last_three(messages):
        seen.append(len(messages))
        return messages[-3:]

    agent = Agent(pydantic_model(model.url), capabilities=[ProcessHistory(last_three)])
    async with throwaway(durable(agent)) as runtime:
        session = runtime.session()
        for text in "abcde":
            await output_of(session, text)
    assert seen == [1, 3, 5, 5, 5]
    assert model.heard() == [("user", "d"), ("assistant", "Hello there."), ("user", "e")]


async def test_the_system_prompt_outlasts_the_first_turn(model):
    agent = Agent(pydantic_model(model.url), system_prompt="Be kind.")
    async with throwaway(durable(agent, last_turns=1)) as runtime:
        session = runtime.session()
        for text in "abcd":
            await output_of(session, text)
    said = [[each["content"] for each in request] for request in model.requests]
    assert [(texts[0], texts.count("Be kind.")) for texts in said] == [("Be kind.", 1)] * 4
    assert said[-1] == ["Be kind.", "c", "Hello there.", "d"]
