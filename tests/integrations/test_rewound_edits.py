"""A rewind that keeps the state keeps changes in place, and brings back removed messages."""

import asyncio
import time
from types import SimpleNamespace

import pytest

import tenure
from tenure.host.settings import Settings
from tenure.host.storage import maintenance
from tenure.integrations import current_turn
from tenure.integrations.summaries import GONE, HEADING
from tenure.integrations.transcript import REWOUND
from tenure.testing import throwaway
from tests.integrations.frameworks import langchain_model, openai_model, pydantic_model
from tests.integrations.model_server import HANG, text_of
from tests.support.sessions import outcome_of, output_of
from tests.support.waiting import eventually

LONG = "." * 8000


def wanted(verb):
    """The word after this verb in the turn's input, as in "hook A" or "tool B"."""
    words = current_turn().text.split()
    return words[words.index(verb) + 1] if verb in words else None


def blanked(text, by):
    return text.replace(f"secret{wanted(by)}", "blank") if isinstance(text, str) else text


def pydantic_ai(url, **options):
    from pydantic_ai import Agent, ModelRequest, RunContext
    from pydantic_ai.capabilities import ProcessHistory

    from tenure.integrations.pydantic_ai import durable

    def blank(messages, by):
        for part in (part for each in messages for part in each.parts):
            if hasattr(part, "content"):
                part.content = blanked(part.content, by)

    def hook(messages):
        blank(messages, "hook")
        if wanted("sum") and messages[-1].parts[-1].part_kind == "user-prompt":
            return [ModelRequest.user_text_prompt(f"Summed {len(messages)}."), messages[-1]]
        return messages[-int(count) :] if (count := wanted("trim")) else messages

    async def work(ctx: RunContext) -> str:
        """Works."""
        blank(ctx.messages, "tool")
        if at := wanted("remove"):
            del ctx.messages[int(at)]
        return "worked"

    hooks = [ProcessHistory(hook)]
    agent = Agent(pydantic_model(url), system_prompt="Be brief.", tools=[work], capabilities=hooks)
    return durable(agent, **options)


def openai_agents(url, **options):
    from agents import Agent, GuardrailFunctionOutput, function_tool, input_guardrail

    from tenure.integrations.openai_agents import durable

    @input_guardrail(run_in_parallel=False)
    def hook(context, agent, items):
        for item in items if isinstance(items, list) else ():
            if "content" in item:
                item["content"] = blanked(item["content"], "hook")
        return GuardrailFunctionOutput(None, False)

    @function_tool
    async def work() -> str:
        """Works."""
        return "worked"

    parts = {"instructions": "Be brief.", "tools": [work], "input_guardrails": [hook]}
    return durable(Agent("support", model=openai_model(url), **parts), **options)


def langgraph(url, return_direct=False, **options):
    from langchain.agents import create_agent
    from langchain.agents.middleware import before_model
    from langchain.tools import ToolRuntime, tool
    from langchain_core.messages import HumanMessage, RemoveMessage, ToolMessage
    from langgraph.graph.message import REMOVE_ALL_MESSAGES
    from langgraph.types import Command

    from tenure.integrations.langgraph import durable

    def blank(messages, by):
        for message in messages:
            message.content = blanked(message.content, by)

    @before_model
    async def hook(state, runtime):
        blank(messages := state["messages"], "hook")
        if wanted("sum") and messages[-1].type == "human":
            summary = HumanMessage(f"Summed {len(messages)}.", id="summary")
            return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), summary, messages[-1]]}
        trimmed = messages[: -int(count)] if (count := wanted("trim")) else []
        return {"messages": [RemoveMessage(each.id) for each in trimmed]} if trimmed else None

    @tool(return_direct=return_direct)
    async def work(runtime: ToolRuntime):
        """Works."""
        blank(messages := runtime.state["messages"], "tool")
        gone = [RemoveMessage(messages[int(at)].id)] if (at := wanted("remove")) else []
        answer = ToolMessage("worked", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [*gone, answer]})

    graph = create_agent(langchain_model(url), [work], system_prompt="Be brief.", middleware=[hook])
    return durable(graph, step_nodes=["hook.before_model"], **options)


ALL, WITH_EDITING_TOOLS = [pydantic_ai, openai_agents, langgraph], [pydantic_ai, langgraph]


@pytest.fixture
def model(model):
    """Answers an input that begins with "say" at once, and any other after a call of the tool."""

    def script(messages):
        if messages[-1]["role"] == "tool":
            return model.endings.pop() if model.endings else "Done."
        return (
            "Fine." if text_of(messages[-1]).split("\n")[-1].startswith("say") else [("work", {})]
        )

    model.script, model.endings = script, []
    return model


async def say(session, *texts):
    for text in texts:
        await output_of(session, text)


async def past(session, model):
    """What the model is sent ahead of one more input, with a short word for each notice."""
    await output_of(session, "say")
    system, *rest = model.requests[-1]
    assert text_of(system) == "Be brief." and all(each["role"] != "system" for each in rest)
    texts = [str(text).replace(LONG, "").removeprefix(HEADING) for _, text in model.heard()[:-1]]
    return ["rewound" if REWOUND in text else "gone" if GONE in text else text for text in texts]


