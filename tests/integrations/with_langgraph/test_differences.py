"""What Tenure adds to a graph, and so cannot be compared with the graph alone."""

import asyncio
import json
import operator
import threading
from functools import partialmethod
from typing import Annotated

import pytest
from fastmcp import Client, FastMCP
from langchain.agents import AgentState, create_agent
from langchain.agents import middleware as m
from langchain.tools import ToolRuntime
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.func import entrypoint
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic import SecretStr

import tenure
from tenure.integrations import current_turn
from tenure.integrations.langgraph import durable
from tenure.testing import throwaway
from tests.integrations.differential import World
from tests.integrations.with_langgraph.agents import (
    BANK,
    MAIL,
    PAY,
    clerk,
    failing,
    mailer,
    mcp_server,
    mcp_tools,
)
from tests.integrations.with_langgraph.graphs import Log
from tests.integrations.with_langgraph.kit import Scripted, chain, model, tool_loop, tool_named
from tests.support.sessions import logged, outcome_of, output, output_of, question

IMPATIENT = {"cancel_timeout": 0.05, "shutdown_timeout": 0.05}


@pytest.fixture
def world():
    return World()


async def first_question(agent, content="go"):
    async with throwaway(agent, **IMPATIENT) as runtime:
        await (session := runtime.session()).send(content)
        return await question(session)


def delegating(world, inner, *answer):
    @tool
    def delegate(task: str) -> str:
        """Hands a task to the clerk."""
        return inner.invoke({"messages": [("user", task)]})["messages"][-1].text

    return create_agent(model(world, [("delegate", {"task": "7"})], *answer), [delegate])


# ---- State after a Stop ----


@pytest.mark.parametrize("rounds", [[[PAY], [MAIL]], [[PAY, MAIL]]], ids=["later", "beside it"])
async def test_a_graph_that_is_stopped_knows_that_it_has_paid(world, rounds):
    class State(AgentState):
        paid: Annotated[list, operator.add]

    @tool
    async def pay(to: str, runtime: ToolRuntime):
        """Pays."""
        answer = ToolMessage(str(runtime.state["paid"]), tool_call_id=runtime.tool_call_id)
        return Command(update={"paid": [to], "messages": [answer]})

    @tool
    async def mail(to: str):
        """Waits to be stopped, twice."""
        world.ran("mail")
        if len(world.runs) < 3:
            await current_turn().approve("mail")
        return "sent"

    graph = create_agent(model(world, *rounds), [pay, mail], state_schema=State)
    async with throwaway(durable(graph), **IMPATIENT) as runtime:
        session = runtime.session()
        for times in (1, 2):
            await session.send("go", policy="interrupt")
            await logged(session, "turn.suspended", times=times)
        result = await outcome_of(session, "go", policy="interrupt")
        assert result.output == "['ann', 'ann'] | sent"
        assert await output_of(session, "go") == "['ann', 'ann', 'ann'] | sent"


async def test_a_failed_turn_keeps_its_state_only_if_it_acted():
    def act(state):
        return {"log": ["acted"]}

    def check(state):
        if state["log"][-1] == "bad" or state["log"][-2:] == ["worse", "acted"]:
            raise ValueError

    graph = chain(Log, check, act, ("again", check))
    async with throwaway(durable(graph, step_nodes=["check", "again"], effect_nodes=["act"])) as rt:
        session = rt.session()
        for word in ("bad", "worse"):
            assert (await outcome_of(session, {"log": [word]})).outcome == "failed"
        assert await output_of(session, {"log": ["good"]}) == {
            "log": ["worse", "acted", "good", "acted"]
        }


# ---- Sub-agents ----


async def test_sync_sub_agents_that_wait_hold_no_slot_and_survive_a_restart(world):
    async with throwaway(durable(delegating(world, clerk(world))), max_active=1) as runtime:
        sessions = [runtime.session(name) for name in "ab"]
        for session in sessions:
            await session.send("go", input_id="m")
            await logged(session, "turn.suspended")
        await runtime.crash()
        for session in sessions:
            asked = await question(session)
            assert (asked.kind, asked.name) == ("approval", "pay")
            await session.approve(asked.id)
            assert await output(session, "m") == "mail ann | pay ann"
    assert sorted(world.runs) == [["mail", "ann"]] * 2 + [["pay", "ann"]] * 2


