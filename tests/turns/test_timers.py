import asyncio
from itertools import count

import pytest

import tenure
from tenure.testing import crash_at_every_call, throwaway
from tests.support.sessions import leaves_memory, logged, outcome_of, output, output_of, payloads

DAY = 86_400


async def sleeper(turn):
    await turn.sleep(turn.inputs[0])
    return await turn.effect("wake", lambda: "awake")


async def echo(turn):
    return turn.inputs


@pytest.mark.parametrize("crash", [False, True])
async def test_a_sleep_holds_no_actor_and_ends_once_and_not_early(crash):
    async with throwaway(sleeper, idle_timeout=0.01) as runtime:
        session = runtime.session()
        await session.send(DAY, input_id="m")
        await logged(session, "turn.suspended")
        await leaves_memory(runtime, session)
        await runtime.advance(DAY - 600)
        if crash:
            await runtime.crash()
        assert await output_of(runtime.session(), 0) == "awake"
        assert (await session.snapshot()).running == ["m"]
        await runtime.advance(600)
        assert await output(session, "m") == "awake"
        assert [done["name"] for done in await payloads(session, "item.completed")] == [
            "sleep",
            "wake",
        ]


async def test_sleeps_side_by_side_and_in_a_row_survive_a_crash_anywhere():
    async def agent(turn):
        async def nap(seconds):
            await turn.sleep(seconds)
            return await turn.effect("woke", lambda seconds: seconds, seconds)

        return [*await asyncio.gather(nap(DAY), nap(60)), await nap(5)]

    trials = await crash_at_every_call(agent, "go", idle_timeout=0.01)
    assert {tuple(trial.result.output) for trial in trials} == {(DAY, 60, 5)}


async def test_each_sleep_of_a_pair_keeps_its_own_time_when_a_replay_swaps_them():
    order, woke = [DAY, 60], []

    async def agent(turn):
        async def nap(seconds):
            await turn.sleep(seconds)
            await turn.effect("woke", woke.append, seconds)

        order.reverse()
        await asyncio.gather(*map(nap, order))

    async with throwaway(agent, idle_timeout=0.01) as runtime:
        session = runtime.session()
        await session.send("go")
        await logged(session, "turn.suspended")
        await runtime.advance(60)
        await logged(session, "turn.suspended", times=2)
    assert woke == [60]


async def test_a_sleep_whose_length_differs_on_each_replay_still_ends():
    lengths = count(600)

    async def agent(turn):
        await turn.sleep(next(lengths))
        return "awake"

    async with throwaway(agent, idle_timeout=0.01) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        await logged(session, "turn.suspended")
        await runtime.advance(600)
        assert await output(session, "m") == "awake"


async def test_an_interrupted_sleep_never_wakes_the_next_turn():
    async with throwaway(sleeper, idle_timeout=0.01) as runtime:
        session = runtime.session()
        await session.send(60, input_id="first")
        await logged(session, "turn.suspended")
        await session.send(DAY, input_id="second", policy="interrupt")
        await logged(session, "turn.suspended", times=2)
        await runtime.advance(120)
        await output_of(runtime.session(), 0)
        assert (await session.result("first")).outcome == "cancelled"
        assert await payloads(session, "item.completed") == []


async def test_a_sleep_that_ends_during_a_pause_goes_on_at_the_resume():
    async with throwaway(sleeper, idle_timeout=0.01) as runtime:
        session = runtime.session()
        await session.send(60, input_id="m")
        await logged(session, "turn.suspended")
        await session.pause()
        await runtime.advance(60)
        await logged(session, "item.completed")
        assert (await session.snapshot()).running == ["m"]
        await session.resume()
        assert await output(session, "m") == "awake"


@pytest.mark.parametrize("seconds", [-1, "5", None])
async def test_a_sleep_that_is_no_length_of_time_fails_its_turn_clearly(seconds):
    async with throwaway(sleeper) as runtime:
        result = await outcome_of(runtime.session(), seconds)
    assert result.error.startswith("InvalidArgument: seconds")


async def test_delayed_inputs_run_in_order_of_time_and_hold_no_one_up():
    async with throwaway(echo) as runtime:
        session = runtime.session()
        for id, delay in [("late", DAY), ("soon", 600), ("never", 900)]:
            assert (await session.send(id, input_id=id, delay=delay)).status == "queued"
        assert (await session.send("soon", input_id="soon", delay=600)).duplicate
        assert await output_of(session, "now", input_id="now", policy="reject") == ["now"]
        await session.withdraw("never")
        await runtime.crash()
        await runtime.advance(DAY)
        await session.result("late")
        promoted = await payloads(session, "session.input.promoted")
    assert [each["input_id"] for each in promoted] == ["now", "soon", "late"]


async def test_closing_a_session_drops_its_delayed_inputs():
    async with throwaway(echo) as runtime:
        session = runtime.session()
        await session.send("later", input_id="m", delay=DAY)
        await session.close()
        assert (await session.result("m")).outcome == "dropped"


@pytest.mark.parametrize("delay", [-1, float("inf"), "soon"])
async def test_a_delay_that_is_no_length_of_time_is_refused(delay):
    async with throwaway(echo) as runtime:
        with pytest.raises(tenure.InvalidArgument, match="delay"):
            await runtime.session().send("hi", delay=delay)


async def test_the_quiet_period_starts_again_with_each_part():
    async with throwaway(echo, policy="coalesce", coalesce_quiet=600) as runtime:
        session = runtime.session()
        for part in "abc":
            await session.send(part, input_id=part)
            await runtime.advance(400)
        await runtime.crash()
        await runtime.advance(200)
        assert await output(session, "a") == await output(session, "c") == ["a", "b", "c"]
