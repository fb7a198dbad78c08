import asyncio
import time

import pytest

import tenure
from tenure.journal.maintenance.pruning import Pruner
from tenure.journal.verify import verify
from tenure.kernel.events import SessionKey
from tenure.testing import throwaway
from tests.support.sessions import outcome_of, output, output_of, payloads, question


def never():
    raise tenure.NotDone("closed")


async def desk(turn):
    turn.state.setdefault("seen", []).append(turn.text)
    match turn.text:
        case "refund":
            await turn.effect("refund", lambda order: f"refunded {order}", 7)
        case "ask":
            await turn.approve("go on")
            return turn.metadata
        case "fail":
            raise RuntimeError("no")
        case "refused":
            await turn.effect("refund", never)
        case "tell":
            await turn.signal("other", "news")
        case "listen" | "listen and fail":
            news = await turn.receive("news", timeout=0)
            assert turn.text == "listen"
            return news
        case "pay":
            await turn.spend(usd=1)
        case text if text.startswith("have "):
            await turn.child("desk", text.removeprefix("have "))
    past = [each.text for each in await turn.history()]
    return turn.state["seen"], past, [call.value for call in turn.kept_effects]


@pytest.fixture
async def runtime():
    async with throwaway({"desk": desk}) as runtime:
        yield runtime


async def having(runtime, *texts, **options):
    session = runtime.session(**options)
    for text in texts:
        await outcome_of(session, text)
    return session


async def numbers(session, *args, **options):
    return [turn.number for turn in await session.history(*args, **options)]


async def test_a_rewind_puts_history_and_state_back_and_the_log_keeps_the_turns(runtime):
    session = await having(runtime, "a", "b", "c")
    await session.rewind(1)
    await runtime.crash()
    assert await output_of(session, "d") == [["a", "d"], ["a"], []]
    await session.rewind(3)  # The turn before turn 4 is turn 1.
    assert await output_of(session, "e") == [["a", "e"], ["a"], []]
    assert await numbers(session) == [1, 5]
    await session.rewind(5)
    await session.rewind(0)
    assert await output_of(session, "f") == [["f"], [], []]
    assert len(await payloads(session, "turn.ended")) == 6


async def test_pages_of_history_pass_over_rewound_turns(runtime):
    session = await having(runtime, "a", *"x" * 25)
    await session.rewind(1)
    for text in "bcd":
        await output_of(session, "x")
        await session.rewind((await numbers(session))[-2])
        await output_of(session, text, input_id=text)
    assert await numbers(session) == [1, 28, 30, 32]
    assert await numbers(session, 2) == [30, 32]
    assert await numbers(session, 2, before=30) == [1, 28]
    assert await numbers(session, 2, before=10) == await numbers(session, before=28) == [1]
    assert await numbers(session, 0) == await numbers(session, before=1) == []
    assert (await session.history(1, before=10**15))[0].input_ids == ["d"]


async def test_an_old_page_reads_none_of_the_later_turns(runtime, monkeypatch):
    session = await having(runtime, "refund", *"x" * 90)
    store, read = runtime._current.host.ports.store, []
    events = store.events
    monkeypatch.setattr(store, "events", lambda *args: read.append(args) or events(*args))
    (turn,) = await session.history(1, before=2, calls=True)
    assert [(call.name, call.arguments, call.value) for call in turn.calls] == [
        ("refund", [7], "refunded 7")
    ]
    assert len(read) == 1


async def test_a_page_says_that_its_last_turn_was_retried(runtime):
    session = await having(runtime, "fail")
    await session.result((await session.retry()).input_id)
    assert [turn.retried for turn in await session.history(before=2)] == [True]


@pytest.mark.parametrize("text", ["refund", "have refund", "have have refund"])
async def test_effects_refuse_a_rewind_unless_they_are_kept_with_the_state(runtime, text):
    session = await having(runtime, "a", text)
    with pytest.raises(tenure.Conflict, match="ran effects: 'refund'"):
        await session.rewind(1)
    await session.rewind(1, effects="keep")
    assert await output_of(session, "b") == [["a", text, "b"], ["a"], ["refunded 7"]]
    await session.rewind(1)
    fork = await session.fork()
    for each in (session, fork):
        assert await output_of(each, "c") == [["a", text, "c"], ["a"], ["refunded 7"]]
        assert (await output_of(each, "d"))[2] == []
        assert [len(turn.kept_effects) for turn in await each.history()] == [0, 1, 0]
    with pytest.raises(tenure.Conflict, match="'refund'"):
        await session.rewind(0)


