"""Edits of old messages hold through cuts, stops, failures and replays, and go when those do."""

import asyncio
import re
from copy import deepcopy
from typing import Annotated, TypedDict

import pytest

import tenure
from tenure.integrations import current_turn
from tenure.integrations.changes import seals
from tenure.integrations.message_edits import edited, edits_between, without_oldest
from tenure.testing import throwaway
from tests.integrations.frameworks import langchain_model, openai_model, pydantic_model
from tests.integrations.model_server import HANG, text_of
from tests.support.sessions import outcome_of, output_of, question
from tests.support.waiting import eventually

FILLER = " " + "." * 2000
working = set()
"""The sessions whose tool waits to be let go."""


def does(what):
    return what in current_turn().text


async def until_stopped():
    if does("slowly"):
        working.add(current_turn().session_id)
        await eventually(lambda: current_turn().session_id not in working)


def blanked(text):
    return text.replace("secret", "blank") if does("redact") else text


def pydantic_ai(url, **options):
    from pydantic_ai import Agent, ModelRetry, RunContext
    from pydantic_ai.capabilities import ProcessHistory

    from tenure.integrations.pydantic_ai import durable

    def hook(messages):
        for part in (part for message in messages[:-1] for part in message.parts):
            if does("hook") and part.part_kind in ("user-prompt", "tool-return"):
                part.content += "~"
            if isinstance(getattr(part, "content", None), str):
                part.content = blanked(part.content)
        return messages

    async def work(ctx: RunContext) -> str:
        """Works."""
        await until_stopped()
        if does("edit"):
            next(p for p in ctx.messages[0].parts if p.part_kind == "user-prompt").content += "+"
        if does("remove"):
            del ctx.messages[3]
        if does("orphan"):
            del ctx.messages[1]
        if does("raise"):
            raise ModelRetry("No.")
        if does("crash"):
            raise ValueError("No.")
        return "worked"

    hooks = [ProcessHistory(hook)]
    agent = Agent(pydantic_model(url), system_prompt="Be brief.", tools=[work], capabilities=hooks)
    return durable(agent, **options)


def openai_agents(url, **options):
    from agents import Agent, RunConfig, function_tool

    from tenure.integrations.openai_agents import durable

    def hook(data):
        items = data.model_data.input
        for at, item in enumerate(items[:-1] if does("hook") else ()):
            if item.get("role") == "user" or "output" in item:
                key = "output" if "output" in item else "content"
                items[at] = item | {key: item[key] + "~"}
        return data.model_data

    @function_tool
    async def work() -> str:
        """Works."""
        return "worked"

    agent = Agent("support", instructions="Be brief.", model=openai_model(url), tools=[work])
    return durable(agent, run_config=RunConfig(call_model_input_filter=hook), **options)


def langgraph(url, **options):
    from langchain.agents import create_agent
    from langchain.agents.middleware import before_model
    from langchain.tools import ToolRuntime
    from langchain_core.messages import RemoveMessage, ToolMessage
    from langgraph.types import Command

    from tenure.integrations.langgraph import durable

    @before_model
    async def hook(state, runtime):
        for message in state["messages"][:-1]:
            if does("hook") and message.type in ("human", "tool"):
                message.content += "~"
            message.content = blanked(message.content)

    async def work(runtime: ToolRuntime):
        """Works."""
        await until_stopped()
        messages = runtime.state["messages"]
        if does("edit"):
            messages[0].content += "+"
        if does("crash"):
            raise ValueError("No.")
        gone = [messages[3]] if does("remove") else [messages[1]] if does("orphan") else []
        answer = ToolMessage("worked", tool_call_id=runtime.tool_call_id, artifact="private")
        answer.status = "error" if does("raise") else "success"
        return Command(update={"messages": [*(RemoveMessage(each.id) for each in gone), answer]})

    graph = create_agent(langchain_model(url), [work], system_prompt="Be brief.", middleware=[hook])
    return durable(graph, step_nodes=["hook.before_model"], **options)


ALL, WITH_EDITING_TOOLS = [pydantic_ai, openai_agents, langgraph], [pydantic_ai, langgraph]


