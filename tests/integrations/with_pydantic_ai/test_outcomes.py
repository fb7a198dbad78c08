"""Where Tenure differs on purpose: it asks before it repeats, and it never guesses."""

import asyncio
import threading
from functools import partialmethod

import pydantic_ai as ai
import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai import capabilities as c

import tenure
from tenure.integrations import current_turn
from tenure.integrations.conversation import Conversation
from tenure.integrations.pydantic_ai import durable
from tenure.testing import throwaway
from tenure.values import exceptions
from tests.integrations.differential import World
from tests.integrations.with_pydantic_ai.kit import last_result, scripted, tool
from tests.integrations.with_pydantic_ai.tool_cases import shop
from tests.support.sessions import outcome_of, output, output_of, payloads, question


@pytest.fixture
def world():
    return World()


async def kinds(session, name):
    return [
        each["kind"] for each in await payloads(session, "item.completed") if each["name"] == name
    ]


async def test_an_effect_that_times_out_is_uncertain(world):
    lands = threading.Event()

    def pay() -> str:
        lands.wait(30)
        return "late"

    agent = Agent(scripted(world, ("pay", {}), last_result), tools=[ai.Tool(pay, timeout=0.01)])
    async with throwaway(durable(agent)) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        asked = await question(session)
        lands.set()
        assert (asked.kind, len(world.requests)) == ("confirmation", 1)
        await session.resolve(asked.id, "done", result="paid")
        assert await output(session, "m") == "paid"


@pytest.mark.parametrize(("timeout", "heard"), [(0.01, "Timed out after 0.01"), (None, "Effect")])
async def test_the_model_hears_of_a_call_that_was_resolved_as_failed(world, timeout, heard):
    async def pay() -> str:
        await asyncio.sleep(30 if timeout else 0)
        raise tenure.Uncertain("The line went dead.")

    agent = Agent(scripted(world, ("pay", {}), last_result), tools=[ai.Tool(pay, timeout=timeout)])
    async with throwaway(durable(agent), max_waiting=0) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        await session.resolve((await question(session)).id, "fail", reason="Not in the ledger.")
        said = await output(session, "m")
    assert said.startswith(heard) and said.endswith("Not in the ledger.")


@pytest.mark.parametrize(("marks", "kind"), [([], "confirmation"), (["job"], "question")])
async def test_a_job_that_has_failed_starts_again_only_if_marked(world, marks, kind):
    agent = Agent(scripted(world, ("job", {})), tools=[tool(world, "job", ai.CallDeferred())])
    async with throwaway(durable(agent, idempotent=marks), max_waiting=0) as runtime:
        await (session := runtime.session()).send("go")
        await session.answer((await question(session)).id, {"error": "It broke half way."})
        assert (await question(session)).kind == kind
    assert len(world.runs) == 1 + len(marks)


@pytest.mark.parametrize("early", [False, True])
async def test_a_job_gives_its_result_by_a_signal_which_closes_the_question(world, early):
    async def job(ctx: ai.RunContext[None]) -> str:
        world.ran(ctx.tool_call_id)
        if early:
            await session.signal(f"result:{ctx.tool_call_id}", {"result": "built"})
        raise ai.CallDeferred

    agent = Agent(scripted(world, ("job", {}), last_result), tools=[job])
    async with throwaway(durable(agent), max_waiting=0) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        if not early:
            await session.signal((await question(session)).preview["signal"], "built")
        assert (await output(session, "m"), len(world.runs)) == ("built", 1)
        assert await runtime.pending() == []


