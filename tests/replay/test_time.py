"""Timeouts around recorded calls, sleeps, and the small things that vary."""

import asyncio
import random
from contextlib import suppress
from datetime import timedelta
from time import sleep

import anyio
import pytest

import tenure
from tenure.turn.replay import replay
from tests.replay.people import Deploys, approve, approved, asked, started, suspended
from tests.support.sessions import log, logged, outcome_of, output, output_of, payloads

HOUR = 3600


async def timeout(waiting, seconds):
    async with asyncio.timeout(seconds):
        await waiting


async def wait_for_a_task(waiting, seconds):
    task = asyncio.ensure_future(waiting)
    await asyncio.sleep(0)
    await asyncio.wait_for(task, seconds)


async def wait(waiting, seconds):
    _, late = await asyncio.wait([asyncio.ensure_future(waiting)], timeout=seconds)
    for task in late:
        task.cancel()
        raise TimeoutError


async def as_completed(waiting, seconds):
    task = asyncio.ensure_future(waiting)
    try:
        await next(iter(asyncio.as_completed([task], timeout=seconds)))
    finally:
        task.cancel()


async def fail_after(waiting, seconds):
    with anyio.fail_after(seconds):
        await waiting


async def around_a_task_group(waiting, seconds):
    async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
        group.create_task(waiting)


LIMITS = [timeout, asyncio.wait_for, wait_for_a_task, wait, as_completed, fail_after]
LIMITS += [around_a_task_group]


def limited(limit, call=lambda turn: turn.approve("refund", preview="refund")):
    async def agent(turn):
        try:
            await limit(call(turn), HOUR)
            branch = "in time"
        except TimeoutError:
            branch = "timed out"
        await turn.approve("tell", preview=branch)
        return branch

    return agent


@pytest.mark.parametrize("limit", LIMITS)
async def test_a_timeout_keeps_its_first_deadline_and_withdraws_the_question(opened, limit):
    async with opened(limited(limit)) as runtime:
        session = await started(runtime)
        question = await asked(session)
        await runtime.advance(HOUR - 600)
        await runtime.crash()
        assert (await session.snapshot()).pending == [question]
        await runtime.advance(600)
        await asked(session, "timed out")
        with pytest.raises(tenure.Conflict):
            await session.approve(question.id)
        await runtime.restart()
        await approve(session)
        assert await output(session, "m") == "timed out"
        assert len(await payloads(session, "approval.requested")) == 2


@pytest.mark.parametrize("limit", LIMITS)
async def test_an_answer_before_the_deadline_wins_however_late_the_replay(replaying, limit):
    async with replaying(limited(limit)) as runtime:
        session = await started(runtime)
        question = await asked(session)
        await session.pause()
        await session.approve(question.id)
        await runtime.advance(2 * HOUR)
        await session.resume()
        await approve(session, "in time")
        assert await output(session, "m") == "in time"


async def test_an_answer_after_the_deadline_is_refused_before_the_turn_has_woken(replaying):
    async with replaying(limited(timeout)) as runtime:
        session = await started(runtime)
        question = await asked(session)
        await session.pause()
        await runtime.advance(HOUR)
        with pytest.raises(tenure.Conflict, match="timeout"):
            await session.approve(question.id)
        await session.resume()
        await approve(session, "timed out")
        assert str(await session.answer_to(question.id)) == "withdrawn by agent"
        assert await output(session, "m") == "timed out"


async def test_a_question_outlives_a_timeout_that_it_is_shielded_from(opened):
    async def agent(turn):
        with anyio.move_on_after(HOUR):
            question = asyncio.create_task(turn.approve("refund"))
            await asyncio.shield(question)
        await turn.effect("remind", str)
        return bool(await question)

    async with opened(agent) as runtime:
        session = await started(runtime)
        question = await asked(session)
        await runtime.advance(HOUR)
        await logged(session, "item.completed", times=2)
        await suspended(session)
        await session.approve(question.id)
        assert await output(session, "m") is True