@pytest.fixture
def model(model):
    """Calls the tool and answers. The input says what else is to happen after the tool."""

    def script(messages):
        if sum(len(text_of(each)) for each in messages) > model.window:
            return 400, "This model's maximum context length is 1000 tokens.", {}
        asked = [text_of(each) for each in messages if each["role"] == "user"][-1]
        if messages[-1]["role"] == "user":
            return [("work", {})]
        if "hang" in asked and not model.has_hung:
            model.has_hung = True
            return [HANG]
        return 400 if "fail" in asked else f"Answer {asked[0]}."

    model.script, model.window, model.has_hung = script, 10**6, False
    return model


def summarize(text):
    return "S" + "".join(sorted({*"".join(re.findall(r"(?:: S|User: )(\d+)", text))}))


def users(model):
    """The last request's user messages: a summary or a turn's number, with any marks of edits."""
    assert [text_of(each) for each in model.requests[-1] if each["role"] == "system"] == [
        "Be brief."
    ]
    assert model.requests[-1][0]["role"] == "system"
    texts = [text for role, text in model.heard() if role == "user"]
    return [re.sub(r"[^S\d+~]", "", text) for text in texts]


async def stopped(session, model, text):
    receipt = await session.send(text)
    await eventually(lambda: model.has_hung)
    await session.interrupt()
    await session.result(receipt.input_id)


@pytest.mark.parametrize("build", ALL)
async def test_every_turn_is_heard_once_in_the_summary_or_after_it(build, model):
    agent = build(model.url, max_history_tokens=4500, summarize=summarize)
    async with throwaway(agent) as runtime:
        session, summaries = runtime.session(), set()
        for number in range(1, 8):
            text = f"{number} hook edit{FILLER * 3}"
            if number == 3:
                await stopped(session, model, f"{text} hang")
            else:
                await output_of(session, text)
            heard = [each.rstrip("+~") for each in users(model)]
            assert "".join(heard).removeprefix("S") == "123456789"[:number]
            assert sum(role == "tool" for role, _ in model.heard()) == sum(map(str.isdigit, heard))
            summaries |= {each for each in heard if "S" in each}
        fork = await session.fork()
        await output_of(session, "0")
        from_memory = model.heard()
        await output_of(fork, "0")
    assert len(summaries) > 1
    assert model.heard() == from_memory


@pytest.mark.parametrize("build", ALL)
async def test_an_edited_message_is_left_out_with_its_turn(build, model):
    mark = "" if build is openai_agents else "~+"  # Its filter edits one request only.
    async with throwaway(build(model.url, last_turns=2)) as runtime:
        session = runtime.session()
        for text in ("1", "2", "3 hook", "4"):
            await output_of(session, text)
        assert re.fullmatch(f"2{mark}3{mark}4", "".join(users(model)))
        await output_of(session, "5 hook")
        await output_of(session, "6")
        assert re.fullmatch(f"4{mark}5{mark}6", "".join(users(model)))


@pytest.mark.parametrize("build", ALL)
async def test_a_cut_in_the_middle_of_a_turn_leaves_out_what_that_turn_has_edited(build, model):
    model.window = 5000
    async with throwaway(build(model.url, summarize=summarize)) as runtime:
        session = runtime.session()
        for text in (f"1{FILLER}", f"2{FILLER}", f"3 hook{FILLER}", "4"):
            await output_of(session, text)
            heard = "".join(users(model)).replace("~", "")
            assert heard.removeprefix("S") == "1234"[: int(text[0])]
    assert heard[0] == "S"


@pytest.mark.parametrize("build", WITH_EDITING_TOOLS)
async def test_an_edit_of_the_summary_lasts_unless_its_cut_is_taken_back(build, model, home):
    agent = build(model.url, max_history_tokens=3000, summarize=summarize)
    async with tenure.open(agent, home=home) as runtime:
        for id, ending in (("kept", ""), ("failed", "fail")):
            await output_of(session := runtime.session(id), f"1{FILLER * 6}")
            await outcome_of(session, f"2 edit {ending}")
    async with tenure.open(build(model.url), home=home) as runtime:
        await output_of(runtime.session("kept"), "3")
        assert users(model) == ["S1+", "2", "3"]
        await output_of(runtime.session("failed"), "3")
        assert users(model) == ["1", "2", "3"]
    assert ("assistant", "Answer 1.") in model.heard()


