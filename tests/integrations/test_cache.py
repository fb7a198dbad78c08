"""A conversation that is kept in memory between turns is always the one that the log holds."""

import asyncio
import shutil
from contextlib import suppress

import pytest

import tenure
from tenure.host.settings import Settings
from tenure.host.storage import maintenance
from tenure.integrations import cache, current_turn
from tenure.integrations.changes.seals import Seals
from tenure.integrations.conversation import Conversation, recording
from tenure.integrations.options import Options
from tenure.integrations.summaries import GONE
from tenure.integrations.transcript import UNKNOWN
from tenure.journal.history import HistoryReader
from tenure.testing import throwaway
from tenure.values.data import copy_of
from tests.integrations.differential import World, see_through
from tests.integrations.frameworks import langchain_model, openai_model, pydantic_model
from tests.integrations.plain import Messages
from tests.support.sessions import outcome_of, output_of, question
from tests.support.waiting import eventually


class WithTools(Messages):
    def calls(self, message):
        return [(message["call"], "pay")] if "call" in message else []

    def results(self, message):
        return [message["result"]] if "result" in message else []

    def result(self, id, tool, value, *, ok):
        return {"result": id, "value": value}


class Chat:
    """An agent whose output is the past that it was given. It then spoils every message of it."""

    def __init__(self, **options):
        self.options, self.fails = Options(**options), True
        self.paying, self.paid = asyncio.Event(), asyncio.Event()

    async def __call__(self, turn):
        conversation = await Conversation.open(turn, self.options, WithTools())
        loaded = conversation.seals.load(conversation.past, copy_of)
        past = copy_of(loaded)
        try:
            with conversation.entered():
                await self.converse(turn.text, [*loaded, {"user": turn.text}])
        finally:
            for each in loaded:
                each["spoilt"] = True
            conversation.past.clear()
        return past

    async def converse(self, text, messages):
        conversation = recording()
        await conversation.note(lambda: messages)
        if text.startswith("pay"):
            await conversation.note(lambda: [*messages, {"call": text}])
            await conversation.tool("pay", text, {}, lambda: self.pay(text))
        if text.endswith("fail") and self.fails:
            raise ValueError("No.")
        if text == "wait":
            await current_turn().approve("go on")

    async def pay(self, text):
        if text == "pay slowly":
            self.paying.set()
            while not self.paid.is_set():
                with suppress(asyncio.CancelledError):
                    await self.paid.wait()
        return "paid"


def users(*texts):
    return [{"user": text} for text in texts]


async def say(session, *texts):
    return [await output_of(session, text) for text in texts][-1]


@pytest.fixture
def turns_read(monkeypatch):
    """The numbers of the turns that are read from the store."""
    read, turns = [], HistoryReader.turns

    def counting(*args):
        found = turns(*args)
        read.extend(turn.number for turn in found)
        return found

    monkeypatch.setattr(HistoryReader, "turns", counting)
    return read


async def test_each_turn_is_read_once_and_no_turn_shares_a_message_with_the_next(turns_read):
    async with throwaway(Chat()) as runtime:
        assert await say(runtime.session(), *"abcde") == users(*"abcd")
    assert turns_read == [1, 2, 3, 4]


async def test_the_oldest_conversation_makes_room_and_is_then_read_again(turns_read, monkeypatch):
    monkeypatch.setattr(cache, "BYTES_MAX", 100_000)
    small, large, huge = "a" * 15_000, "b" * 30_000, "c" * 60_000
    async with throwaway(Chat()) as runtime:
        first, second, third = (runtime.session(id) for id in "123")
        await say(first, small, "")
        await say(third, huge, "")
        turns_read.clear()
        await say(first, "")
        assert turns_read == [2]
        await say(second, large, "")
        turns_read.clear()
        assert await say(first, "") == users(small, "", "")
        assert turns_read == [1, 2, 3]


