"""Listing and search, on each store."""

import asyncio
import time
from contextlib import closing
from datetime import UTC, datetime

import pytest

import tenure
from tenure.adapters import listing
from tenure.adapters.home import HomeLock
from tenure.api import search
from tenure.journal.maintenance import repair
from tenure.journal.maintenance.pruning import Pruner
from tenure.journal.search import indexing, terms
from tenure.journal.verify import verify
from tenure.kernel.events import SessionKey
from tenure.ports.store import FIRST_KEY
from tests.maintenance.clerk import command, files_with, reported
from tests.support.sessions import outcome_of, question
from tests.support.waiting import eventually


async def desk(turn):
    turn.state["note"] = "private"
    if turn.text == "fail":
        raise RuntimeError("private")
    if turn.text == "delegate":
        return await turn.child("other", "inner")
    if turn.text == "wait here":
        await turn.approve("private")
    return {"answer": f"turn{turn.number}"}


@pytest.fixture
async def runtime(store):
    async with tenure.open({"desk": desk, "other": desk}) as runtime:
        runtime.ports = runtime.service.parts.ports
        yield runtime


async def ids(runtime, **query):
    found = [each.id for each in await runtime.sessions(**query)]
    if not query.keys() & {"limit", "after"}:
        query.pop("order", None)
        assert await runtime.count_sessions(**query) == len(found)
    return found


async def say(runtime, id, *contents, **options):
    session = runtime.session(id, **options)
    for content in contents:
        await outcome_of(session, content)
    return session


async def test_words_are_found_in_any_case_and_script_and_are_never_syntax(runtime):
    said = {
        "de": "Die STRASSE zum Café",
        "zh": "我想申请退款，订单号是A17。",  # noqa: RUF001
        "ru": "Верните ДЕНЬГИ",
        "hi": "मुझे किताब चाहिए",
        "ko": "환불을 원합니다 👍",
        "th": "ขอคืนเงินหน่อย",
        "ops": 'cats OR "dogs" NEAR(x)\0 50%',
        "parts": [
            {"type": "text", "text": "invoice"},
            tenure.File(b"pixels", "image/png", "scan.png"),
        ],
    }
    for id, content in said.items():
        await say(runtime, id, content)
    await say(runtime, "bad", "fail")
    wanted = {
        "de": ["straße", "cafe ZUM", "die turn1"],
        "zh": ["退款", "款", "申请退款", "a17 订单"],
        "ru": ["деньги"],
        "hi": ["किताब"],
        "ko": ["환불", "👍"],
        "th": ["คืนเงิน"],
        "ops": ["or", '"dogs', "NEAR(", "cats*", "50%\0"],
        "parts": ["scan.png invoice"],
        None: [
            "退货",
            "款退",
            "cats OR cafe",
            "caf*",
            "*",
            "'; --",
            "कातिब",
            "private",
            "answer",
            "text",
        ],
    }
    for id, texts in wanted.items():
        for text in texts:
            assert await ids(runtime, text=text) == [id] * bool(id), text
    assert len(await ids(runtime, text=" ")) == len(said) + 1
    assert await ids(runtime.tenant("other"), text="cafe") == []


@pytest.mark.parametrize("few", [1, listing.FEW], ids=["in order", "from an index"])
async def test_filters_combine_and_page_in_either_plan(runtime, monkeypatch, few):
    monkeypatch.setattr(listing, "FEW", few)
    await say(runtime, "ann/2", "fail", "cats", metadata={"user": "ann", "tags": [1]})
    middle = time.time()
    await say(runtime, "bob/1", "cats", "fail", metadata={"user": "bob"}, agent="other")
    await say(runtime, "ann/1", "cats", "dogs", metadata={"user": "ann"})
    for query, expected in [
        ({}, ["ann/1", "bob/1", "ann/2"]),
        ({"prefix": "ann/"}, ["ann/1", "ann/2"]),
        ({"prefix": "%"}, []),
        ({"prefix": "ann/1"}, ["ann/1"]),
        ({"state": "FAILED"}, ["bob/1"]),
        ({"until": time.time()}, ["ann/1", "bob/1", "ann/2"]),
        ({"agent": "other"}, ["bob/1"]),
        ({"state": "FAILED", "text": "cats"}, ["bob/1"]),
        ({"metadata": {"user": "ann"}}, ["ann/1", "ann/2"]),
        ({"metadata": {"tags": [1], "user": "ann"}}, ["ann/2"]),
        ({"metadata": {"tags": [1.0]}}, ["ann/2"]),
        ({"text": "dogs cats", "prefix": "ann"}, ["ann/1"]),
        ({"since": datetime.fromtimestamp(middle, UTC)}, ["ann/1", "bob/1"]),
        ({"until": middle}, ["ann/2"]),
        ({"outcome": "succeeded"}, ["ann/1", "bob/1", "ann/2"]),
        ({"outcome": "failed", "since": middle}, ["bob/1"]),
        ({"outcome": "failed", "until": middle, "text": "cats"}, ["ann/2"]),
    ]:
        for order, in_order in ("recent", expected), ("id", sorted(expected)):
            assert await ids(runtime, order=order, **query) == in_order, query
            assert await ids(runtime, order=order, limit=1, **query) == in_order[:1]
            if expected:
                assert await ids(runtime, order=order, after=in_order[0], **query) == in_order[1:]

    first = await runtime.sessions(order="recent", limit=2)
    await say(runtime, "bob/1", "again")
    assert await ids(runtime, order="recent", after=first[-1]) == ["ann/2"]
    for bad in ({"order": "old"}, {"outcome": "dropped"}, {"metadata": "x"}, {"since": "today"}):
        with pytest.raises(tenure.InvalidArgument):
            await runtime.sessions(**bad)


