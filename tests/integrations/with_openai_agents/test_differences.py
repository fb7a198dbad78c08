"""What Tenure adds to the SDK on purpose: it asks before a repeat, and keeps the conversation."""

import asyncio
import shutil
from dataclasses import replace

import agents as sdk
import pytest
from agents import Agent, Runner, function_tool
from agents.sandbox.snapshot import LocalSnapshotSpec
from mcp import MCPError
from mcp.types import REQUEST_TIMEOUT

import tenure
from tenure.integrations.openai_agents import durable
from tenure.integrations.transcript import NOT_STARTED, UNKNOWN
from tenure.testing import throwaway
from tests.integrations.differential import World, see_through
from tests.integrations.with_openai_agents.scripted import Hanging, Scripted, call, echo
from tests.integrations.with_openai_agents.server_cases import (
    Files,
    reading,
    sandbox_agent,
    sandbox_config,
)
from tests.integrations.with_openai_agents.tool_cases import ASKS_TO_PAY, BANK, Account, paying
from tests.support.sessions import logged, outcome_of, output, output_of, question
from tests.support.waiting import eventually

IMPATIENT = {"cancel_timeout": 0.05, "shutdown_timeout": 0.05}


def failing_tools(world):
    async def pay():
        world.ran("pay")
        raise sdk.ModelBehaviorError("Invalid JSON input for tool pay")

    async def wrap(context, arguments):
        return await function_tool(pay).on_invoke_tool(context, arguments)

    return {"raises": function_tool(pay), "wraps": replace(function_tool(pay), on_invoke_tool=wrap)}


@pytest.mark.parametrize("how", ["raises", "wraps"])
async def test_a_tool_that_failed_runs_again_only_when_a_person_says_so(world, how):
    model = Scripted(world, call("pay", "1"), call("pay", "2"))
    agent = Agent("a", model=model, tools=[failing_tools(world)[how]])
    async with throwaway(durable(agent)) as runtime:
        await (session := runtime.session()).send("go")
        assert (await question(session)).kind == "confirmation"
    assert world.runs == [["pay"]]


async def test_a_timeout_is_uncertain(world):
    @function_tool(timeout=0.01)
    async def pay():
        await asyncio.Event().wait()

    agent = Agent("a", model=Scripted(world, call("pay"), echo), tools=[pay])
    async with throwaway(durable(agent)) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        asked = await question(session)
        assert "timed out" in asked.reason
        await session.resolve(asked.id, "done", "paid by hand")
        assert await output(session, "m") == "paid by hand"


@pytest.mark.parametrize(
    ("own", "heard"),
    [
        (None, "Tool 'pay' timed out after 0.01 seconds. Effect 'pay' was resolved as failed"),
        (lambda context, error: f"Too slow for {error.timeout_seconds}", "Too slow for 0.01"),
    ],
)
async def test_a_timeout_that_is_resolved_as_failed_is_the_sdks_timeout(world, own, heard):
    @function_tool(timeout=0.01, timeout_error_function=own)
    async def pay():
        await asyncio.Event().wait()

    agent = Agent("a", model=Scripted(world, call("pay"), echo), tools=[pay])
    async with throwaway(durable(agent)) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        await session.resolve((await question(session)).id, "fail")
        assert (await output(session, "m")).startswith(heard)


def test_a_context_function_must_take_the_turn():
    with pytest.raises(tenure.InvalidArgument, match="takes the turn"):
        durable(Agent("a"), context=dict)


async def test_an_edited_approval_runs_the_edit_and_the_model_hears_of_it():
    world = World({"pay": {"usd": 2}})
    model = Scripted(world, call("pay", usd=900), "Done.")
    agent = Agent("a", model=model, tools=[paying(world, needs_approval=True)])
    async with throwaway(durable(agent), max_waiting=0) as runtime:
        await see_through(runtime.session(), "go", world)
    assert world.runs == [["pay", 2]]
    assert '{"usd":2}' in world.requests[-1]["input"][-1]["content"]


@pytest.mark.parametrize(("granted", "reason"), [(False, NOT_STARTED), (True, UNKNOWN)])
async def test_a_stop_leaves_a_hosted_mcp_server_nothing_to_do(world, granted, reason):
    model = Hanging(world, ASKS_TO_PAY, *[None] * granted, "Stopped.")
    agent = Agent("a", model=model, tools=[sdk.HostedMCPTool(BANK)])
    async with throwaway(durable(agent), **IMPATIENT) as runtime:
        await (session := runtime.session()).send("go")
        asked = await question(session)
        if granted:
            await session.approve(asked.id)
            await eventually(lambda: len(world.requests) == 2)
        await outcome_of(session, "stop", policy="interrupt")
        await outcome_of(session, "hello?")
    for request in world.requests[-2:]:
        answers = [each for each in request["input"] if "approval_request_id" in each]
        assert [(each["approve"], each["reason"]) for each in answers] == [(False, reason)]


@pytest.mark.parametrize("marks", [[], ["bank"]])
async def test_a_model_call_with_a_hosted_mcp_server_is_an_effect_unless_marked(world, marks):
    agent = Agent("a", model=Hanging(world, None, "Paid."), tools=[sdk.HostedMCPTool(BANK)])
    async with throwaway(durable(agent, read_only=marks), **IMPATIENT) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        await eventually(lambda: world.requests)
        await runtime.crash()
        if not marks:
            asked = await question(session)
            assert (asked.kind, len(world.requests)) == ("confirmation", 1)
            await session.resolve(asked.id, "retry")
        assert await output(session, "m") == "Paid."


