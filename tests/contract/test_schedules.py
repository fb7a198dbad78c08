"""Schedules in real time: each tick is one input, and a name has one schedule in its tenant."""

import asyncio
from uuid import uuid4

import pytest

import tenure
from tests.contract.cast import echo
from tests.support.sessions import log, logged, payloads

pytestmark = pytest.mark.asyncio(loop_scope="session")

YEARLY = {"cron": "0 9 29 2 *", "tz": "Europe/Paris", "agent": "echo"}


@pytest.fixture
def tenant(runtime):
    return runtime.tenant(uuid4().hex)


async def places(runtime):
    return [(each.name, each.session_id) for each in await runtime.schedules()]


async def test_each_tick_is_one_turn_though_the_actor_is_killed(runtime, start):
    session, name = start(echo), uuid4().hex
    await session.create()
    await runtime.schedule(name, {"n": "é\0"}, session=session.id, every=0.2, missed="all")
    await logged(session, "turn.ended")
    await runtime.kill("/timers")
    await logged(session, "turn.ended", times=3)
    (listed,) = [each for each in await runtime.schedules() if each.name == name]
    assert await runtime.unschedule(name)

    assert (listed.last_outcome, listed.content) == ("succeeded", {"n": "é\0"})
    assert listed.next_at == pytest.approx(listed.last_at + 0.2, abs=1e-3)
    ticks = await payloads(session, "schedule.ticked")
    assert [tick["at"] for tick in ticks[1:]] == [tick["next_at"] for tick in ticks[:-1]]
    for tick in ticks:
        assert (await session.result(tick["input_id"])).output == {"n": "é\0"}
    assert (await session.snapshot()).turns == len(ticks)
    assert not await runtime.unschedule(name)


async def test_the_same_settings_change_nothing_and_others_replace_it(runtime, tenant):
    first = await tenant.schedule("n", {"a": 1, "b": 2}, session="s", **YEARLY)
    before = await log(tenant.session("s"))
    assert await tenant.schedule("n", {"b": 2, "a": 1}, session="s", **YEARLY) == first
    assert await log(tenant.session("s")) == before

    other = await tenant.schedule("n", {"a": True, "b": 2}, session="s", **YEARLY)
    assert (other.content["a"] is True, other.next_at) == (True, first.next_at)
    assert await tenant.schedules() == [other]
    assert "n" not in [each.name for each in await runtime.schedules()]
    assert await tenant.pending() == []


async def test_a_name_moves_to_another_session_unless_that_refuses_it(tenant):
    await tenant.schedule("n", "x", session="a", **YEARLY)
    await tenant.schedule("n", "x", session="b", **YEARLY)
    await tenant.session("a").close()
    with pytest.raises(tenure.Conflict, match="takes no schedule"):
        await tenant.schedule("n", "x", session="a", **YEARLY)
    with pytest.raises(tenure.InvalidArgument, match="no agent"):
        await tenant.schedule("n", "x", session="c", **YEARLY | {"agent": "nobody"})
    assert await places(tenant) == [("n", "b")]

    await asyncio.gather(*(tenant.schedule("n", "x", session=id, **YEARLY) for id in "cde"))
    assert len(await tenant.schedules()) == 1


async def test_a_sessions_schedules_go_when_it_is_deleted_or_closed(tenant):
    for id in "abc":
        await tenant.schedule(f"for {id}", "x", session=id, **YEARLY)
    await tenant.session("a").delete()
    await tenant.session("b").close()
    assert await places(tenant) == [("for c", "c")]


async def test_a_bad_expression_or_zone_is_refused_and_makes_no_session(tenant):
    with pytest.raises(tenure.InvalidArgument, match="bad hour"):
        await tenant.schedule("n", "x", session="s", cron="0 25 * * *")
    with pytest.raises(tenure.InvalidArgument, match="no time zone 'Paris'"):
        await tenant.schedule("n", "x", session="s", cron="0 9 * * *", tz="Paris")
    assert await tenant.sessions() == []