@pytest.mark.parametrize("build", WITH_EDITING_TOOLS)
async def test_a_tool_that_ends_after_a_stop_keeps_its_edits(build, model):
    async with throwaway(build(model.url)) as runtime:
        await output_of(session := runtime.session(), "1")
        await session.send("2 edit remove slowly")
        await eventually(lambda: session.id in working)
        receipt = await session.send("3", policy="interrupt")
        working.remove(session.id)
        await session.result(receipt.input_id)
    assert users(model) == ["1+", "2", "3"] and "Answer 1." not in str(model.heard())
    assert [text for role, text in model.heard() if role == "tool"] == ["worked"] * 3


@pytest.mark.parametrize("ending", ["remove raise", "crash"])
@pytest.mark.parametrize("build", WITH_EDITING_TOOLS)
async def test_a_tool_that_fails_after_a_stop_keeps_its_edits(build, model, ending):
    async with throwaway(build(model.url)) as runtime:
        await output_of(session := runtime.session(), "1")
        await session.send(f"2 edit slowly {ending}")
        await eventually(lambda: session.id in working)
        receipt = await session.send("3", policy="interrupt")
        working.remove(session.id)
        await session.result(receipt.input_id)
    assert users(model) == ["1+", "2", "3"]
    assert ("Answer 1." in str(model.heard())) == (ending == "crash")
    assert [text for role, text in model.heard() if role == "tool"][1].startswith("It failed")


@pytest.mark.parametrize("build", WITH_EDITING_TOOLS)
async def test_a_turn_that_a_tools_error_fails_keeps_that_tools_edits(build, model):
    async with throwaway(build(model.url)) as runtime:
        await output_of(session := runtime.session(), "1")
        assert (await outcome_of(session, "2 edit crash")).outcome == "failed"
        await output_of(session, "3")
    assert users(model) == ["1+", "2", "3"]


@pytest.mark.parametrize("cut_by", ["the model", "max_history_tokens"])
@pytest.mark.parametrize("build", WITH_EDITING_TOOLS)
async def test_a_summariser_reads_nothing_that_was_blanked_or_removed(build, model, cut_by):
    read, options = [], {} if cut_by == "the model" else {cut_by: 3000}

    def summarize(text):
        read.append(text)
        return f"secret {len(read)}"

    # The model refuses the very turn that edits. The limit is checked as the next one begins.
    model.window = 10**6 if options else 15_000
    texts = [f"1 secret{FILLER * 2}", "2 remove", f"3 redact{FILLER * 6}", f"4 redact{FILLER * 6}"]
    async with throwaway(build(model.url, summarize=summarize, **options)) as runtime:
        session = runtime.session()
        for text in (*texts, "5"):
            await output_of(session, text)
    assert read[0].startswith("User: 1 blank") and "Tool result: worked" in read[0]
    assert read[1].startswith("Summary of what came before: blank 1\n\n")
    assert "secret" not in str(read) and "Answer 1." not in str(read)


@pytest.mark.parametrize("build", WITH_EDITING_TOOLS)
async def test_an_edit_goes_with_its_refused_turn_and_a_hook_can_make_it_again(build, model):
    async with throwaway(build(model.url)) as runtime:
        await output_of(session := runtime.session(), "1 secret")
        script, model.script = model.script, lambda messages: 400
        assert (await outcome_of(session, "2 redact")).outcome == "failed"
        model.script = script
        assert "secret" not in str(model.heard())
        fork, before = await session.fork(), len(model.requests)
        await output_of(session, "3 redact")
        assert "secret" not in str(model.requests[before:])
        await output_of(fork, "3")
    assert model.heard()[0] == ("user", "1 secret")


@pytest.mark.parametrize("build", ALL)
async def test_a_summariser_is_given_a_files_name_and_not_its_data(build, model):
    read = []
    model.script = lambda messages: "Fine."
    agent = build(model.url, max_history_tokens=1, summarize=lambda text: read.append(text) or "S")
    async with throwaway(agent) as runtime:
        file = tenure.File(b"%PDF", "application/pdf", name="bill.pdf")
        await output_of(session := runtime.session(), ["Look.", file])
        await output_of(session, "2")
    assert read == ["User: Look.\n[bill.pdf]\n\nAssistant: Fine."]


def set_in_place(holder, value):
    holder["marks"]["seen"] = value


def set_with_its_dict(holder, value):
    holder["marks"] = {"seen": value}


def marking_pydantic_ai(url, mark):
    from pydantic_ai import Agent
    from pydantic_ai.capabilities import ProcessHistory

    from tenure.integrations.pydantic_ai import durable

    def hook(messages):
        messages[0].metadata = messages[0].metadata or {}
        mark(messages[0].metadata)
        return messages

    return durable(Agent(pydantic_model(url), capabilities=[ProcessHistory(hook)]))


