"""Threads that hang hold up only their own session or agent, and nothing starts after a fence."""

import asyncio
import inspect
import threading

import pytest

import tenure
from tenure.turn import jobs
from tests.support.sessions import logged, outcome_of, output, output_of, payloads, question
from tests.support.waiting import DEADLINE, eventually, until


@pytest.fixture(autouse=True)
def _steps_show_at_once(monkeypatch):
    monkeypatch.setattr("tenure.turn.calls.open_call.SHOW_STEPS_AFTER", 0)


async def fan_out(turn, hang, count, started):
    """Gives up on so many calls once `started` of them hang, as a timeout would."""
    before = len(hang.began)
    calls = [asyncio.create_task(turn.step("fetch", hang, n)) for n in range(count)]
    await eventually(lambda: len(hang.began) >= before + started)
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)


async def test_one_sessions_hung_threads_leave_room_for_the_others(home, hang, caplog):
    async def agent(turn):
        if turn.text == "hang":
            return await fan_out(turn, hang, 1100, jobs.SESSION_THREADS_MAX)
        return await turn.effect("pay", str, "paid")

    async with tenure.open(agent, home=home) as runtime:
        await output_of(runtime.session("bad"), "hang")
        assert await output_of(runtime.session("other")) == "paid"
        hang.let_go()
        assert await output_of(runtime.session("bad")) == "paid"
    assert len(hang.began) == jobs.SESSION_THREADS_MAX
    assert caplog.text.count("threads.exhausted") == 1


async def test_one_agents_hung_threads_leave_room_for_other_agents(home, hang, few_threads):
    async def bad(turn):
        await turn.step("fetch", hang)

    async def good(turn):
        return await turn.step("read", str, "read")

    async with tenure.open({"bad": bad, "good": good}, home=home, max_active=4) as runtime:
        for number in range(10):
            session = runtime.session(str(number), agent="bad")
            await session.send("go", input_id="m")
            await logged(session, "item.started")
            await eventually(lambda number=number: len(hang.began) == min(number + 1, 8))
            await runtime.session(session.id).delete()
        assert await output_of(runtime.session("s", agent="good")) == "read"
        assert len(hang.began) == 8


async def test_an_effect_waits_for_its_thread_before_its_intent(home, world, hang, few_threads):
    async def agent(turn):
        if turn.text == "hang":
            return await fan_out(turn, hang, 2, 2)
        world.count("asked")
        return await turn.effect("pay", world.write, turn.text, timeout=DEADLINE)

    async with tenure.open(agent, home=home) as runtime:
        session = runtime.session("s")
        await output_of(session, "hang")
        await session.send("cancelled", input_id="first")
        await world.reached("asked")
        await session.interrupt()
        assert (await session.result("first")).outcome == "cancelled"
        await session.send("wanted", input_id="second")
        await world.reached("asked", times=2)
        assert "effect" not in [each["kind"] for each in await payloads(session, "item.started")]
        hang.let_go()
        assert await output(session, "second") == "wanted"
        assert await runtime.pending() == []
    assert world.lines() == ["wanted"]


async def test_threads_that_wait_for_sync_calls_of_their_own_do_not_deadlock(home, few_threads):
    async def agent(turn):
        loop, both = asyncio.get_running_loop(), threading.Barrier(2)

        def outer(number):
            both.wait(DEADLINE)
            return asyncio.run_coroutine_threadsafe(turn.step("inner", str, number), loop).result()

        return await asyncio.gather(*(turn.step("outer", outer, n) for n in range(2)))

    async with tenure.open(agent, home=home) as runtime:
        assert await output_of(runtime.session("s")) == ["0", "1"]


@pytest.mark.parametrize("kind", ["step", "effect"])
async def test_a_function_does_not_start_once_its_turn_is_cancelled(
    home, world, hang, slow_start, kind
):
    async def agent(turn):
        await getattr(turn, kind)("pay", world.write, turn.text)

    async with tenure.open(agent, home=home, cancel_timeout=0.05) as runtime:
        session = runtime.session("s")
        await session.send("cancelled", input_id="m")
        await eventually(lambda: hang.began)
        await session.interrupt()
        assert (await session.result("m")).outcome == "cancelled"
        if kind == "effect":
            await session.resolve((await question(session)).id, "fail")
        hang.let_go()
        await eventually(lambda: hang.ended)
        await output_of(session, "next")
    assert world.lines() == ["next"]


async def test_an_effect_that_never_started_needs_no_confirmation(home, world, hang, slow_start):
    async def agent(turn):
        await turn.effect("pay", world.write, "paid")

    async with tenure.open(agent, home=home, cancel_timeout=DEADLINE) as runtime:
        session = runtime.session("s")
        await session.send("go", input_id="m")
        await eventually(lambda: hang.began)
        await session.interrupt()
        hang.let_go()
        assert (await session.result("m")).outcome == "cancelled"
        assert await runtime.pending() == []
        assert len(await payloads(session, "item.cleared")) == 1
    assert world.lines() == []


async def test_a_thread_that_the_system_refuses_fails_its_step_for_good(home, world, monkeypatch):
    start, refused = threading.Thread.start, []

    def refuse_once(thread):
        if thread.name == "tenure-agent" and not refused:
            refused.append(thread)
            raise RuntimeError("can't start new thread")
        start(thread)

    async def agent(turn):
        await turn.step("write", world.write, turn.text)

    monkeypatch.setattr(threading.Thread, "start", refuse_once)
    async with tenure.open(agent, home=home) as runtime:
        assert "can't start new thread" in (await outcome_of(runtime.session("s"), "first")).error
        await output_of(runtime.session("s"), "second")
    assert world.lines() == ["second"]


def test_a_coroutine_that_a_thread_returns_after_its_loop_has_closed_gives_no_warning(home, hang):
    made = []

    def prepare_request():
        hang()
        made.append(asyncio.sleep(0))
        return made[0]

    async def agent(turn):
        await turn.step("fetch", prepare_request)

    async def main():
        async with tenure.open(
            agent, home=home, cancel_timeout=0.05, shutdown_timeout=0.05
        ) as runtime:
            await runtime.session("s").send("go")
            await eventually(lambda: hang.began)

    asyncio.run(main())
    hang.let_go()
    until(lambda: made and inspect.getcoroutinestate(made[0]) == inspect.CORO_CLOSED)
