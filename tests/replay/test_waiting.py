"""A waiting turn stays in memory, with no slot, and is replayed only if it has had to leave."""

import asyncio
import gc
import sys
import threading
import tracemalloc
from collections import Counter

import pytest

import tenure
from tenure.testing import throwaway
from tests.replay.people import approve, asked, started, suspended
from tests.support.sessions import leaves_memory, logged, output, output_of, payloads
from tests.support.waiting import eventually


def counting(runs):
    async def agent(turn):
        runs[turn.text] += 1
        return turn.text == "quick" or bool(await turn.approve("go on"))

    return agent


async def test_a_waiting_turn_holds_no_slot_and_is_not_replayed():
    runs = Counter()
    async with throwaway(counting(runs), max_active=1) as runtime:
        session = await started(runtime, "slow")
        await asked(session)
        await output_of(runtime.session(), "quick")
        await approve(session)
        await output(session, "m")
    assert runs["slow"] == 1


async def test_the_turn_that_has_waited_longest_leaves_first():
    runs, sessions = Counter(), []
    async with throwaway(counting(runs), max_waiting=2) as runtime:
        for name in "abc":
            sessions.append(await started(runtime, name))
            await asked(sessions[-1])
        for session in reversed(sessions):
            await approve(session)
            await output(session, "m")
    assert runs == {"a": 2, "b": 1, "c": 1}


async def test_with_no_room_it_leaves_although_its_answer_is_next_in_line(home, monkeypatch):
    runs, suspending, answered = Counter(), threading.Event(), threading.Event()

    def append_slowly(store, appends):
        if any(event.type == "turn.suspended" for each in appends for event in each.events):
            suspending.set()
            answered.wait(60)
        return append(store, appends)

    async with tenure.open(counting(runs), home=home, max_waiting=0) as runtime:
        store = type(runtime.service.parts.ports.store)
        append = store.append
        monkeypatch.setattr(store, "append", append_slowly)
        session = await started(runtime, "slow")
        await eventually(suspending.is_set)
        [question] = await runtime.pending()
        asyncio.get_running_loop().call_later(0.1, answered.set)
        await session.approve(question.id)
        await output(session, "m")
    assert runs["slow"] == 2


async def test_it_leaves_after_the_idle_timeout():
    runs = Counter()
    async with throwaway(counting(runs), idle_timeout=0.05) as runtime:
        session = await started(runtime, "slow")
        await asked(session)
        await leaves_memory(runtime, session)
        await approve(session)
        await output(session, "m")
    assert runs["slow"] == 2


async def test_it_is_not_blamed_for_a_crash():
    async with throwaway(counting(Counter())) as runtime:
        session = await started(runtime)
        await asked(session)
        await runtime.crash()
        await approve(session)
        await output(session, "m")
        assert await payloads(session, "session.orphan.detected") == []


async def test_its_own_code_goes_on_only_once_the_session_has_resumed_it():
    ready, paid = asyncio.Event(), []

    async def agent(turn):
        question = asyncio.create_task(turn.approve("go on"))
        await ready.wait()
        await turn.effect("pay", paid.append, "paid")
        await question

    async with throwaway(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        await session.pause()
        ready.set()
        await session.resume()
        await logged(session, "item.completed")
        types = [event.type async for event in session.events()]
    assert paid == ["paid"]
    assert types.index("turn.resumed") < types.index("item.started")


class Calls:
    """Counts the Python calls of the thread that runs agents."""

    count = 0

    def __enter__(self):
        sys.setprofile(self._count)
        return self

    def __exit__(self, *_):
        sys.setprofile(None)

    def _count(self, frame, event, _):
        self.count += event == "call" and "/tenure/" in frame.f_code.co_filename


async def calls_for_one_answer(open_questions, **settings):
    woke, resting = asyncio.Queue(), asyncio.Event()

    async def agent(turn):
        async def one(number):
            await asyncio.wait_for(turn.approve("row", preview=number, timeout=7200), 3600)
            woke.put_nowait(number)

        await asyncio.gather(*map(one, range(open_questions)))

    async def watch(session):
        async for event in session.events(follow=True):
            if event.type == "turn.suspended":
                resting.set()

    async with throwaway(agent, **settings) as runtime:
        session = await started(runtime)
        watching = asyncio.create_task(watch(session))
        await resting.wait()
        question = (await session.snapshot()).pending[0]
        resting.clear()
        with Calls() as calls:
            await session.approve(question.id)
            await woke.get()
            await resting.wait()
        watching.cancel()
    return calls.count


async def test_in_memory_an_answer_costs_the_same_however_many_are_open():
    assert await calls_for_one_answer(1000) < 2 * await calls_for_one_answer(5)


async def test_a_replay_costs_no_more_than_its_record_is_long():
    short, long = [await calls_for_one_answer(count, max_waiting=0) for count in (50, 500)]
    assert long < 12 * short


@pytest.mark.parametrize("listened_to", [False, True])
async def test_a_parked_turn_keeps_no_text_and_a_listener_gets_it_once(listened_to):
    size = 2_000_000

    async def agent(turn):
        turn.emit("x" * size)
        await turn.approve("go on")
        turn.emit("!")

    async def listen(session):
        return [delta async for delta in session.stream("m")]

    async with throwaway(agent, max_waiting=0) as runtime:
        tracemalloc.start()
        session = await started(runtime)
        listening = listened_to and asyncio.create_task(listen(session))
        await suspended(session)
        if not listened_to:
            await leaves_memory(runtime, session)
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < size
        tracemalloc.stop()
        listening = listening or asyncio.create_task(listen(session))
        await approve(session)
        assert "".join(await listening) == "x" * size + "!"


async def test_a_step_that_its_own_code_reaches_waits_for_a_slot():
    ready, free, order = asyncio.Event(), asyncio.Event(), []

    async def agent(turn):
        if turn.text == "hog":
            await turn.step("hog", free.wait)
            order.append("hog")
            return
        question = asyncio.create_task(turn.approve("go on"))
        await ready.wait()
        await turn.step("late", order.append, "late")
        question.cancel()

    async with throwaway(agent, max_active=1) as runtime:
        session = await started(runtime)
        await asked(session)
        await logged(await started(runtime, "hog"), "item.started")
        ready.set()
        await logged(session, "turn.suspended", times=2)
        free.set()
        await output(session, "m")
    assert order == ["hog", "late"]


async def test_lookalikes_side_by_side_cost_no_more_than_their_number():
    async def nothing():
        pass

    async def agent(turn):
        with Calls() as calls:
            await asyncio.gather(*(turn.step("same", nothing) for _ in range(turn.inputs[0])))
        return calls.count

    async with throwaway(agent) as runtime:
        few, many = [await output_of(runtime.session(), count) for count in (40, 400)]
    assert many < 15 * few
