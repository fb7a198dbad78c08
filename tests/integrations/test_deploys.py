"""Everyday changes to a framework's agent, deployed while its turn waits for a person."""

from functools import partial

import pytest

import tenure
from tenure import testing
from tenure.turn.replay import replay, unblocking
from tests.deploys.shop import held
from tests.integrations import frameworks
from tests.support.sessions import log, output, output_of, question
from tests.support.waiting import eventually

CALLS = [("mail", {"to": "ann"}), ("refund", {"usd": 1}), ("refund", {"usd": 2})]


def pydantic_ai(url, mail, refund, name="support", **options):
    from pydantic_ai import Agent, Tool

    from tenure.integrations.pydantic_ai import durable

    tools = [mail, Tool(refund, requires_approval=True)]
    return durable(Agent(frameworks.pydantic_model(url), name=name, tools=tools), **options)


def openai_agents(url, mail, refund, name="support", **options):
    from agents import Agent, function_tool

    from tenure.integrations.openai_agents import durable

    tools = [function_tool(mail), function_tool(refund, needs_approval=True)]
    return durable(Agent(name, model=frameworks.openai_model(url), tools=tools), **options)


def langgraph(url, mail, refund, name=None, more=(), **options):
    from langchain.agents import create_agent, middleware

    from tenure.integrations.langgraph import durable

    made = {
        "calls": partial(middleware.ModelCallLimitMiddleware, run_limit=50),
        "tools": partial(middleware.ToolCallLimitMiddleware, run_limit=50),
        "retry": middleware.ToolRetryMiddleware,
        "first": lambda: middleware.before_agent(lambda state, runtime: None, name="first"),
    }
    used = [*(made[each]() for each in more), middleware.HumanInTheLoopMiddleware({"refund": True})]
    model = frameworks.langchain_model(url)
    return durable(create_agent(model, [mail, refund], middleware=used, name=name), **options)


QUIET, RENAMED, LIMITED = {"stream": False}, {"name": "helpdesk"}, {"more": ["calls"]}
TWO = {"more": ["calls", "tools"]}
CHANGES = {
    "pydantic-ai, renamed": (pydantic_ai, {}, RENAMED, {"name": "third"}),
    "pydantic-ai, stream off and on": (pydantic_ai, {}, QUIET, {}),
    "pydantic-ai, stream on": (pydantic_ai, QUIET, RENAMED, RENAMED),
    "OpenAI, renamed and quiet": (openai_agents, {}, RENAMED | QUIET, {}),
    "LangGraph, renamed and quiet": (langgraph, {}, RENAMED | QUIET, {}),
    "LangGraph, one more middleware": (langgraph, {}, LIMITED, LIMITED),
    "LangGraph, yet more": (langgraph, LIMITED, TWO, {"more": ["first", *TWO["more"]]}),
    "LangGraph, a tool wrapper": (langgraph, {}, {"more": ["retry"]}, {"more": ["retry"]}),
    "LangGraph, one middleware less": (langgraph, LIMITED, {}, {}),
    "LangGraph, a rollback": (langgraph, {}, LIMITED, {}),
}  # fmt: skip


@pytest.fixture
def shop(model):
    """The ledger, and the tools that write it."""
    done = []

    def mail(to: str) -> str:
        """Mails."""
        done.append(to)
        return "sent"

    def refund(usd: int) -> str:
        """Refunds."""
        done.append(usd)
        return "refunded"

    def script(messages):
        results = sum(each["role"] == "tool" for each in messages)
        return CALLS[results : results + 1] or "Done."

    model.script = script
    return done, mail, refund


async def until_it_waits(session):
    async def waits():
        return (await log(session))[-1].payload.get("reason") == "waiting"

    asked = await question(session)
    await eventually(waits)
    return asked


@pytest.mark.parametrize("change", CHANGES)
async def test_a_harmless_change_repeats_nothing_and_keeps_the_conversation(
    model, shop, change, monkeypatch
):
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 600)  # No replay may need to sit it out.
    (build, *options), (done, *tools) = CHANGES[change], shop
    first, second, third = (build(model.url, *tools, **each) for each in options)
    async with tenure.open(first, app_version="1") as runtime:
        await (session := runtime.session("s")).send("go", input_id="1")
        asked = await until_it_waits(session)
    [checked] = await testing.check(second)
    assert checked.verdict == "fits" or "a new step, '" in checked.reason
    assert checked.verdict == "fits" or build is langgraph
    async with tenure.open(second, app_version="2") as runtime:
        await (session := runtime.session("s")).approve(asked.id)
        asked = await until_it_waits(session)
        assert asked.preview == {"usd": 2}
    async with tenure.open(third, app_version="3") as runtime:
        await (session := runtime.session("s")).approve(asked.id)
        assert await output(session, "1") == "Done."
        assert (done, len(model.requests)) == (["ann", 1, 2], 4)
        await output_of(session, "thanks")
    assert model.heard() == [
        *[("user", "go"), ("assistant", ["mail"]), ("tool", "sent")],
        *[("assistant", ["refund"]), ("tool", "refunded")] * 2,
        *[("assistant", "Done."), ("user", "thanks")],
    ]


@pytest.mark.parametrize("versions", [({}, LIMITED, LIMITED), ({}, {}, LIMITED), ({}, LIMITED, {})])
async def test_steering_keeps_its_place_when_a_graphs_middleware_comes_or_goes(
    model, shop, versions, monkeypatch
):
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 600)
    done, *tools = shop
    for number, options in enumerate(versions):
        agent = langgraph(model.url, *tools, **options)
        async with tenure.open(agent, app_version=str(number)) as runtime:
            session = runtime.session("s")
            await session.send("go", input_id="1")
            if number == 1:
                await session.steer("in euros")
            if number:
                await session.approve((await question(session)).id)
            await (until_it_waits(session) if number < 2 else output(session, "1"))
    assert (done, len(model.requests)) == (["ann", 1, 2], 4)
    assert model.heard() == [
        *[("user", "go"), ("assistant", ["mail"]), ("tool", "sent")],
        *[("assistant", ["refund"]), ("tool", "refunded"), ("user", "in euros")],
        *[("assistant", ["refund"]), ("tool", "refunded")],
    ]


@pytest.mark.parametrize("build", [pydantic_ai, openai_agents, langgraph])
async def test_a_renamed_tool_holds_the_turn(model, shop, build, monkeypatch):
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 0.2)
    monkeypatch.setattr(unblocking, "OWN_CODE_TIMEOUT", 0.2)
    done, mail, refund = shop

    def notify(to: str) -> str:
        """Mails."""
        return mail(to)

    async with tenure.open(build(model.url, mail, refund), app_version="1") as runtime:
        await (session := runtime.session("s")).send("go", input_id="1")
        asked = await until_it_waits(session)
    async with tenure.open(build(model.url, notify, refund), app_version="2") as runtime:
        await (session := runtime.session("s")).approve(asked.id)
        assert "effect 'mail'" in (await held(session)).held
    async with tenure.open(build(model.url, mail, refund), app_version="1") as runtime:
        session = runtime.session("s")
        await session.approve((await question(session)).id)
        assert await output(session, "1") == "Done."
    assert done == ["ann", 1, 2]