@pytest.mark.parametrize("what", ["sleep", "child"])
async def test_a_timeout_fires_around_a_sleep_and_stops_a_child(opened, what):
    async def slow(turn):
        await turn.sleep(9 * HOUR)

    agent = limited(asyncio.wait_for, slow if what == "sleep" else lambda t: t.child("slow", ""))
    async with opened({"agent": agent, "slow": slow}) as runtime:
        session = await started(runtime)
        await suspended(session)
        children = [runtime.session(id) for id in (await session.snapshot()).children]
        await runtime.advance(HOUR)
        await asked(session, "timed out")
        for child in children:
            assert (await logged(child, "turn.ended"))[0]["outcome"] == "cancelled"
        await approve(session)
        assert await output(session, "m") == "timed out"
    assert len(children) == (what == "child")


async def test_a_timeout_on_the_turns_own_lock_takes_the_same_branch_again(replaying):
    async def agent(turn):
        async def holder():
            async with lock:
                await turn.approve("release", preview="release")

        async def impatient():
            try:
                async with asyncio.timeout(HOUR), lock:
                    return "got it"
            except TimeoutError:
                return "gave up"

        lock = asyncio.Lock()
        return (await asyncio.gather(holder(), impatient()))[1]

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        await runtime.advance(HOUR)
        await logged(session, "item.completed")
        await approve(session)
        assert await output(session, "m") == "gave up"


async def test_other_timers_run_on_the_real_clock_and_wake_no_parked_turn(replaying):
    async def read():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 0.01)

    async def agent(turn):
        async def heartbeat():
            while not stop.is_set():
                with anyio.move_on_after(0.01):
                    await stop.wait()

        stop = asyncio.Event()
        beating = asyncio.create_task(heartbeat())
        await read()
        await turn.step("read", read)
        try:
            await turn.approve("go on")
        finally:
            stop.set()
            await beating

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await approve(session)
        await output(session, "m")
        events = await log(session)
    assert [event.type for event in events].count("turn.resumed") == 1
    assert not [event for event in events if event.payload.get("kind") == "timer"]


async def test_each_sleep_starts_when_its_own_task_reaches_it(replaying):
    woke = []

    async def agent(turn):
        async def one(who):
            await turn.approve("wire", preview=who)
            await turn.sleep(HOUR)
            await turn.effect("wire", woke.append, who)

        await asyncio.gather(one("alice"), one("bob"))

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await approve(session, "bob")
        await logged(session, "item.started")
        await runtime.advance(HOUR - 600)
        await approve(session, "alice")
        await logged(session, "item.started", times=2)
        await runtime.advance(600)
        await logged(session, "item.completed", times=2)
        await suspended(session)
        assert woke == ["bob"]
        await runtime.advance(HOUR - 600)
        await output(session, "m")


async def test_a_sleep_after_a_retry_does_not_take_over_an_earlier_one(replaying):
    failures = [ConnectionError()]

    def flaky():
        if failures:
            raise failures.pop()

    async def agent(turn):
        async def nap(seconds):
            await turn.sleep(seconds)

        try:
            await turn.step("flaky", flaky)
        except ConnectionError:
            await nap(0.01)
            raise
        await nap(24 * HOUR)

    async with replaying(agent) as runtime:
        session = runtime.session()
        await outcome_of(session)
        await session.retry()
        await suspended(session)
        assert (await payloads(session, "item.started"))[-1]["seconds"] == 24 * HOUR


async def test_a_sleep_that_a_deploy_adds_does_not_take_over_another(replaying):
    async def before(turn):
        await turn.sleep(random.random() / 100)
        await turn.approve("go on")

    async def after(turn):
        await turn.sleep(24 * HOUR)
        await before(turn)

    agent = Deploys(before)
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        await agent.deploy(runtime, after)
        await approve(session)
        assert (await logged(session, "item.started", times=2))[-1]["seconds"] == 24 * HOUR
        await runtime.advance(24 * HOUR)
        await output(session, "m")


async def test_now_random_and_uuid_are_the_same_on_a_replay(replaying):
    seen = []

    async def agent(turn):
        def draw():
            return turn.now(), turn.random(), turn.uuid()

        async def branch(pause):
            await turn.step("read", draw)
            await asyncio.sleep(pause)
            return draw()

        pauses = (0, 0.05) if seen else (0.05, 0)
        seen.append([draw(), *await asyncio.gather(*map(branch, pauses)), draw()])
        await turn.approve("go on")

    async with replaying(agent) as runtime:
        await approved(runtime)
    assert len(seen) == 2 and seen[0] == seen[1]
    times, numbers, uuids = zip(*seen[0], strict=True)
    assert times[0] < times[-1] and times[0].utcoffset() == timedelta(0)
    assert len(set(numbers)) == len(set(uuids)) == 4
    assert all(0 <= number < 1 for number in numbers) and uuids[0].version == 4