async def test_an_mcp_call_that_gets_no_answer_is_uncertain(world, monkeypatch):
    from fastmcp import Client, FastMCP
    from pydantic_ai.mcp import MCPToolset

    # The toolset's `read_timeout` would hold for its handshake and its listing too.
    monkeypatch.setattr(Client, "call_tool", partialmethod(Client.call_tool, timeout=0.2))
    server = FastMCP("bank")

    @server.tool
    async def pay() -> str:
        await asyncio.Event().wait()

    agent = Agent(scripted(world, ("pay", {}), "Failed."), toolsets=[MCPToolset(server)])
    async with throwaway(durable(agent)) as runtime:
        session = runtime.session()
        await session.send("go")
        assert (await question(session)).kind == "confirmation"
    assert len(world.requests) == 1


@pytest.mark.parametrize("behavior", ["retry", "failed"])
async def test_a_call_that_a_server_has_refused_is_not_run_again(world, behavior):
    read = ("read", {"path": "missing"})
    toolsets = [shop(world, tool_error_behavior=behavior)]
    agent = Agent(scripted(world, read, read, last_result), toolsets=toolsets, retries=3)
    async with throwaway(durable(agent)) as runtime:
        heard = await output_of(runtime.session())
    assert "No such file." in heard and "not run again" in heard
    assert world.runs == [["read", "missing"]]


@pytest.mark.parametrize(("trust", "kind"), [(False, "effect"), (True, "step")])
async def test_a_servers_hints_count_only_when_trusted(world, trust, kind):
    model = scripted(world, ("shop_read", {"path": "a"}), "Done.")
    agent = Agent(model, toolsets=[shop(world).prefixed("shop")])
    async with throwaway(durable(agent, trust_hints=trust)) as runtime:
        await output_of(session := runtime.session())
        assert await kinds(session, "shop_read") == [kind]


async def test_a_replay_is_offered_the_tools_that_the_server_had(world):
    toolset = shop(world, cache_tools=False)
    model = scripted(world, ("read", {"path": "a"}), ("pay", {}), "Done.")
    agent = Agent(model, toolsets=[toolset], tools=[tool(world, "pay", requires_approval=True)])
    async with throwaway(durable(agent)) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        asked = await question(session)
        toolset.client.transport.server.local_provider.remove_tool("read")
        await runtime.crash()
        await session.approve(asked.id)
        assert await output(session, "m") == "Done."
    assert world.requests[-1]["tools"] == ["pay"]
    assert world.requests[-1]["parts"][2]["content"] == {"text": "a"}


@pytest.mark.parametrize(("marks", "effects"), [([], ["effect"]), (["mcp_server:*"], [])])
async def test_a_hosted_mcp_server_makes_the_model_call_an_effect(world, marks, effects):
    native = [ai.MCPServerTool(id="bank", url="https://example.com/mcp"), ai.WebSearchTool()]
    agent = Agent(scripted(world, "Done."), capabilities=list(map(c.NativeTool, native)))
    async with throwaway(durable(agent, read_only=marks)) as runtime:
        await output_of(session := runtime.session())
        assert await kinds(session, "hosted tools") == effects


async def test_after_a_stop_the_model_hears_what_is_known_of_each_call(world):
    secret = ai.ToolReturn("shown", metadata={"hidden": 1})
    tools = [tool(world, "build", ai.CallDeferred()), tool(world, "look", secret)]
    agent = Agent(scripted(world, [("build", {}), ("look", {})], "Hm."), tools=tools)
    async with throwaway(durable(agent)) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        assert (await question(session)).name == "result of build"
        await session.interrupt()
        await session.result("m")
        await output_of(session, "And?")
    build, look = world.requests[-1]["parts"][3:5]
    assert "was started" in build["content"] and build["outcome"] == "interrupted"
    assert look["content"] == "shown"


async def test_a_sub_agents_tokens_are_charged_and_its_text_is_not_streamed(world):
    clerk = Agent(scripted(world, "Private."))

    async def delegate() -> str:
        async with clerk.run_stream("go") as streamed:
            return await streamed.get_output()

    agent = Agent(scripted(world, ("delegate", {}), "Done."), tools=[delegate])
    async with throwaway(durable(agent)) as runtime:
        await output_of(session := runtime.session())
        assert await kinds(session, "model") == ["step"] * 3
        assert len(await kinds(session, "spend")) == 3
        await output_of(session)
    assert [part.get("content") for part in world.requests[-1]["parts"]].count("Private.") == 1