@pytest.mark.parametrize("build", ALL)
async def test_an_edit_stays_in_memory_in_a_fork_after_a_restart_and_after_a_prune(
    build, model, home, monkeypatch
):
    expected = ["say 1", "Fine.", "say blank", "Fine.", "rewound"]
    async with tenure.open(build(model.url), home=home) as runtime:
        await say(session := runtime.session("chat"), "say 1")
        between = time.time()
        await say(session, "say secretA", "hook A", "say 4")
        await session.rewind(2, effects="keep")
        fork = await session.fork()
        for each in (session, fork):
            assert await past(each, model) == expected
        expected += ["say", "Fine."]
        assert await past(session, model) == expected
        assert await past(await fork.fork(), model) == expected
        await session.rewind(5)
    async with tenure.open(build(model.url), home=home) as runtime:
        session = runtime.session("chat")
        assert await past(session, model) == expected
        await session.rewind(5)
        monkeypatch.setattr(maintenance, "time", SimpleNamespace(time=lambda: between))
        await asyncio.to_thread(maintenance.prune, Settings(home=home), 0, False, lambda *_: None)
        assert await past(session, model) == ["gone", *expected[2:]]


@pytest.mark.parametrize("build", ALL)
async def test_edits_stay_through_one_rewind_after_another(build, model):
    async with throwaway(build(model.url)) as runtime:
        await say(session := runtime.session(), "say secretA", "say secretB", "say secretC")
        for text, after in (("hook C", 3), ("hook B", 3), ("work", 2), ("hook A", 2)):
            await say(session, text)
            await session.rewind(after, effects="keep")
        assert await past(session, model) == [*["say blank", "Fine."] * 2, "rewound"]


@pytest.mark.parametrize("build", ALL)
async def test_an_edit_goes_back_with_the_state_if_no_effect_ran(build, model):
    async with throwaway(build(model.url)) as runtime:
        await say(session := runtime.session(), "say secretA secretB", "hook A")
        await session.rewind(1, effects="keep")
        await say(session, "say hook B")
        await session.rewind(1, effects="keep")
        for each in (await session.fork(), session):
            assert await past(each, model) == ["say blank secretB", "Fine.", "rewound"]


@pytest.mark.parametrize("ending", ["Done.", 400, [HANG]], ids=["done", "failed", "stopped"])
@pytest.mark.parametrize("build", WITH_EDITING_TOOLS)
async def test_blanked_text_stays_and_a_removed_message_returns_however_the_turn_ended(
    build, model, ending
):
    async with throwaway(build(model.url)) as runtime:
        await say(session := runtime.session(), "say secretA", "say 2")
        model.endings = [ending]
        receipt = await session.send("tool A remove 2 secretA")
        await eventually(lambda: not model.endings)
        if ending == [HANG]:
            await session.interrupt()
        await session.result(receipt.input_id)
        await session.rewind(2, effects="keep")
        assert await past(session, model) == ["say blank", "Fine.", "say 2", "Fine.", "rewound"]


async def test_a_rewind_takes_back_an_edit_that_parts_a_call_from_its_result(model):
    async with throwaway(langgraph(model.url, return_direct=True)) as runtime:
        await say(session := runtime.session(), "work", "remove 2")
        assert (await outcome_of(session, "say")).outcome == "failed"
        await session.rewind(1, effects="keep")
        assert await past(session, model) == ["work", "['work']", "worked", "rewound"]


@pytest.mark.parametrize("build", WITH_EDITING_TOOLS)
async def test_a_hooks_summary_goes_back(build, model):
    async with throwaway(build(model.url)) as runtime:
        await say(session := runtime.session(), "say 1", "say secretA", "hook A", "sum up")
        await say(session, "say 5", "sum up")
        await session.rewind(5, effects="keep")
        summary, *rest = await past(session, model)
        assert summary == "Summed 9." and rest[0] == "sum up" and rest[-3] == "say 5"
        await session.rewind(2, effects="keep")
        assert await past(session, model) == ["say 1", "Fine.", "say blank", "Fine.", "rewound"]


@pytest.mark.parametrize("build", WITH_EDITING_TOOLS)
async def test_trimmed_messages_come_back_with_what_was_blanked_in_them(build, model):
    async with throwaway(build(model.url)) as runtime:
        await say(session := runtime.session(), "say 1", "say 2", "say secretA", "say 4")
        await say(session, "trim 9 tool A", "say trim 1")
        assert model.heard() == [("user", "say trim 1")]
        await session.rewind(3, effects="keep")
        expected = ["say 1", "Fine.", "say 2", "Fine.", "say blank", "Fine.", "rewound"]
        for each in (await session.fork(), session):
            assert await past(each, model) == expected
        await say(session, "say 8", "say trim 3")
        assert await past(session, model) == ["say 8", "Fine.", "say trim 3", "Fine."]