async def test_now_moves_on_with_a_sleep(opened):
    async def agent(turn):
        before = turn.now()
        await turn.sleep(HOUR)
        return (turn.now() - before).total_seconds()

    async with opened(agent) as runtime:
        session = await started(runtime)
        await suspended(session)
        await runtime.advance(HOUR)
        assert HOUR <= await output(session, "m") < HOUR + 600


async def test_they_cost_no_event_and_differ_between_turns(replaying):
    async def agent(turn):
        return turn.text and [str(turn.now()), turn.random(), str(turn.uuid())]

    async with replaying(agent) as runtime:
        drawing, plain = runtime.session(), runtime.session()
        first, second = await output_of(drawing), await output_of(drawing)
        await output_of(plain, ""), await output_of(plain, "")
        assert len(await log(drawing)) == len(await log(plain))
    assert not set(first) & set(second)


async def test_slow_io_on_a_replay_fires_no_timeout_that_the_first_run_beat(replaying, monkeypatch):
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 0.01)
    runs = []

    async def agent(turn):
        runs.append(None)
        async with asyncio.timeout(0.2 if runs[1:] else HOUR):
            await turn.step("quote", str)
            await asyncio.sleep(0.6 if runs[1:] else 0)
            await turn.effect("book", str)
        await turn.approve("go on")

    async with replaying(agent) as runtime:
        await approved(runtime)


async def test_a_shielded_question_takes_an_answer_while_the_agent_is_at_work(opened):
    reminding, answered = asyncio.Event(), asyncio.Event()

    async def remind():
        reminding.set()
        await answered.wait()

    async def agent(turn):
        with anyio.move_on_after(HOUR):
            question = asyncio.create_task(turn.approve("refund"))
            await asyncio.shield(question)
        await turn.effect("remind", remind)
        return bool(await question)

    async with opened(agent) as runtime:
        session = await started(runtime)
        question = await asked(session)
        await runtime.advance(HOUR)
        await reminding.wait()
        await session.approve(question.id)
        answered.set()
        assert await output(session, "m") is True


async def by_an_event(turn):
    answered = asyncio.Event()
    asking = asyncio.create_task(turn.approve("refund"))
    asking.add_done_callback(lambda _: answered.set())
    await asyncio.wait_for(answered.wait(), HOUR)


async def rescheduled_by_a_child_task(turn):
    async def shorten():
        await turn.step("policy", str)
        limit.reschedule(asyncio.get_running_loop().time() + HOUR)

    async with asyncio.timeout(9 * HOUR) as limit:
        await asyncio.gather(turn.approve("refund"), shorten())


@pytest.mark.parametrize("agent", [by_an_event, rescheduled_by_a_child_task])
async def test_an_indirect_timeout_is_not_lost_with_a_parked_turn(replaying, agent):
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        await runtime.advance(HOUR)
        assert "TimeoutError" in (await session.result("m")).error


async def test_now_stays_what_it_was_when_a_deploy_changes_the_steps(replaying):
    def code(step):
        async def agent(turn):
            await turn.step(step, str)
            await turn.effect("stamp", str, str(turn.now()))
            await turn.approve("go on")

        return agent

    agent = Deploys(code("old"))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        await agent.deploy(runtime, code("new"))
        await approve(session)
        await output(session, "m")


async def until_a_time(waiting, when):
    async with asyncio.timeout_at(when):
        await waiting


async def until_a_time_with_anyio(waiting, when):
    with anyio.fail_after(when - anyio.current_time()):
        await waiting


async def until_a_time_in_a_task(waiting, when):
    await until_a_time(asyncio.gather(waiting), when)