def marking_node(url, mark):
    return marking_graph(lambda state: mark(state["messages"][0].additional_kwargs))


def marking_copy(url, mark):
    def node(state):
        first, *rest = deepcopy(state["messages"])
        mark(first.additional_kwargs)
        return {"messages": [first, *rest]}

    return marking_graph(node)


def marking_edge(url, mark):
    return marking_graph(edge=lambda state: mark(state["messages"][0].additional_kwargs))


def marking_reducer(url, mark):
    from langgraph.graph import add_messages

    def reducer(old, new):
        if old and isinstance(new, tuple):
            mark(old[0].additional_kwargs)
        return add_messages(old, new)

    class State(TypedDict):
        messages: Annotated[list, reducer]

    return marking_graph(lambda state: {"messages": ("ai", "Fine.")}, state=State)


def marking_wrapper(url, mark):
    from langchain_core.messages import AIMessage, ToolMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    from tenure.integrations.langgraph import durable

    def ask(state):
        return {"messages": [AIMessage("", tool_calls=[{"name": "work", "args": {}, "id": "a"}])]}

    async def wrapper(request, execute):
        mark(request.state["messages"][0].additional_kwargs)
        return ToolMessage("No.", tool_call_id="a")

    graph = StateGraph(MessagesState).add_sequence([ask, ToolNode([], awrap_tool_call=wrapper)])
    return durable(graph.add_edge(START, "ask").compile(), step_nodes=["ask"])


def marking_graph(node=lambda state: None, edge=lambda state: None, state=None):
    from langgraph.graph import END, START, MessagesState, StateGraph

    from tenure.integrations.langgraph import durable

    graph = StateGraph(state or MessagesState).add_node("mark", node).add_edge(START, "mark")
    graph.add_conditional_edges("mark", lambda state: edge(state) or END)
    return durable(graph.compile(), step_nodes=["mark"])


@pytest.mark.parametrize("change", [set_in_place, set_with_its_dict])
@pytest.mark.parametrize(
    "build",
    [
        marking_pydantic_ai,
        marking_node,
        marking_copy,
        marking_edge,
        marking_reducer,
        marking_wrapper,
    ],
)
async def test_an_edit_from_1_to_true_or_1_0_is_recorded(build, model, change):
    seen, values = {}, {"b": 1, "c": True, "d": 1.0}

    def mark(holder):
        text = current_turn().text
        seen.setdefault(text, repr(holder.setdefault("marks", {"seen": None})["seen"]))
        if text in values:
            change(holder, values[text])

    model.script = lambda messages: "Fine."
    async with throwaway(build(model.url, mark)) as runtime:
        session = runtime.session()
        for text in "abcde":
            await output_of(session, text)
        await output_of(await session.fork(), "f")
    assert [seen[text] for text in "cdef"] == ["1", "True", "1.0", "1.0"]


async def test_a_graphs_old_messages_are_compared_only_after_code_that_could_edit_them(
    model, monkeypatch
):
    from langchain.agents import create_agent

    from tenure.integrations.langgraph import durable

    async def work() -> str:
        """Works."""
        return "worked"

    async with throwaway(durable(create_agent(langchain_model(model.url), [work]))) as runtime:
        for text in "123":
            await output_of(session := runtime.session("chat"), text)
        compared, are_equal = [], seals._are_equal
        monkeypatch.setattr(
            seals, "_are_equal", lambda *two: compared.append(len(two[0])) or are_equal(*two)
        )
        await output_of(session, "4")
    # As the turn begins, and after each of its three nodes.
    assert sum(parts > 40 for parts in compared) == 4


def test_items_that_have_true_for_1_do_not_begin_with_the_past():
    sealed, past = seals.Seals(), [{"role": "user"}, {"marks": [1]}]
    for _ in ("unloaded", "loaded"):
        assert sealed.is_start_of([{"role": "user"}, {"marks": [1]}, {}], past)
        assert not sealed.is_start_of([{"role": "user"}, {"marks": [True]}, {}], past)
        sealed.load(past, deepcopy)