@pytest.mark.parametrize("build", ALL)
async def test_an_edit_that_the_model_refused_does_not_return_with_a_rewind(build, model):
    async with throwaway(build(model.url)) as runtime:
        await say(session := runtime.session(), "say secretA", "work")
        script, model.script = model.script, lambda messages: 400
        await outcome_of(session, "hook A")
        model.script = script
        await session.rewind(1, effects="keep")
        assert await past(session, model) == ["say secretA", "Fine.", "rewound"]


async def test_a_rewound_input_that_an_edit_moved_takes_no_answers_place(model):
    from pydantic_ai import Agent, ModelRequest, RunContext

    from tenure.integrations.pydantic_ai import durable

    async def forget(ctx: RunContext, text: str) -> str:
        """Forgets a text, and the answer to it."""
        told, _, asked, call = ctx.messages
        told.parts[0].content, asked.parts[0].content, call.parts[0].args = "blank", "Forget.", {}
        ctx.messages[1:3] = [asked, ModelRequest.user_text_prompt("Forgotten.")]
        return "forgotten"

    replies = iter(["Noted.", [("forget", {"text": "it"})], "Done.", "Fine."])
    model.script = lambda messages: next(replies)
    async with throwaway(durable(Agent(pydantic_model(model.url), tools=[forget]))) as runtime:
        await say(session := runtime.session(), "secret", "Forget the secret.")
        await session.rewind(1, effects="keep")
        await say(session, "Hello.")
    assert model.heard()[0] == ("user", "blank") and "secret" not in str(model.heard())
    assert model.heard()[1] == ("assistant", "Noted.") and "Forget." not in str(model.heard())


@pytest.mark.parametrize("build", WITH_EDITING_TOOLS)
async def test_a_failed_turn_keeps_its_calls_when_its_retry_is_rewound(build, model):
    async with throwaway(build(model.url)) as runtime:
        await say(session := runtime.session(), "say secretA secretB")
        model.endings = [[("work", {})], 400]
        await outcome_of(session, "hook A")
        await session.result((await session.retry()).input_id)
        await session.rewind(2, effects="keep")
        await say(session, "hook B")
        await session.rewind(2, effects="keep")
        failed = ["hook A", "['work']", "worked"]
        assert await past(session, model) == ["say blank blank", "Fine.", *failed, "rewound"]


@pytest.mark.parametrize("build", ALL)
async def test_a_fork_hears_once_of_each_call_of_a_failed_turn_and_its_retry(build, model):
    async with throwaway(build(model.url)) as runtime:
        await outcome_of(session := runtime.session(), "say 1")
        model.endings = [[("work", {})], 400]
        await outcome_of(session, "work")
        await session.result((await session.retry()).input_id)
        failed = ["say 1", "Fine.", "work", "['work']", "worked"]
        assert await past(await session.fork(after_turn=2), model) == failed
        await session.rewind(2, effects="keep")
        fork = await session.fork()
        for each in (await fork.fork(), fork, session):
            assert await past(each, model) == [*failed, "rewound"]
            assert str(model.heard()).count("- work(") == 1
            await each.rewind(1, effects="keep")
            assert await past(each, model) == [*failed[:2], "rewound"]
            assert str(model.heard()).count("- work(") == 2


@pytest.mark.parametrize("build", ALL)
async def test_rewound_turns_take_no_place_among_the_last_turns(build, model):
    async with throwaway(build(model.url, last_turns=2)) as runtime:
        await say(session := runtime.session(), "say 1", "say 2", "say secretA")
        await say(session, "hook A", "say 5", "say 6")
        await session.rewind(3, effects="keep")
        assert await past(session, model) == ["say 2", "Fine.", "say blank", "Fine.", "rewound"]
        assert await past(session, model) == ["say blank", "Fine.", "rewound", "say", "Fine."]
        assert await past(session, model) == ["rewound", "say", "Fine.", "say", "Fine."]


@pytest.mark.parametrize("build", ALL)
async def test_a_summariser_reads_nothing_that_a_rewound_turn_blanked(build, model):
    options = {"max_history_tokens": 3000, "summarize": lambda text: text.replace(LONG, "")}
    async with throwaway(build(model.url, **options)) as runtime:
        await say(session := runtime.session(), f"say secretA{LONG}", "hook A")
        await session.rewind(1, effects="keep")
        await say(session, f"say {LONG}")
        await say(session, "say")
    summary = model.heard()[0][1]
    assert summary.startswith(f"{HEADING}User: say blank") and "hook" not in summary


@pytest.mark.parametrize("build", ALL)
async def test_an_edit_of_the_summary_stays(build, model):
    options = {"max_history_tokens": 3500, "summarize": lambda text: "secretA"}
    async with throwaway(build(model.url, **options)) as runtime:
        await say(session := runtime.session(), f"say {LONG}{LONG[:3000]}", f"say {LONG[:3000]}")
        await say(session, "say 3", "hook A")
        await session.rewind(3, effects="keep")
        kept = [f"say {LONG[:3000]}", "Fine.", "say 3", "Fine."]
        assert await past(session, model) == ["blank", *kept, "rewound"]