@pytest.mark.parametrize("until", [until_a_time, until_a_time_with_anyio, until_a_time_in_a_task])
async def test_a_timeout_that_was_up_before_its_block_fires_on_the_replay_too(replaying, until):
    allowed = iter([-1, HOUR, HOUR, HOUR])  # Only the first run finds that its time is up.

    async def agent(turn):
        try:
            await until(turn.sleep(2 * HOUR), asyncio.get_running_loop().time() + next(allowed))
            branch = "in time"
        except TimeoutError:
            branch = "timed out"
        await turn.approve("tell", preview=branch)
        return branch

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await asked(session, "timed out")
        await runtime.restart()
        await approve(session)
        assert await output(session, "m") == "timed out"


async def until_a_time_in_a_scope(waiting, when):
    with anyio.CancelScope(deadline=when) as scope:
        await waiting
    if scope.cancelled_caught:
        raise TimeoutError


def three_questions(until):
    async def agent(turn):
        deadline = asyncio.get_running_loop().time() + HOUR
        for name in "abc":
            await until(turn.approve("sign", preview=name), deadline)

    return agent


@pytest.mark.parametrize("until", [until_a_time, until_a_time_in_a_task, until_a_time_in_a_scope])
async def test_one_deadline_around_each_of_several_calls_does_not_start_over(opened, until):
    async with opened(three_questions(until)) as runtime:
        session = await started(runtime)
        for name in "ab":
            await asked(session, name)
            await runtime.advance(HOUR / 3)
            await approve(session, name)
        await asked(session, "c")
        first, *later = await due_times(session)
        assert later == [first, first]
        await runtime.advance(HOUR / 3)
        assert "TimeoutError" in (await session.result("m")).error


async def test_a_retry_gives_a_shared_deadline_its_time_again_once(replaying):
    async with replaying(three_questions(until_a_time)) as runtime:
        session = await started(runtime)
        await approve(session, "a")
        await asked(session, "b")
        await runtime.advance(HOUR)
        await session.result("m")
        await session.retry()
        await asked(session, "b")
        await runtime.advance(HOUR / 2)
        await runtime.crash()
        await approve(session, "b")
        await asked(session, "c")
        first, *_, retried, last = await due_times(session)
        assert last == retried > first + HOUR / 2


async def test_deadlines_that_are_only_equal_are_not_shared(replaying):
    async def agent(turn):
        now = asyncio.get_running_loop().time()  # As a coarse clock gives it on a replay.
        for name in "ab":
            await until_a_time(turn.approve("sign", preview=name), now + HOUR)

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await asked(session, "a")
        await runtime.advance(HOUR / 2)
        await approve(session, "a")
        await asked(session, "b")
        first, second = await due_times(session)
        assert second > first + HOUR / 4


async def due_times(session):
    begun = await payloads(session, "item.started")
    return [each["due"] for each in begun if each["kind"] == "timer"]


@pytest.mark.parametrize("limit", [timeout, fail_after])
async def test_a_timeout_of_zero_around_no_call_fires_at_the_first_await(opened, limit):
    async def agent(turn):
        with pytest.raises(TimeoutError):
            await limit(asyncio.sleep(0), 0)
        return "timed out"

    async with opened(agent) as runtime:
        session = await started(runtime)
        assert await output(session, "m") == "timed out"
        assert await payloads(session, "item.started") == []


@pytest.mark.parametrize("passes", range(4))
async def test_a_timeout_waits_for_the_wake_up_that_an_ended_task_has_left(opened, passes):
    async def agent(turn):
        def stall(passes):
            asyncio.get_running_loop().call_soon(*(stall, passes - 1) if passes else (sleep, 0.03))

        reached = False
        with suppress(TimeoutError):
            async with asyncio.timeout(0.02):
                ending = asyncio.create_task(asyncio.sleep(0))
                stall(passes)
                await asyncio.wait([ending])
                reached = True
                await turn.sleep(HOUR)
        return reached

    async with opened(agent) as runtime:
        assert await output(await started(runtime), "m") is True


async def test_the_timeouts_of_a_reconcile_are_not_among_the_turns_timers(replaying):
    async def has_taken_place(action_id):
        async with asyncio.timeout(30):
            await asyncio.sleep(0.05)
        return tenure.Done("paid")

    async def agent(turn):
        never = asyncio.Event().wait
        return await turn.effect("pay", never, timeout=0.01, reconcile=has_taken_place)

    async with replaying(agent) as runtime:
        session = await started(runtime)
        assert await output(session, "m") == "paid"
        assert [each["kind"] for each in await payloads(session, "item.started")] == ["effect"]
