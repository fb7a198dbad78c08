import asyncio

import pytest

import tenure
from tenure.testing import throwaway
from tests.support.sessions import logged, outcome_of, output, output_of, payloads, reaches


async def spender(turn):
    for amount in turn.inputs[0]:
        await turn.spend(usd=amount)
    return "paid"


async def left(session):
    return (await session.snapshot()).budget


@pytest.mark.parametrize("crash", [False, True])
async def test_a_spent_budget_pauses_until_enough_is_added_and_is_charged_once(crash):
    async with throwaway(spender) as runtime:
        session = runtime.session(budget={"usd": 0.3})
        await session.send([0.1, 0.1, 0.1, 2], input_id="m")
        await reaches(session, "PAUSED")
        if crash:
            await runtime.crash()
        assert await left(session) == {"usd": 0}
        await session.top_up(usd=1)
        await reaches(session, "PAUSED")
        await session.resume()
        await reaches(session, "PAUSED")
        await session.top_up(usd=1.5)
        assert await output(session, "m") == "paid"
        assert await left(session) == {"usd": 0.5}


async def test_an_inputs_budget_binds_that_input_alone():
    async with throwaway(spender) as runtime:
        session = runtime.session(budget={"usd": 100})
        await session.send([2], input_id="m", budget={"usd": 1})
        await reaches(session, "PAUSED")
        await session.top_up(usd=1)
        await output(session, "m")
        await output_of(session, [50])
        assert await left(session) == {"usd": 48}


async def test_a_top_up_does_not_end_a_pause_that_someone_asked_for():
    async with throwaway(spender) as runtime:
        session = runtime.session(budget={"usd": 1})
        await output_of(session, [1])
        await session.pause()
        await session.top_up(usd=1)
        assert (await session.snapshot()).state == "PAUSED"
        with pytest.raises(tenure.InvalidArgument, match="budgets of: usd"):
            await session.top_up(dollars=1)


@pytest.mark.parametrize("crash", [False, True])
async def test_children_and_grandchildren_draw_on_one_budget(crash):
    async def parent(turn):
        return await asyncio.gather(turn.child(spender, [2]), turn.child(middle, None))

    async def middle(turn):
        return await turn.child(spender, [2])

    async with throwaway({"parent": parent, "middle": middle, "spender": spender}) as runtime:
        session = runtime.session(budget={"usd": 3})
        await session.send("go", input_id="m")
        await reaches(session, "PAUSED")
        if crash:
            await runtime.crash()
        assert await left(session) == {"usd": 1}
        await session.top_up(usd=1)
        assert await output(session, "m") == ["paid", "paid"]
        assert await left(session) == {"usd": 0}


async def test_time_is_charged_for_work_and_not_for_waiting(home):
    async def agent(turn):
        await turn.sleep(86_400)
        await turn.step("work", asyncio.sleep, 0.3)
        return await turn.effect("send", lambda: "sent")

    async with throwaway(agent, idle_timeout=0.01) as runtime:
        session = runtime.session(budget={"seconds": 0.25})
        await session.send("go", input_id="m")
        await logged(session, "turn.suspended")
        await runtime.advance(86_400)
        await reaches(session, "PAUSED")
        assert "send" not in [each["name"] for each in await payloads(session, "item.started")]
        await session.top_up(seconds=100)
        assert await output(session, "m") == "sent"
        assert 50 < (await left(session))["seconds"] < 100


async def test_an_interrupt_frees_a_turn_that_waits_for_a_top_up_and_charges_nothing():
    async with throwaway(spender) as runtime:
        session = runtime.session(budget={"usd": 1})
        await session.send([5], input_id="m")
        await reaches(session, "PAUSED")
        await session.interrupt()
        assert (await session.result("m")).outcome == "cancelled"
        await session.resume()
        assert await output_of(session, [1]) == "paid"


async def test_a_negative_spend_is_refused():
    async with throwaway(spender) as runtime:
        result = await outcome_of(runtime.session(budget={"usd": 1}), [-5])
    assert result.error.startswith("InvalidArgument")


@pytest.mark.parametrize("crash", [False, True])
async def test_a_service_that_stays_down_pauses_the_turn_until_it_is_resumed(crash):
    tries = []

    def ask():
        tries.append(None)
        if len(tries) <= 2:
            raise tenure.Unavailable("503")
        return "up"

    async def agent(turn):
        return await turn.step("ask", ask, retries=1)

    async with throwaway(agent) as runtime:
        session = runtime.session()
        await session.send("go", input_id="m")
        await reaches(session, "PAUSED")
        if crash:
            await runtime.crash()
        assert "'ask' is down" in (await session.snapshot()).waiting_for
        assert len(tries) == 2
        await session.resume()
        assert await output(session, "m") == "up"


@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("added", [5, 0.5])
async def test_a_retry_pays_a_spend_that_was_waiting_when_its_turn_failed(depth, added):
    fails = asyncio.Event()
    failures = [ConnectionError("Once.")]

    async def flaky():
        await fails.wait()
        if failures:
            raise failures.pop()

    async def below(turn, levels=None):
        levels = turn.inputs[0] if levels is None else levels
        await (turn.child(below, levels - 1) if levels else turn.spend(usd=2))
        return "paid"

    async def agent(turn):
        paid, _ = await asyncio.gather(below(turn, depth), turn.step("flaky", flaky))
        return paid

    async with throwaway({"agent": agent, "below": below}) as runtime:
        session = runtime.session(budget={"usd": 1})
        await session.send("go", input_id="m")
        await reaches(session, "PAUSED")
        fails.set()
        assert (await session.result("m")).outcome == "failed"
        await session.top_up(usd=added)
        retried = await session.retry()
        if added < 1:
            await reaches(session, "PAUSED")
            await session.top_up(usd=5 - added)
        assert await output(session, retried.input_id) == "paid"
        assert await left(session) == {"usd": 4}
