"""Leases of ten minutes show that a takeover did not wait for one, without timing it."""

import asyncio
import signal
from itertools import count

import pytest

from tenure.testing.chaos.proxy import FaultProxy
from tests.support.servers import Postgres, sql
from tests.support.sessions import output, payloads, question
from tests.support.waiting import eventually


async def test_a_killed_hosts_turn_goes_on_elsewhere_with_no_one_asking(serve, world):
    [a], (b, c) = await serve(1, lease_ttl=600), await serve(2, lease_ttl=600)
    await a.session().send("wait gate", input_id="m")
    await world.reached("gate")
    await a.stop(signal.SIGKILL)
    await world.reached("gate", times=2)
    world.open("gate")
    assert await output(b.session(), "m") == await output(c.session(), "m") == "gate"
    assert world.lines() == ["gate"]
    assert len(world.lines("runners")) == 2


async def test_an_effect_that_a_kill_cut_off_is_asked_about_and_not_run_again(serve, world):
    a, b = await serve(2, lease_ttl=600)
    await a.session().send("linger gate", input_id="m")
    await world.reached("gate")
    await a.stop(signal.SIGKILL)
    asked = await question(b.session())
    await b.session().resolve(asked.id, "done")
    assert await output(b.session(), "m") == "gate"
    assert world.lines() == ["gate"]


async def test_a_frozen_host_loses_its_session_and_starts_nothing_when_it_wakes(serve, world):
    a, b = await serve(2, lease_ttl=3)
    await a.session().send("wait gate", input_id="m")
    await world.reached("gate")
    a.process.send_signal(signal.SIGSTOP)
    await eventually(lambda: b.pid in world.lines("runners"))
    world.open("gate")
    assert await output(b.session(), "m") == "gate"
    a.process.send_signal(signal.SIGCONT)
    await a.session().send("say again", input_id="n")
    assert await output(a.session(), "n") == "again"
    assert world.lines() == ["gate"]


async def test_a_host_cut_off_from_the_database_loses_its_session_and_comes_back(
    serve, world, postgres_url
):
    with FaultProxy(postgres_url) as proxy:
        [a], [b] = await serve(1, store=proxy.url, lease_ttl=3), await serve(1)
        await a.session().send("wait gate", input_id="m")
        await world.reached("gate")
        proxy.go_silent()
        await eventually(lambda: b.pid in world.lines("runners"))
        world.open("gate")
        assert await output(b.session(), "m") == "gate"
        proxy.heal()
        assert await output(a.session(), "m") == "gate"
        assert world.lines() == ["gate"]


async def test_hosts_keep_their_sessions_through_a_restart_of_postgres(serve, world):
    with Postgres() as server:
        a, b = await serve(2, store=server.url)
        await a.session().send("linger gate", input_id="m")
        await world.reached("gate")
        await asyncio.to_thread(server.restart)
        settled = "SELECT 1 WHERE now() > pg_postmaster_start_time() + interval '4 s'"
        await eventually(lambda: sql(server.url, settled))
        world.open("gate")
        assert await output(b.session(), "m") == "gate"
        assert world.lines("runners") == [a.pid]
        assert not await payloads(b.session(), "item.uncertain")


@pytest.mark.timeout(400)
async def test_a_rolling_restart_under_load_fails_no_send_and_leaves_no_effect_uncertain(
    serve, world
):
    """As a load balancer would, callers stop choosing a host once it is told to stop."""
    pool, sent, numbers, busy, done = await serve(3), [], count(), [], asyncio.Event()

    async def call(id):
        while not done.is_set():
            number = next(numbers)
            busy.append(host := pool[number % len(pool)])
            receipt = await host.session(id).send(f"work {number}")
            busy.remove(host)
            assert receipt.status != "rejected", receipt
            sent.append((id, receipt.input_id, str(number)))
            await asyncio.sleep(0.3)
            await eventually(lambda number=number: str(number) in world.lines())

    async with asyncio.TaskGroup() as callers:
        for id in "abcdef":
            callers.create_task(call(id))
        for _ in range(3):
            await eventually(lambda goal=len(sent) + 12: len(sent) > goal)  # noqa: B008
            old = pool.pop(0)
            await eventually(lambda old=old: old not in busy)
            assert await old.stop() == 0
            pool += await serve(1)
        done.set()
    outputs = await asyncio.gather(*(output(pool[0].session(id), input) for id, input, _ in sent))
    assert outputs == [number for _, _, number in sent]
    assert sorted(world.lines()) == sorted(number for _, _, number in sent)
    for id in "abcdef":
        assert not await payloads(pool[0].session(id), "item.uncertain")
