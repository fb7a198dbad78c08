"""A real streaming standby: commits that wait for it, and failovers to it."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import tenure
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import SessionKey
from tenure.ports.store import Append, Head, StoredEvent, StoreDown
from tenure.testing.chaos.proxy import FaultProxy
from tests.support.servers import PgBouncer
from tests.support.sessions import leaves_memory, logged, output, output_of, payloads, question
from tests.support.waiting import DEADLINE, eventually, until

WAITING = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
COMMITTED = "SELECT sum(count) FROM tenure.watermarks"
EVENT = StoredEvent(1, "note", b"{}", 0)


def first_append(id):
    return Append(SessionKey("acme", id), id, Head(), Head(1, 1, "host"), [EVENT])


def either(primary, standby):
    both = f":{primary.port},127.0.0.1:{standby.port}/"
    return primary.url.replace(f":{primary.port}/", both) + "?target_session_attrs=read-write"


def catch_up_and_stop(primary, standby):
    [(written,)] = primary.sql("SELECT pg_current_wal_flush_lsn()")
    until(lambda: primary.sql(f"SELECT 1 FROM pg_stat_replication WHERE flush_lsn >= '{written}'"))
    standby.stop(signal.SIGINT)


def fail_over(primary, standby):
    primary.stop()
    if standby.process.poll() is not None:
        standby.start()
    standby.promote()


@pytest.mark.parametrize("ending", ["pg_terminate_backend", "pg_cancel_backend"])
def test_a_write_whose_wait_is_ended_still_waits_for_the_standby(
    stores, own_postgres, standby, ending
):
    store, append = stores(either(own_postgres, standby)).store, first_append("one")
    store.set_token("revoked", b"{}")
    own_postgres.replicate_synchronously()
    standby.stop()
    with ThreadPoolExecutor(2) as threads:
        writes = [
            threads.submit(store.append, [append]),
            threads.submit(store.set_token, "revoked", None),
        ]
        until(lambda: len(own_postgres.sql(WAITING)) == 2)
        ended = set(own_postgres.sql(WAITING))
        own_postgres.sql(f"SELECT {ending}(pid) FROM ({WAITING}) AS waiting")

        def both_wait_again():
            assert not any(write.done() for write in writes)
            return len(set(own_postgres.sql(WAITING)) - ended) == 2

        until(both_wait_again)
        standby.start()
        assert [write.result(DEADLINE) for write in writes] == [[True], None]
    fail_over(own_postgres, standby)
    assert store.events(append.key, 0, 10) == [EVENT]
    assert store.token("revoked") is None


@pytest.mark.parametrize("pooled", [False, True])
def test_no_backend_is_left_behind_while_the_standby_is_away(
    stores, own_postgres, standby, impatient, pooled
):
    with PgBouncer(own_postgres.url) as pooler:
        url = pooler.before(own_postgres.url) if pooled else own_postgres.url
        opened = stores(url)
        own_postgres.replicate_synchronously()
        standby.stop()
        with pytest.raises(StoreDown, match="synchronous standby") as caught:
            opened.store.append([first_append("one")])
        assert caught.value.maybe_written
        for host in (opened, stores(url)):
            for number in range(10):
                with pytest.raises(StoreDown, match="synchronous standby") as caught:
                    host.store.append([first_append(f"s{number}")])
                assert not caught.value.maybe_written
            host.leases.renew("host", 30, b"{}")
            assert [member.status for member in host.leases.members()] == ["alive"]
            host.leases.leave("host")
        assert len(own_postgres.sql(WAITING)) == 1
        assert opened.store.head(first_append("one").key) == Head()
        standby.start()
        until(lambda: not own_postgres.sql(WAITING))
        assert opened.store.append([first_append("one"), first_append("two")]) == [True, True]


def paying(world):
    async def agent(turn):
        if turn.text == "pay":
            await turn.approve("Pay?")
            await turn.effect("pay", world.write, turn.session_id)
            await world.wait(turn.session_id)
        return turn.text

    return agent


async def about_to_pay(session):
    await session.send("pay", input_id="payment")
    await question(session)


async def approve(session):
    await session.approve((await question(session)).id)


async def writable(runtime):
    async def takes_an_input():
        try:
            return (await runtime.session().send("Hello")).status != "rejected"
        except DependencyUnavailable:
            return False

    await eventually(takes_an_input)


async def test_a_failover_to_the_synchronous_standby_loses_nothing_and_asks_nothing(
    own_postgres, standby, world, impatient
):
    async with tenure.open(paying(world), store=either(own_postgres, standby)) as runtime:
        await asyncio.to_thread(own_postgres.replicate_synchronously)
        session, late = runtime.session("s"), runtime.session("late")
        await about_to_pay(session)
        await asyncio.to_thread(standby.stop, signal.SIGINT)
        with pytest.raises(DependencyUnavailable, match=r"synchronous standby.*not known"):
            await late.send("Hello", input_id="greeting")
        await asyncio.to_thread(fail_over, own_postgres, standby)
        await writable(runtime)
        assert await output_of(late, "Hello", input_id="greeting") == "Hello"
        world.open_all()
        await approve(session)
        assert await output(session, "payment") == "pay"
        assert world.lines() == ["s"]
        assert await payloads(session, "session.truncated") == []


@pytest.mark.parametrize("pooled", [False, True])
async def test_a_failover_to_a_stale_copy_is_a_truncation(own_postgres, standby, world, pooled):
    """One payer is in mid-turn, one has finished and left memory, and a third lost a whole turn."""
    with FaultProxy(own_postgres.url) as proxy, PgBouncer(proxy.url) as pooler:
        url = pooler.before(proxy.url) if pooled else proxy.url
        async with tenure.open(paying(world), store=url, idle_timeout=0.1) as runtime:
            running, finished, idle, untouched = map(runtime.session, "abcd")
            payers = running, finished
            await asyncio.gather(*map(about_to_pay, payers), output_of(idle), output_of(untouched))
            await asyncio.to_thread(catch_up_and_stop, own_postgres, standby)

            world.open(finished.id)
            await asyncio.gather(*map(approve, payers), output_of(idle))
            await asyncio.gather(world.reached(running.id), output(finished, "payment"))
            await leaves_memory(runtime, finished)
            seen = {each: (await each.snapshot()).last_seq for each in (*payers, idle)}
            await asyncio.to_thread(fail_over, own_postgres, standby)
            proxy.redirect(standby.url)
            await writable(runtime)

            for session, seq in seen.items():
                [lost] = await logged(session, "session.truncated")
                assert lost["from"] <= seq <= lost["to"]
            assert await payloads(untouched, "session.truncated") == []
            world.open_all()
            for session in payers:
                await approve(session)
                await logged(session, "item.needs_confirmation")
                await session.resolve((await question(session)).id, "done")
                assert await output(session, "payment") == "pay"
            assert sorted(world.lines()) == ["a", "b"]


async def test_a_host_that_has_lost_only_a_probe_fences_the_sessions_of_other_hosts(
    own_postgres, standby, world
):
    url = either(own_postgres, standby)
    async with tenure.open(paying(world), store=url, home="first", probe_interval=3600) as first:
        session = first.session("s")
        await about_to_pay(session)
        await asyncio.to_thread(catch_up_and_stop, own_postgres, standby)
        [(copied,)] = own_postgres.sql(COMMITTED)
        async with tenure.open(
            paying(world), store=url, home="second", probe_interval=0.1
        ) as second:
            await eventually(lambda: own_postgres.sql(COMMITTED)[0][0] > copied + 1)
            await asyncio.to_thread(fail_over, own_postgres, standby)
            await writable(second)
            await logged(second.session("s"), "session.truncated")
        await approve(session)
        await logged(session, "item.needs_confirmation")
        assert world.lines() == []
