"""Shared limits, as a caller of any profile sees them."""

import asyncio

import pytest

import tenure
from tests.contract.cast import agent
from tests.support.sessions import outcome_of, output, path_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="session")


@agent
async def calls_a_provider(turn, world):
    kind, limit, name = turn.inputs[0]

    async def call():
        world.write(["in", name])
        try:
            await world.wait()
        finally:
            world.write(["out", name])
        return name

    return await getattr(turn, kind)("call", call, limit=limit)


def most_at_once(world):
    levels = [0]
    for way, _ in world.lines():
        levels.append(levels[-1] + (1 if way == "in" else -1))
    return max(levels)


async def use_of(runtime, name, **wanted):
    async def found():
        [use] = [use for use in await runtime.limits() if use.name == name]
        return use if all(getattr(use, key) == wanted[key] for key in wanted) else None

    return await eventually(found)


async def test_a_limit_holds_across_sessions_and_shows_who_waits(runtime, start, world):
    sessions = [start(calls_a_provider) for _ in range(6)]
    for number, session in enumerate(sessions):
        await session.send([("step", "effect")[number % 2], "pair", session.id], input_id="m")
    await world.reached(times=2)
    use = await use_of(runtime, "pair", in_use=2, waiting=4, concurrency=2)
    waiting = {waiter.session_id for waiter in use.waiters}
    assert waiting == {each.id for each in sessions} - {name for _, name in world.lines()}

    async def says_why():
        snapshot = await runtime.session(min(waiting)).snapshot()
        return snapshot.waiting_for == "A share of limit 'pair', in turn 1."

    await eventually(says_why)
    world.open()
    assert await asyncio.gather(*(output(each, "m") for each in sessions)) == [
        each.id for each in sessions
    ]
    assert most_at_once(world) == 2
    await use_of(runtime, "pair", in_use=0, waiting=0)


async def test_a_higher_priority_goes_first_and_a_killed_holders_share_comes_back(
    runtime, start, world
):
    sessions = {name: start(calls_a_provider) for name in ("holder", "low", "usual", "high")}
    for place, (name, session) in enumerate(sessions.items()):
        priority = {"holder": -9, "low": -1, "usual": 0, "high": 5}[name]
        await session.send(["step", "single", name], input_id="m", priority=priority)
        await use_of(runtime, "single", in_use=1, waiting=place)
    await world.reached()
    await runtime.kill(path_of(sessions["holder"]))
    await world.reached(times=2)
    await use_of(runtime, "single", in_use=1, waiting=3)
    world.open()
    for session in sessions.values():
        await output(session, "m")
    order = [name for way, name in world.lines() if way == "in"]
    assert order == ["holder", "high", "usual", "low", "holder"]


async def test_an_unknown_limit_and_a_bad_priority_are_refused(start, world):
    session = start(calls_a_provider)
    result = await outcome_of(session, ["effect", "piar", "x"])
    assert "There is no limit 'piar'" in result.error and "pair, single" in result.error
    for priority in (101, -101, 1.5, "high", True, None):
        with pytest.raises(tenure.InvalidArgument, match="from -100 to 100"):
            await session.send("go", priority=priority)
    assert world.lines() == []