async def test_every_model_is_charged_wherever_it_is_called(world):
    chat = model(world)

    @tool
    def mail(to: str):
        """Asks a model and a sub-agent."""
        create_agent(chat).invoke({"messages": [("user", "hi")]})
        return chat.invoke("hi").text

    def act(state):
        chat.invoke("hi")

    emulator = m.LLMToolEmulator(tools=["pay"], model=chat)
    tools = [mail, tool_named(world, "pay")]
    inner = create_agent(model(world, [MAIL, PAY]), tools, middleware=[emulator])
    graph = chain(MessagesState, act, ("inner", inner))
    async with throwaway(durable(graph, effect_nodes=["act"])) as runtime:
        await output_of(session := runtime.session(budget={"tokens": 100}), "go")
        assert len(world.requests) == 6
        assert (await session.snapshot()).budget == {"tokens": 40}


async def test_an_agent_that_a_step_node_calls_is_streamed_and_one_in_a_tool_is_not(world):
    inner = delegating(world, create_agent(model(world, "Hidden.")), "Shown.")

    def ask(state):
        interrupt("Done?")

    graph = chain(MessagesState, ("call", lambda state: inner.invoke(state)), ask)
    async with throwaway(durable(graph, step_nodes=["call", "ask"])) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        asked = await question(session)
        await runtime.crash()

        async def listen():
            return [delta async for delta in session.stream("m")]

        deltas, _ = await asyncio.gather(listen(), session.approve(asked.id))
    assert "".join(deltas) == "Shown."


async def test_a_sub_agents_tools_and_nodes_can_be_marked(world):
    inner = tool_loop(model(world), [tool_named(world, "mail")])
    durable(delegating(world, inner), read_only=["mail"], step_nodes=["think"])
    hidden = chain(Log, ("call", lambda state: __import__("clerks").inner.invoke(state)))
    durable(hidden, step_nodes=["call"], read_only=["mail"], uses=[inner])
    with pytest.raises(tenure.InvalidArgument, match="Did you mean 'mail'"):
        durable(delegating(world, inner), read_only=["mial"])
    with pytest.raises(tenure.InvalidArgument, match="Did you mean 'step_nodes'"):
        durable(inner, step_node=["think"])


# ---- Failures ----


@pytest.mark.parametrize("how", ["handle_tool_error", "ToolRetryMiddleware"])
async def test_a_person_is_asked_before_a_failed_tool_runs_again(world, how):
    mail = failing(world)
    mail.handle_tool_error = how == "handle_tool_error"
    middleware = [] if mail.handle_tool_error else [m.ToolRetryMiddleware(initial_delay=0)]
    graph = create_agent(model(world, [MAIL], [MAIL]), [mail], middleware=middleware)
    assert (await first_question(durable(graph))).kind == "confirmation"
    assert world.runs == [["mail", "ann"]]


@pytest.mark.parametrize("kind", ["node", "tool"])
async def test_an_effect_that_times_out_is_uncertain(world, kind):
    async def mail(to: str):
        """Hangs."""
        await asyncio.Event().wait()

    if kind == "tool":
        agent = durable(tool_loop(model(world, [MAIL]), [mail], timeout=0.01), step_nodes=["think"])
    else:
        builder = StateGraph(MessagesState).add_node("mail", mail, timeout=0.01)
        agent = durable(builder.add_edge(START, "mail").compile(), effect_nodes=["mail"])
    asked = await first_question(agent)
    assert (asked.kind, asked.name, "run timeout" in asked.reason) == ("confirmation", "mail", True)


async def test_a_shell_command_that_times_out_is_uncertain(world):
    shell = m.ShellToolMiddleware(execution_policy=m.HostExecutionPolicy(command_timeout=0.05))
    graph = mailer(world, shell, rounds=[[("shell", {"command": "sleep 5"})]])
    assert "timed out" in (await first_question(durable(graph))).reason


@pytest.mark.parametrize("trust_hints", [False, True])
async def test_an_mcp_error_is_heard_again_unless_the_hints_are_trusted(world, trust_hints):
    call = ("mail", {"to": "nobody"})
    graph = create_agent(model(world, [call], [call]), await mcp_tools(mcp_server(world)))
    async with throwaway(durable(graph, trust_hints=trust_hints)) as runtime:
        heard = await output_of(runtime.session(), "go")
    assert heard.count("no such person") == 2
    assert ("not run again" in heard, len(world.runs)) == (not trust_hints, 1 + trust_hints)


async def test_an_mcp_call_with_no_answer_is_uncertain(world, monkeypatch):
    # The client's own `timeout` would hold for its handshake and its listing too.
    monkeypatch.setattr(Client, "call_tool", partialmethod(Client.call_tool, timeout=0.2))
    server = FastMCP("bank")

    @server.tool
    async def mail(to: str) -> str:
        await asyncio.Event().wait()

    graph = create_agent(model(world, [MAIL]), await mcp_tools(server))
    assert "timed out" in (await first_question(durable(graph))).reason