async def test_conversations_beyond_the_room_for_objects_stay_as_bytes(turns_read, monkeypatch):
    monkeypatch.setattr(cache, "BYTES_MAX", 500_000)
    monkeypatch.setattr(cache, "_caches", {})
    async with throwaway(Chat()) as runtime:
        sessions = {letter * 30_000: runtime.session() for letter in "abcd"}
        for text in (None, "x", "y"):
            pasts = [await say(session, text or own) for own, session in sessions.items()]
        assert pasts == [users(own, "x") for own in sessions]
        [kept] = cache._caches.values()
        kinds = [type(entry.messages) for entry, _ in kept.entries.values()]
        assert kinds == [bytes, tuple, tuple, tuple]
        assert kept.size == sum(entry.size for entry, _ in kept.entries.values())
    assert turns_read == [1] * 4 + [2] * 4


async def test_after_a_rewind_a_fork_and_a_new_session_with_the_same_id():
    async with throwaway(Chat()) as runtime:
        await say(session := runtime.session("chat"), *"abcd")
        fork = await session.fork()
        await session.rewind(1)
        assert await say(session, *"ef") == users(*"ae")
        assert await say(fork, *"gh") == users(*"abcdg")
        await session.rewind(0)
        assert await say(session, *"ij") == users("i")
        await session.delete()
        assert await say(runtime.session("chat"), *"stuvwxyz") == users(*"stuvwxy")


async def test_after_a_failure_and_a_retry():
    paid = [{"user": "pay and fail"}, {"call": "pay and fail"}]
    paid.append({"result": "pay and fail", "value": "paid"})
    async with throwaway(chat := Chat()) as runtime:
        await say(session := runtime.session(), "a", "b")
        await outcome_of(session, "fail")
        assert await say(session, "c") == users(*"ab")
        await outcome_of(session, "pay and fail")
        chat.fails = False
        await session.retry()
        assert await say(session, "d") == [*users(*"abc"), *paid]
        assert [call.name for call in (await session.history(2, calls=True))[0].calls] == [
            *("transcript", "transcript", "pay")
        ]


async def test_a_replay_has_the_same_past(turns_read):
    async with throwaway(Chat(), max_waiting=0) as runtime:
        await say(session := runtime.session(), "a", "b")
        receipt = await session.send("wait")
        await session.approve((await question(session)).id)
        assert (await session.result(receipt.input_id)).output == users(*"ab")
        assert await say(session, "c") == users("a", "b", "wait")
    assert turns_read.count(1) == 1


async def test_a_result_that_comes_turns_after_its_own_was_stopped(turns_read):
    async with throwaway(chat := Chat(), cancel_timeout=0.01) as runtime:
        receipt = await (session := runtime.session()).send("pay slowly")
        await chat.paying.wait()
        await session.interrupt()
        await session.result(receipt.input_id)
        assert (await say(session, *"abc"))[2]["value"] == UNKNOWN
        assert turns_read.count(2) == 1
        chat.paid.set()

        async def is_paid():
            return (await session.history(calls=True))[0].calls[-1].status == "done"

        await eventually(is_paid)
        assert (await say(session, "d"))[2]["value"] == "paid"


@pytest.mark.parametrize("last", [0, 1, 3])
@pytest.mark.parametrize("limit", [None, 30])
async def test_the_last_turns_are_those_of_the_log_and_each_is_read_once(last, limit, turns_read):
    options = {"last_turns": last, "max_history_tokens": limit, "summarize": lambda text: "Sum."}
    texts = ["a", "b" * 200, "c", "pay and fail", "d", "fail", "e", "f", "g", "h", None, "i", "j"]
    pasts = []
    for is_kept in (False, True):
        turns_read.clear()
        async with throwaway(Chat(**options)) as runtime:
            session, past = runtime.session(), []
            for text in texts:
                past.append((await outcome_of(session, text)).output if text else None)
                if not text:
                    assert not (is_kept and last) or turns_read.count(8) == 1
                    await session.rewind(8)
                if not is_kept:
                    cache._caches.clear()
            pasts.append(past)
    assert pasts[0] == pasts[1]
    assert pasts[1][-1] == (users(*"efi")[-last:] if last else [])


