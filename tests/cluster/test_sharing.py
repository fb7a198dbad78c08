import asyncio
import signal
import threading

import pytest

import tenure
from tenure.host.host import Host
from tenure.host.settings import load_settings
from tests.cluster.agent import agent
from tests.support.servers import Redis, sql
from tests.support.sessions import log, output, output_of, payloads
from tests.support.waiting import DEADLINE, eventually


async def test_a_short_lease_is_renewed_while_effects_block_for_ten_times_as_long(serve, world):
    a, b = await serve(2, lease_ttl=1)
    hows = "asleep", "busy"
    for how in hows:
        await a.session(how).send(how, input_id="m")
    for how in hows:

        async def over(session=b.session(how)):  # noqa: B008
            # On a starved machine the lease may lapse, which costs a confirmation and no more.
            snapshot = await session.snapshot()
            return snapshot.pending or snapshot.state == "IDLE"

        await eventually(over)
    assert sorted(world.lines()) == list(hows)


async def test_a_lease_is_renewed_while_an_agent_blocks_its_event_loop(postgres_url):
    def renewals():
        return sql(postgres_url, "SELECT expires_at FROM tenure.hosts")

    async def blocks(turn):
        for _ in range(3):
            before = renewals()
            while renewals() == before:
                pass

    async with tenure.open(blocks, store=postgres_url, lease_ttl=1) as runtime:
        await output_of(runtime.session("s"))


async def test_of_two_hosts_that_list_one_unfinished_turn_only_one_runs_it(
    serve, world, postgres_url
):
    [first] = await serve(1)
    await first.session().send("wait gate", input_id="m")
    await world.reached("gate")
    await first.stop(signal.SIGKILL)
    both_have_read = threading.Barrier(2, timeout=DEADLINE)

    def racing(ports):
        def append(appends):
            del ports.store.append
            both_have_read.wait()
            claims.append(ports.store.append(appends))
            return claims[-1]

        ports.store.append = append
        return ports

    async def recover():
        async with Host({"default": agent}, load_settings({"store": postgres_url}), racing) as host:
            await eventually(lambda: len(claims) == 2)
            world.open("gate")
            return await output(host.runtime().session("s"), "m")

    claims = []
    assert await asyncio.gather(recover(), recover()) == ["gate", "gate"]
    assert sorted(claims) == [[False], [True]]
    assert (world.lines(), len(world.lines("runners"))) == (["gate"], 2)


async def test_streams_and_parked_approvals_hold_no_connection(postgres_url, world):
    settings = {"store": postgres_url, "store_connections": 3, "lease_ttl": 3}
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"

    async def follow(session):
        async for event in session.events(follow=True):
            heard.append(event.type)

    async with tenure.open(agent, **settings) as runtime:
        sessions, heard = [runtime.session(f"s{n}") for n in range(20)], []
        for session in sessions:
            await session.send("ask")
        streams = [asyncio.create_task(follow(session)) for session in sessions * 5]
        await eventually(lambda: heard.count("approval.requested") == 100)
        lease = sql(postgres_url, "SELECT expires_at FROM tenure.hosts")
        assert await output_of(runtime.session("new"), "say hello") == "hello"
        await eventually(lambda: sql(postgres_url, "SELECT expires_at FROM tenure.hosts") > lease)
        [(open_now,)] = sql(postgres_url, f"SELECT count(*) {others} AND application_name='tenure'")
        assert open_now <= 3 + 2  # The lease and the bus have one each.
        for stream in streams:
            stream.cancel()
        await asyncio.wait(streams)


async def test_interrupts_from_another_host_land_while_redis_is_away_and_after(serve, world):
    with Redis() as redis:
        a, b = await serve(2, redis=redis.url)
        for gate in ("during", "after"):
            await a.session(gate).send(f"wait {gate}", input_id="m")
            await world.reached(gate)
        redis.stop()
        await b.session("during").interrupt()
        await asyncio.to_thread(redis.start)
        await b.session("after").interrupt()
        for gate in ("during", "after"):
            assert (await b.session(gate).result("m")).outcome == "cancelled"
    assert world.lines("runners") == [a.pid] * 2


@pytest.mark.parametrize("way", ["postgres", "pgbouncer", "redis"])
async def test_events_and_deltas_reach_a_listener_on_another_host(request, serve, world, way):
    settings = {
        "pgbouncer": lambda: {"store": request.getfixturevalue("pgbouncer_url")},
        "redis": lambda: {"redis": request.getfixturevalue("redis_url")},
    }.get(way, dict)()
    a, b = await serve(2, **settings)
    await a.session().send("wait gate", input_id="m")
    heard = []
    async for delta in b.session().stream("m"):
        heard.append(delta)
        world.open("gate")
    assert "".join(heard) == "gate"
    await b.session().send("say more")
    followed = []
    async for event in b.session().events(follow=True):
        followed.append(event)
        if event.type == "turn.ended" and event.payload["turn"] == 2:
            break
    assert followed == (await log(a.session()))[: len(followed)]
    assert world.lines("runners") == [a.pid] * 2
    assert not await payloads(a.session(), "session.orphan.detected")


async def test_a_turn_hears_that_its_messages_are_stored_on_whichever_host(serve, world):
    a, b = await serve(2)
    for number in range(3):
        await b.session(f"to-{number}").create()
    await output_of(a.session(), "tell hi")
    for number in range(3):
        assert await output(b.session(f"to-{number}"), "m") == "hi"
        assert (await b.session(f"to-{number}").snapshot()).unread_signals == {"hello": 1}
    assert {int(pid) for pid in world.lines("runners")} == {a.pid, b.pid}