@pytest.mark.parametrize("marks", [[], ["bank"]])
async def test_a_hosted_mcp_server_makes_the_model_call_an_effect(world, marks):
    failures = [ConnectionError()]

    def script(messages):
        if failures:
            raise failures.pop()
        return "Paid."

    agent = durable(create_agent(Scripted(world=world, script=script), [BANK]), read_only=marks)
    if marks:
        async with throwaway(agent) as runtime:
            assert await output_of(runtime.session(), "go") == "Paid."
    else:
        assert ((await first_question(agent)).kind, len(world.requests)) == ("confirmation", 1)


def _adds_a_hosted_tool(state):
    model(World()).bind_tools([dict(BANK)]).invoke("hi")


async def _invokes_on_the_loop(state):
    chain(Log, ("a", lambda state: None)).invoke({"log": []})


async def _calls_a_graph_that_is_not_recorded(state):
    await entrypoint()(lambda given: interrupt("Sure?")).ainvoke(1)


@pytest.mark.parametrize(
    ("node", "error"),
    [
        (_calls_a_graph_that_is_not_recorded, "No answer could reach it"),
        (_adds_a_hosted_tool, "hosted tool 'bank'"),
        (_invokes_on_the_loop, "ainvoke"),
        (lambda state: {"log": [SecretStr("hunter2")]}, "SecretStr"),
        (lambda state: {"log": [threading.Lock()]}, "cannot be recorded"),
        (lambda state: state["log"].append(iter([])), "change to state.log"),
    ],
)
async def test_what_shows_only_in_a_node_is_refused_there(node, error):
    async with throwaway(durable(chain(Log, ("node", node)), step_nodes=["node"])) as runtime:
        result = await outcome_of(session := runtime.session(), {"log": []})
        stored = json.dumps([event.payload async for event in session.events()])
    assert error in result.error
    assert 'hunter2"' not in stored


async def test_a_try_that_fails_leaves_nothing_in_the_state(world):
    failures = [ConnectionError()]

    def think(state):
        state["log"].append("thought")
        if failures:
            raise failures.pop()

    async with throwaway(durable(chain(Log, think), step_nodes=["think"])) as runtime:
        assert await output_of(runtime.session(), {"log": []}) == {"log": ["thought"]}


# ---- Models ----


async def test_text_that_middleware_redacts_is_not_streamed(world):
    hiding = m.PIIMiddleware("email", apply_to_output=True)
    asking = m.after_agent(lambda state, runtime: interrupt("Done?") and None)
    async with throwaway(durable(mailer(world, hiding, asking, rounds=["bob@example.com"]))) as rt:
        await (session := rt.session()).send("go", input_id="m")
        asked = await question(session)

        async def listen():
            return [delta async for delta in session.stream("m")]

        deltas, _ = await asyncio.gather(listen(), session.approve(asked.id))
        assert await output(session, "m") == "[REDACTED_EMAIL]"
    assert "bob" not in "".join(deltas)


@pytest.mark.parametrize("kind", ["model", "agent"])
async def test_a_conversation_that_outgrows_the_model_is_summed_up(world, kind):
    def script(messages):
        if len(messages) > 4:
            raise ValueError("The maximum context length is exceeded.")
        return messages[0].text[-5:]

    async def think(state):
        return {"messages": [*state["messages"], await chat.ainvoke(state["messages"])]}

    chat, short = Scripted(world=world, script=script), model(world, "Short")
    summarize = short if kind == "model" else create_agent(short)
    agent = durable(chain(MessagesState, think), step_nodes=["think"], summarize=summarize)
    async with throwaway(agent) as runtime:
        session = runtime.session(budget={"tokens": 100})
        assert [await output_of(session, text) for text in "abc"] == ["a", "a", "Short"]
        assert (await session.snapshot()).budget == {"tokens": 60}
        await output_of(session, "d")
    summaries = [request.count("A summary of the earlier part") for request in world.requests]
    assert max(summaries) == summaries[-1] == 1


async def test_only_a_silent_model_counts_against_model_timeout(world):
    release = threading.Event()

    def script(messages):
        if len(world.requests) == 1:
            release.wait()
        return "Back."

    async def think(state):
        answer = await Scripted(world=world, script=script).ainvoke(state["messages"])
        await asyncio.sleep(1.2)
        return {"messages": [answer]}

    agent = durable(chain(MessagesState, think), step_nodes=["think"], model_timeout=1)
    async with throwaway(agent) as runtime:
        await (session := runtime.session()).send("go", input_id="m")
        try:
            assert (await output(session, "m"), len(world.requests)) == ("Back.", 2)
        finally:
            release.set()


@pytest.mark.parametrize("context", [dict, {"user": "ann"}])
def test_a_context_that_takes_no_turn_is_refused(context):
    with pytest.raises(tenure.InvalidArgument, match="must be a function"):
        durable(create_agent(model(World()), []), context=context)