@pytest.mark.parametrize("build", WITH_EDITING_TOOLS)
async def test_a_failed_turn_keeps_its_tools_edits_unless_they_leave_a_result_alone(build, model):
    async with throwaway(build(model.url)) as runtime:
        await output_of(session := runtime.session(), "1")
        assert (await outcome_of(session, "2 edit remove fail")).outcome == "failed"
        failed = model.heard()
        await output_of(session, "3")
        assert model.heard()[: len(failed)] == failed
        assert users(model) == ["1+", "2", "3"] and "Answer 1." not in str(failed)
        await outcome_of(session, "4 edit orphan fail")
        assert await output_of(session, "5") == "Answer 5."
    assert users(model) == ["1+", "2", "3", "4", "5"]


@pytest.mark.parametrize("ending", ["", "raise"])
async def test_a_replay_repeats_what_a_tool_changed_in_the_messages(model, ending):
    async with throwaway(pydantic_ai(model.url), shutdown_timeout=0.05) as runtime:
        await output_of(session := runtime.session(), "1")
        receipt = await session.send(f"2 edit remove hang {ending}")
        await eventually(lambda: model.has_hung)
        before = model.heard()
        await runtime.crash()
        await session.result(receipt.input_id)
        assert model.heard() == before
        await output_of(session, "3")
    assert users(model) == ["1+", "2", "3"] and "Answer 1." not in str(model.heard())


async def test_a_replay_repeats_the_edits_of_concurrent_tools_once_each(model):
    from pydantic_ai import Agent, RunContext, Tool

    from tenure.integrations.pydantic_ai import durable

    both = asyncio.Barrier(2)

    async def mark(ctx: RunContext, sign: str) -> str:
        """Marks the first message."""
        await both.wait()
        ctx.messages[0].parts[0].content += sign
        if sign == "b":
            del ctx.messages[1]
        return "marked"

    async def pay() -> str:
        """Pays."""
        return "paid"

    marks = [("mark", {"sign": sign}) for sign in "ab"]
    replies = ["Hi.", marks, [("pay", {})], "Paid."]
    model.script = lambda messages: replies.pop(0)
    agent = Agent(pydantic_model(model.url), tools=[mark, Tool(pay, requires_approval=True)])
    async with throwaway(durable(agent)) as runtime:
        await output_of(session := runtime.session(), "1")
        receipt = await session.send("2")
        asked = await question(session)
        before = model.heard()
        await runtime.crash()
        await session.approve(asked.id)
        await session.result(receipt.input_id)
    assert model.heard()[:-2] == before
    assert (sorted(before[0][1]), before[1]) == (["1", "a", "b"], ("user", "2"))


@pytest.mark.parametrize("build", ALL)
async def test_after_a_rewind_the_model_is_told_a_result_as_it_saw_it(build, model):
    async with throwaway(build(model.url)) as runtime:
        await output_of(session := runtime.session(), "1 edit")
        await session.rewind(0, effects="keep")
        await output_of(session, "2")
    assert model.heard()[0][1].endswith('was done. Its result: "worked"')


async def test_after_a_rewind_the_model_is_told_nothing_of_what_a_node_wrote_to_the_state():
    from langgraph.graph import START, MessagesState, StateGraph

    from tenure.integrations.langgraph import durable

    def mail(state):
        return {"messages": [("ai", f"private {state['messages'][0].content}")]}

    graph = StateGraph(MessagesState).add_node(mail).add_edge(START, "mail").compile()
    async with throwaway(durable(graph, effect_nodes=["mail"])) as runtime:
        await output_of(session := runtime.session(), "1")
        await session.rewind(0, effects="keep")
        assert (await output_of(session, "2")).endswith("- mail() was done.")


@pytest.mark.parametrize(
    "new, whole, without_two",
    [
        ("Abcdx", "zAbcdx", "cdx"),
        ("aBCdx", "zaBCdx", "Cdx"),
        ("ABCDx", "zABCDx", "CDx"),
        ("Sdx", "Sdx", "Sdx"),
        ("Scdx", "Scdx", "cdx"),
        ("Sx", "Sx", "Sx"),
        ("aIbcIdx", "zaIbcIdx", "cIdx"),
    ],
)
def test_edits_hold_for_a_history_that_begins_earlier_or_later(new, whole, without_two):
    edits = edits_between([*"abcd"], [*new], has_input=True)
    results = ["".join(edited([*old], edits)) for old in ("abcd", "zabcd", "cd")]
    assert results == [new, whole, without_two]
    assert "".join(without_oldest([*"abcd"], [*new], 2)) == without_two