async def test_turns_that_changed_nothing_outside_are_undone_but_stay_paid_for(runtime):
    session = await having(runtime, "a", "pay", "have b", "refused", budget={"usd": 5})
    await session.rewind(1, effects="keep")
    now = await session.snapshot()
    assert (now.state, now.budget) == ("IDLE", {"usd": 4})
    with pytest.raises(tenure.Conflict):
        await session.retry()
    assert await output_of(session, "c") == [["a", "c"], ["a"], []]


async def test_a_signal_that_was_sent_is_an_effect_and_one_that_was_received_stays_so(runtime):
    session = await having(runtime, "tell")
    with pytest.raises(tenure.Conflict, match="the signal 'news'"):
        await session.rewind(0)
    session = await having(runtime, "a")
    for number in (1, 2, 3):
        await session.signal("news", number)
    for text in ("listen", "listen and fail"):
        await outcome_of(session, text)
        await session.rewind(1)
    assert await output_of(session, "listen") == 3


async def test_a_rewind_that_cannot_be_made_says_why(runtime):
    with pytest.raises(tenure.NotFound, match="no session"):
        await runtime.session().rewind(0)
    with pytest.raises(tenure.NotFound, match="no session"):
        await runtime.session().history()
    session = await having(runtime, "have a", "b")
    with pytest.raises(tenure.NotFound, match="no finished turn 3"):
        await session.rewind(3)
    for bad in (session.rewind(-1), session.rewind(0, effects="undo"), session.history("1")):
        with pytest.raises(tenure.InvalidArgument):
            await bad
    (child,) = (each.id for each in await runtime.sessions() if each.id != session.id)
    with pytest.raises(tenure.Conflict, match="sub-agent"):
        await runtime.session(child).rewind(0)
    with pytest.raises(tenure.Conflict, match="came with a fork"):
        await (await session.fork()).rewind(1)
    await session.send("ask")
    with pytest.raises(tenure.Conflict, match="busy"):
        await session.rewind(0)
    assert await numbers(session) == [1, 2]


async def test_a_resent_rewind_acts_once_and_racing_ones_agree(runtime):
    session = await having(runtime, "a", "b", "c", "d")
    await runtime.service.rewind(session.id, 3, "refuse", "request")
    await output_of(session, "e")
    await runtime.service.rewind(session.id, 3, "refuse", "request")
    assert await numbers(session) == [1, 2, 3, 5]
    await asyncio.gather(session.rewind(1), session.rewind(2), return_exceptions=True)
    seen, past, _ = await output_of(session, "f")
    assert seen[:-1] == past in (["a"], ["a", "b"])


async def test_a_fork_can_start_from_nothing_and_has_the_title(runtime):
    session = await having(runtime, "a")
    await session.update(title="Cats")
    fork = await session.fork(after_turn=0)
    assert await output_of(fork, "b") == [["b"], [], []]
    assert [each.title for each in await runtime.sessions()] == ["Cats", "Cats"]
    await fork.update(title="")
    assert (await fork.snapshot()).title is None


async def test_a_running_turn_keeps_its_metadata_through_a_replay(runtime):
    session = runtime.session(metadata={"plan": "free"})
    for plan in ("free", "pro"):
        receipt = await session.send("ask")
        asked = await question(session)
        await session.update(metadata={"plan": "pro"})
        await runtime.crash()
        await session.approve(asked.id)
        assert await output(session, receipt.input_id) == {"plan": plan}
    assert (await runtime.sessions())[0].metadata == {"plan": "pro"}
    with pytest.raises(tenure.InvalidArgument, match="characters"):
        await session.update(title="x" * 1025)


async def test_titles_and_rewinds_outlast_a_prune(tmp_path):
    key = SessionKey("default", "s")
    async with tenure.open({"desk": desk}, home=tmp_path) as runtime:
        session = await having(runtime, "a", "b", id="s")
        ports = runtime.service.parts.ports
        pruner = Pruner(ports.store, ports.blobs, ports.store, None)
        await session.update(title="Cats")
        cut = time.time()
        await outcome_of(session, "c")
        await outcome_of(session, "d")
        await session.rewind(3)
        await asyncio.to_thread(pruner.prune, key, cut)
        assert await numbers(session) == [3]
        with pytest.raises(tenure.Conflict, match="pruned"):
            await session.rewind(1)
        await session.rewind(2)
        assert await output_of(session, "e") == [["a", "b", "e"], [], []]
        assert (await runtime.sessions())[0].title == "Cats"
        assert verify(ports.store, ports.blobs, key) == []