async def test_a_cut_holds_and_its_summary_is_there_once():
    pasts, options = [], {"max_history_tokens": 60, "summarize": lambda text: "Letters."}
    for is_kept in (True, False):
        async with throwaway(Chat(**options)) as runtime:
            session, past = runtime.session(), []
            for letter in "abcdefghijkl":
                past.append(await say(session, letter * 30))
                if not is_kept:
                    cache._caches.clear()
            pasts.append(past)
    assert pasts[0] == pasts[1]
    assert ["Letters." in each["user"] for each in pasts[0][-1]].count(True) == 1


async def test_after_a_prune_under_a_running_host(home):
    async with tenure.open(Chat(), home=home) as runtime:
        await say(session := runtime.session(), *"abc")
        await asyncio.to_thread(maintenance.prune, Settings(home=home), 0, False, lambda *_: None)
        assert await say(session, "d") == users(GONE)
        assert await say(session, *"ef") == users(GONE, *"de")


@pytest.mark.parametrize("is_rewound", [False, True])
async def test_after_turns_that_ran_in_another_process(is_rewound, monkeypatch):
    async with throwaway(Chat()) as runtime:
        await say(session := runtime.session(), *"abc")
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(cache, "_caches", {})
            if is_rewound:
                await session.rewind(1)
            await say(session, *"de")
        assert await say(session, "f") == users(*("ade" if is_rewound else "abcde"))