async def test_a_tool_that_waits_needs_no_confirmation_after_a_restart(world):
    async def pay() -> str:
        return "paid" if await current_turn().approve("pay") else "not paid"

    agent = Agent(scripted(world, ("pay", {}), last_result), tools=[pay])
    async with throwaway(durable(agent), max_waiting=0) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        asked = await question(session)
        await runtime.restart()
        await session.approve(asked.id)
        assert await output(session, "m") == "paid"


async def test_a_runs_timeout_ends_a_wait_for_a_person(world):
    tools = [tool(world, "pay", requires_approval=True)]
    agent = Agent(scripted(world, ("pay", {})), tools=tools)
    async with throwaway(durable(agent, timeout=600), max_waiting=0) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        await question(session)
        await runtime.advance(601)
        assert "RunTimedOut" in (await session.result("m")).error


@pytest.mark.parametrize(
    "use",
    [
        lambda ctx: ctx.request_compaction(capability=c.Hooks()),
        lambda ctx: ctx.submit_output("final_result", {"response": 1}),
        lambda ctx: ctx.in_flight,
    ],
    ids=["request_compaction", "submit_output", "in_flight"],
)
async def test_what_a_replay_could_not_repeat_is_refused_by_name(world, use, request):
    async def act(ctx: RunContext) -> None:
        await use(ctx)

    agent = Agent(scripted(world, ("act", {})), toolsets=[ai.FunctionToolset([act])])
    async with throwaway(durable(agent, read_only=["act"])) as runtime:
        result = await outcome_of(runtime.session())
    assert result.error.startswith("UserError") and request.node.callspec.id in result.error


def test_a_misspelt_name_is_refused_at_once(world):
    def summary(text: str) -> str: ...

    agent = Agent(scripted(world, "a"), tools=[tool(world, "refund")], output_type=summary)
    durable(agent, read_only=["summary"], idempotent=["ref*"])
    with pytest.raises(tenure.InvalidArgument, match="Did you mean 'refund'"):
        durable(agent, read_only=["refnud"])
    with pytest.raises(tenure.InvalidArgument, match="Did you mean 'usage_limits'"):
        durable(agent, usage_limit=3)
    with pytest.raises(tenure.InvalidArgument, match="function of the turn"):
        durable(agent, deps="ann")
    with pytest.raises(tenure.InvalidArgument, match="takes the turn"):
        durable(agent, deps=lambda: "ann")
    with pytest.raises(tenure.InvalidArgument, match=r"not a tests\..*World"):
        durable(world)


async def test_a_misspelt_tool_of_a_server_is_refused_before_the_model_is_asked(world):
    agent = Agent(scripted(world, "a"), toolsets=[shop(world)])
    async with throwaway(durable(agent, read_only=["raed"])) as runtime:
        assert "Did you mean 'read'" in (await outcome_of(runtime.session())).error
    assert world.requests == []


async def test_a_failure_in_stored_format_1_is_heard_as_it_was(world, monkeypatch):
    result = {"kind": "model_retry", "message": "Less."}
    types = ["tenure.integrations.pydantic_ai:_ToolFailed", "builtins:Exception"]
    stored = {"types": types, "message": "Less.", "args": ["Less."], "lost": []}

    async def on_record(*args, **keywords):
        raise exceptions.rebuild(stored | {"attributes": {"result": result}})

    monkeypatch.setattr(Conversation, "tool", on_record)
    agent = Agent(scripted(world, ("pay", {}), last_result), tools=[tool(world, "pay")])
    async with throwaway(durable(agent)) as runtime:
        assert await output_of(runtime.session()) == "Less."