async def test_the_index_follows_edits_a_prune_a_rebuild_and_a_deletion(runtime):
    store, blobs, key = runtime.ports.store, runtime.ports.blobs, SessionKey("default", "s")

    async def words():
        found = [w for w in ("old", "cats", "dogs", "pets", "here") if await ids(runtime, text=w)]
        assert verify(store, blobs, key) == []
        return found

    await say(runtime, "kept", "fail")
    session = await say(runtime, "s", "old", metadata={"plan": "free"})
    cut = time.time()
    assert await words() == ["old"]
    for _ in range(4):
        await outcome_of(session, "cats")
        assert await words() == ["old", "cats"]
        await session.rewind(1)
        assert await words() == ["old"]
    await outcome_of(session, "dogs")
    await session.update(title="Pets", metadata={"plan": "pro"})
    assert await words() == ["old", "dogs", "pets"]
    assert await ids(runtime, metadata={"plan": "free"}) == []
    assert await asyncio.to_thread(Pruner(store, blobs, store, None).prune, key, cut)
    assert await words() == ["dogs", "pets"]
    assert await ids(runtime, outcome="succeeded", until=cut) == []
    repair.rebuild(store, blobs, key)
    await session.send("wait here")
    await question(session)
    assert await words() == ["dogs", "pets", "here"]
    assert await ids(runtime, metadata={"plan": "pro"}) == ["s"]

    (term,) = terms.of_content("default", "dogs")
    trace, stale = f"{term:016x}"[3:], indexing.entry_of(store, blobs, key, None)
    assert bool(files_with(trace)) == hasattr(store, "connections")
    await session.delete()
    assert store.index([stale]) == [False]
    assert (files_with(trace), store.index_entry(key)) == ([], None)
    await say(runtime, "s", "cats")
    assert await words() == ["cats"]
    if connections := getattr(store, "connections", None):
        assert connections.read("PRAGMA integrity_check", ()) == [("ok",)]


async def test_nothing_is_indexed_until_a_search_and_a_long_build_goes_on(runtime, monkeypatch):
    def index_some(store, blobs, start, end):
        """The sweep, which gives no `end`, cannot finish the build ahead of the first search."""
        return indexing.index_some(store, blobs, start, end) if end or was_refused else None

    was_refused = False
    monkeypatch.setattr(search, "index_some", index_some)
    monkeypatch.setattr(indexing, "_SESSIONS_A_WRITE", 2)
    monkeypatch.setattr(search, "CATCH_UP_TIMEOUT", 0)
    monkeypatch.setattr(search, "_PAUSE_SECONDS", 0.05)
    await asyncio.gather(*(say(runtime, f"s{n}", "cats") for n in range(7)))
    assert len(await ids(runtime, order="recent")) == len(runtime.ports.store.backlog(FIRST_KEY, 9))
    with pytest.raises(tenure.DependencyUnavailable, match="being built"):
        await runtime.sessions(text="cats")
    was_refused = True
    await eventually(lambda: not runtime.ports.store.backlog(FIRST_KEY, 1))
    assert len(await ids(runtime, text="cats")) == 7


async def test_a_search_finds_what_was_just_said_while_others_write_and_search(runtime):
    async def chat(id):
        for n in range(8):
            await say(runtime, id, f"{id}x{n}")
            assert [each.id for each in await runtime.sessions(text=f"{id}x{n} {id}x0")] == [id]

    await asyncio.gather(*map(chat, "abcdef"))


async def test_the_commands_read_edit_and_search_a_stopped_store(store):
    async with tenure.open(desk) as runtime:
        await say(runtime, "a", "cats", "dogs", metadata={"user": "ann", "seat": 7})
        await say(runtime, "b", "fail")
    await command("update", "a", "--title=Pets\x1b")
    await command("rewind", "a", 1)
    assert await command("history", "a") == (
        'Turn 1: succeeded\n  Input   cats\n  Output  {"answer": "turn1"}\n'
    )
    assert "Pets\\x1b" in await command("sessions", "--text=CATS", "--metadata", '{"seat": 7}')
    assert await command("sessions", "--text=dogs") == "No session matches.\n"
    await command("rebuild")
    assert await command("sessions", "--outcome=failed", "--since=1h", "--count") == "1\n"
    listed = await reported("sessions", "--order=recent", "--since=2020-01-01")
    assert [each["id"] for each in listed] == ["a", "b"]
    assert "12h" in await command("sessions", "--since=soon", status=2)


async def test_a_session_is_found_by_the_words_of_its_id(runtime):
    await outcome_of(runtime.session("Order-1234"), "hello")
    assert await ids(runtime, text=" order-1234 ") == ["Order-1234"]


async def test_a_search_of_a_stopped_home_takes_it_only_while_the_index_is_behind(home):
    async with tenure.open(desk, home=home) as runtime:
        await outcome_of(runtime.session("a"), "cats")
    assert await command("sessions", "--text=cats", "--count", "--home", home) == "1\n"
    with closing(HomeLock(home)):
        assert await command("sessions", "--text=cats", "--count", "--home", home) == "1\n"


async def test_a_list_of_threads_leaves_sub_agents_out(runtime):
    await say(runtime, "ann:1", "delegate")
    assert len(await ids(runtime, prefix="ann:")) == 2
    assert await ids(runtime, prefix="ann:", top_level=True) == ["ann:1"]
    assert await ids(runtime, text="inner", top_level=True) == []


async def test_a_session_that_a_signal_made_is_found_by_what_its_first_input_gave_it(runtime):
    await runtime.session("early").signal("paid")
    assert await ids(runtime, text="early") == ["early"]
    await say(runtime, "early", "cats", agent="other", metadata={"user": "ann"})
    assert await ids(runtime, agent="other", metadata={"user": "ann"}) == ["early"]