@pytest.mark.parametrize(("trusted", "runs"), [(False, 1), (True, 2)])
async def test_an_mcp_error_is_not_run_again_unless_the_hints_are_trusted(world, trusted, runs):
    model = Scripted(world, *(call("read", id, path="missing") for id in "12"), echo)
    agent = Agent("a", model=model, mcp_servers=[Files(reading(world))])
    async with throwaway(durable(agent, trust_hints=trusted)) as runtime:
        said = await output_of(runtime.session())
    assert (len(world.runs), "No missing." in said, "not run" in said) == (runs, True, not trusted)


async def test_an_mcp_call_that_gets_no_answer_is_uncertain(world):
    def read(path):
        raise MCPError(REQUEST_TIMEOUT, "It timed out.")

    agent = Agent("a", model=Scripted(world, call("read", path="a")), mcp_servers=[Files(read)])
    async with throwaway(durable(agent)) as runtime:
        await (session := runtime.session()).send("go")
        assert "It timed out" in (await question(session)).reason


async def test_an_mcp_server_may_not_retry_an_effect(world):
    server = Files(reading(world))
    server.max_retry_attempts = 2
    agent = Agent("a", model=Scripted(world, "Hi."), mcp_servers=[server])
    with pytest.raises(tenure.InvalidArgument, match="max_retry_attempts"):
        durable(agent)
    agent.tools = [paying(world)]
    async with throwaway(durable(agent, idempotent=["pay"])) as runtime:
        assert "max_retry_attempts" in (await outcome_of(runtime.session())).error
    assert world.requests == []


async def test_a_sub_agent_goes_on_after_a_crash_and_its_tokens_are_charged(world):
    clerk = Agent(
        "clerk", model=Hanging(world, call("pay", usd=1), None, echo), tools=[paying(world)]
    )
    model = Scripted(world, call("clerk", input="7"), echo)
    async with throwaway(
        durable(Agent("a", model=model, tools=[clerk.as_tool("clerk", "")])), **IMPATIENT
    ) as runtime:
        await (session := runtime.session(budget={"tokens": 100})).send("go", input_id="m")
        await eventually(lambda: len(world.requests) == 3)
        await runtime.crash()
        await session.resolve((await question(session)).id, "retry")
        assert await output(session, "m") == "paid 1"
        assert (await session.snapshot()).budget == {"tokens": 60}
    assert world.runs == [["pay", 1]]


@pytest.mark.parametrize("how", ["run", "run_sync"])
async def test_an_agent_that_a_tool_runs_asks_a_person(world, how):
    pay = paying(world, needs_approval=True)
    clerk = Agent("clerk", model=Scripted(world, call("pay", usd=1), echo), tools=[pay])

    async def run():
        return (await Runner.run(clerk, "7")).final_output

    def run_sync():
        return Runner.run_sync(clerk, "7").final_output

    tools = [function_tool(run), function_tool(run_sync)]
    agent = Agent("a", model=Scripted(world, call(how), echo), tools=tools)
    async with throwaway(durable(agent), max_waiting=0) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        asked = await question(session)
        await logged(session, "turn.suspended")
        await session.approve(asked.id)
        assert await output(session, "m") == "paid 1"
    assert (world.runs, len(world.requests)) == ([["pay", 1]], 4)


async def test_an_agent_can_be_the_summariser(world):
    summariser = Agent("summariser", model=Scripted(World(), "They met."))
    agent = durable(
        Agent("a", model=Scripted(world, "Hi.")), max_history_tokens=1, summarize=summariser
    )
    async with throwaway(agent) as runtime:
        session = runtime.session(budget={"tokens": 100})
        await output_of(session, "one")
        await output_of(session, "two")
        assert (await session.snapshot()).budget == {"tokens": 70}
    summary, message = world.requests[-1]["input"]
    assert (summary["content"][-9:], message["content"]) == ("They met.", "two")


async def test_a_change_to_the_context_that_cannot_be_recorded_fails_the_turn_by_name(world):
    @function_tool
    def keep(context: sdk.RunContextWrapper[Account]):
        context.context.notes.append(iter([]))

    agent = Agent("a", model=Scripted(world, call("keep"), echo), tools=[keep])
    async with throwaway(durable(agent, context=lambda turn: Account())) as runtime:
        assert "context.notes" in (await outcome_of(runtime.session())).error


async def test_a_replay_that_finds_no_snapshot_of_its_sandbox_fails(world, tmp_path):
    config = sandbox_config(LocalSnapshotSpec(base_path=tmp_path / "snapshots"))
    async with throwaway(durable(sandbox_agent(world), run_config=config)) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        asked = await question(session)
        # Else the turn would replay at once after the crash, and could fail before the answer.
        await logged(session, "turn.suspended")
        shutil.rmtree(tmp_path / "snapshots")
        await runtime.crash()
        await session.approve(asked.id)
        assert "no snapshot" in (await session.result("m")).error
    assert world.runs == []


@pytest.mark.parametrize(
    ("options", "meant"),
    [
        ({"read_only": ["pya"]}, "'pay'"),
        ({"max_turn": 3}, "'max_turns'"),
        ({"context": Account()}, "lambda turn"),
    ],
)
def test_a_mistaken_option_is_refused_at_once(world, options, meant):
    with pytest.raises(tenure.InvalidArgument) as refusal:
        durable(Agent("a", tools=[paying(world)]), **options)
    assert meant in str(refusal.value)


async def test_a_misspelt_mcp_tool_is_refused_before_the_model_is_called(world):
    agent = Agent("a", model=Scripted(world, "Hi."), mcp_servers=[Files(reading(world))])
    async with throwaway(durable(agent, read_only=["raed"])) as runtime:
        assert "Did you mean 'read'" in (await outcome_of(runtime.session())).error
    assert world.requests == []