async def test_after_the_store_is_put_back_to_a_copy_that_then_goes_another_way(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(cache, "_caches", _Shared())
    chat = Chat()

    async def in_home(name, *texts):
        async with tenure.open(chat, home=tmp_path / name) as runtime:
            return await say(runtime.session("chat"), *texts)

    await in_home("first", "a")
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(cache, "_caches", {})
        await in_home("copy", *"xy")
    await in_home("first", *"bc")
    assert await in_home("copy", "z") == users(*"axy")


class _Shared:
    """One cache for every runtime, as a host has whose database is restored under it."""

    def __init__(self):
        self._cache = cache._Cache()

    def get(self, env):
        return self._cache

    def setdefault(self, env, new):
        return self._cache


# ---- Hooks that edit old messages ----


def pydantic_ai(url, edit):
    from pydantic_ai import Agent
    from pydantic_ai.capabilities import ProcessHistory

    from tenure.integrations.pydantic_ai import durable

    def hook(messages):
        first = messages[0].parts[0]
        if edit() == "field":
            first.content = ["[hidden]"]
        elif edit() == "inside":
            first.content[0] = "[gone]"
        return messages

    return durable(Agent(pydantic_model(url), capabilities=[ProcessHistory(hook)]))


def openai_agents(url, edit):
    from agents import Agent, input_guardrail
    from agents.guardrail import GuardrailFunctionOutput

    from tenure.integrations.openai_agents import durable

    @input_guardrail(run_in_parallel=False)
    def hook(context, agent, items):
        if edit() == "field":
            items[0]["content"] = [{"type": "input_text", "text": "[hidden]"}]
        elif edit() == "inside":
            items[0]["content"][0]["text"] = "[gone]"
        return GuardrailFunctionOutput(None, False)

    return durable(Agent("support", model=openai_model(url), input_guardrails=[hook]))


def langgraph(url, edit):
    from langchain.agents import create_agent
    from langchain.agents.middleware import before_model

    from tenure.integrations.langgraph import durable

    @before_model
    def hook(state, runtime):
        first = state["messages"][0]
        if edit() == "field":
            first.content = [{"type": "text", "text": "[hidden]"}]
        elif edit() == "inside":
            first.content[0]["text"] = "[gone]"

    graph = create_agent(langchain_model(url), middleware=[hook])
    return durable(graph, step_nodes=["hook.before_model"])


@pytest.mark.parametrize("build", [pydantic_ai, openai_agents, langgraph])
async def test_an_edit_of_an_old_message_in_place_is_recorded(build, model):
    async with throwaway(build(model.url, lambda: current_turn().text)) as runtime:
        await say(session := runtime.session(), "secret", "b", "field", "c")
        assert model.heard()[0] == ("user", "[hidden]")
        await say(session, "inside", "d")
        assert model.heard()[0] == ("user", "[gone]")
        await say(await session.fork(), "e")
        assert model.heard()[0] == ("user", "[gone]")


@pytest.mark.parametrize("build", [pydantic_ai, openai_agents, langgraph])
async def test_an_edit_by_a_turn_that_fails_is_gone_in_the_next(build, model):
    model.script = lambda messages: 400 if "hidden" in str(messages) else "Hello."
    async with throwaway(build(model.url, lambda: current_turn().text)) as runtime:
        await say(session := runtime.session(), "secret", "b", "c")
        assert (await outcome_of(session, "field")).outcome == "failed"
        await say(session, "d")
    assert model.heard()[0] == ("user", "secret")


async def test_a_turn_loads_and_dumps_only_new_messages_although_old_ones_hold_files(
    model, monkeypatch
):
    from tenure.integrations.pydantic_ai import messages

    def counted(name):
        calls, original = [], getattr(messages, name)
        monkeypatch.setattr(messages, name, lambda each: calls.append(each) or original(each))
        return calls

    loaded, dumped = counted("copy_of"), counted("dump")
    async with throwaway(pydantic_ai(model.url, lambda: None)) as runtime:
        image = tenure.File(b"image", "image/png", name="a.png")
        await say(session := runtime.session(), ["Look.", image], "b", "c")
        dumped.clear()
        await say(session, "d")
    assert (len(loaded[-1]), len(dumped)) == (2, 2)


def test_a_seal_notices_a_file_that_is_replaced_by_an_equal_one():
    from pydantic_ai import BinaryContent, UserPromptPart

    def file(name):
        return BinaryContent(b"image", media_type="image/png", identifier=name)

    seals = Seals()
    [part] = seals.load([{}], lambda _: [UserPromptPart([file("a")])])
    assert file("a") == file("b")
    assert seals.intact([part])
    part.content[0] = file("b")
    assert not seals.intact([part])


@pytest.mark.parametrize("equal", [True, 1.0])
def test_a_number_that_is_replaced_by_an_equal_one_does_not_reach_the_next_turn(equal):
    seals, past = Seals(), [{"counts": [1]}, {"count": 1}, {"count": 1}]
    loaded = seals.load(past, copy_of)
    loaded[0]["counts"][0] = loaded[1]["count"] = equal
    again = seals.load(past, copy_of)
    assert repr(again) == repr(past)
    assert again[2] is loaded[2]


async def test_a_replay_repeats_a_nodes_edit_of_an_old_message():
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.types import interrupt

    from tenure.integrations.langgraph import durable

    ran = []

    def tag(state):
        ran.append(1)
        first = state["messages"][0]
        first.additional_kwargs.setdefault("seen", []).append(len(state["messages"]))
        first.content += "!"

    def report(state):
        interrupt("Go on?")
        first = state["messages"][0]
        return {"messages": [("ai", f"{first.content} {first.additional_kwargs['seen']}")]}

    graph = StateGraph(MessagesState).add_sequence([tag, report]).set_entry_point("tag").compile()
    async with throwaway(durable(graph, step_nodes=["tag", "report"]), max_waiting=0) as runtime:
        session = runtime.session()
        outputs = [(await see_through(session, text, World())).output for text in "abc"]
    assert (outputs[-1], len(ran)) == ("a!!! [1, 3, 5]", 3)
