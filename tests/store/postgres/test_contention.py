"""A write that is slow or waits for a lock holds up its own session, and no other."""

import asyncio
import os

import psycopg
import pytest

import tenure
from tenure.kernel.errors import DependencyUnavailable
from tests.support.servers import sql
from tests.support.sessions import output, output_of, payloads
from tests.support.waiting import eventually

WAITING = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND "
SLEEPING, BLOCKED = WAITING + "wait_event = 'PgSleep'", WAITING + "wait_event_type = 'Lock'"


@pytest.fixture(autouse=True)
def callers_wait_briefly(monkeypatch):
    monkeypatch.setattr("tenure.actors.journal_writer._STALLED_SECONDS", 0.5)


def agent_in(world, size=1):
    async def agent(turn):
        if turn.text == "slow":
            await world.wait()
            await turn.step("fetch", lambda: os.urandom(size).hex())
        return turn.text

    return agent


async def others_go_on(runtime):
    sessions = [runtime.session() for _ in range(20)]
    assert await asyncio.gather(*map(output_of, sessions)) == ["go"] * 20


def slow_down(url, *tables):
    """Until the table `fast` has a row, each write for the session `slow` takes ten minutes."""
    sql(
        url,
        """CREATE TABLE fast ();
        CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            FOR i IN 1 .. 12000 LOOP
                EXIT WHEN EXISTS (SELECT FROM fast);
                PERFORM pg_sleep(0.05);
            END LOOP;
            RETURN NULL;
        END $$""",
    )
    for table in tables:
        when = "FOR EACH ROW WHEN (NEW.session = 'slow') EXECUTE FUNCTION dawdle()"
        sql(url, f"CREATE TRIGGER dawdle AFTER INSERT ON tenure.{table} {when}")


@pytest.mark.parametrize("table", ["heads", "sessions", "records"])
async def test_a_locked_row_stops_only_its_session(postgres_url, world, table):
    async with tenure.open(agent_in(world), store=postgres_url) as runtime:
        session = runtime.session("locked")
        await session.send("slow", input_id="first")
        await world.reached()
        with psycopg.connect(postgres_url) as client:
            client.execute(f"SELECT FROM tenure.{table} WHERE session = 'locked' FOR UPDATE")
            world.open()
            await others_go_on(runtime)
            await eventually(lambda: sql(postgres_url, BLOCKED))
            with pytest.raises(DependencyUnavailable, match="lock timeout"):
                await session.interrupt()
            await others_go_on(runtime)
        assert await output(session, "first") == "slow"


@pytest.mark.parametrize("table", ["watermarks", "hosts"])
async def test_a_lock_on_a_hosts_own_rows_stops_and_moves_no_session(postgres_url, world, table):
    async def agent(turn):
        if turn.text == "slow":
            await turn.effect("pay", world.wait)
        return turn.text

    expiry = "SELECT min(expires_at) FROM tenure.members_v2"
    settings = {"store": postgres_url, "lease_ttl": 12}
    async with (
        tenure.open(agent, home="a", **settings) as one,
        tenure.open(agent, home="b", **settings) as two,
    ):
        await one.session("s").send("slow", input_id="first")
        await world.reached()
        with psycopg.connect(postgres_url) as client:
            client.execute(f"SELECT FROM tenure.{table} FOR UPDATE")
            [(latest,)] = sql(postgres_url, expiry.replace("min", "max"))
            await eventually(lambda: sql(postgres_url, expiry)[0][0] > latest)
            await others_go_on(one)
            world.open()
            assert await output(two.session("s"), "first") == "slow"
        assert await payloads(one.session("s"), "turn.resumed") == []


def test_a_commit_reads_no_more_while_a_transaction_stays_open(postgres_url, stores):
    """A backup keeps one open, and the server can then clear away no row's old versions."""
    store = stores(postgres_url).store

    def pages_that_a_commit_reads():
        [(id, count)] = sql(postgres_url, "SELECT id, count FROM tenure.watermarks")
        commit = f"SELECT tenure.begin_commit('{id}', {count + 1}, '{{{id}}}', '{{{count}}}')"
        with psycopg.connect(postgres_url) as client, client.transaction(force_rollback=True):
            client.execute(commit)  # The first call also reads the catalog.
            [[[explained]]] = client.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {commit}")
        return explained["Plan"]["Shared Hit Blocks"]

    store.probe()
    with psycopg.connect(postgres_url) as backup:
        backup.execute("SELECT txid_current()")
        before = pages_that_a_commit_reads()
        for _ in range(2000):
            store.probe()
        assert pages_that_a_commit_reads() < before + 20


@pytest.mark.parametrize("size", [1, 100_000])
@pytest.mark.parametrize("limit", ["the server's", "Tenure's"])
async def test_a_write_that_times_out_stops_only_its_session_and_leaves_no_backend(
    postgres_url, world, request, size, limit
):
    url = postgres_url
    if limit == "Tenure's":
        request.getfixturevalue("impatient")
    async with tenure.open(agent_in(world), store=url):
        pass
    if limit == "the server's":
        url += "?options=-cstatement_timeout%3D1000"
    async with tenure.open(agent_in(world, size), store=url) as runtime:
        session = runtime.session("slow")
        await session.send("slow", input_id="first")
        await world.reached()
        slow_down(postgres_url, "events", "blobs")
        world.open()
        await eventually(lambda: sql(postgres_url, SLEEPING))
        await others_go_on(runtime)
        with pytest.raises(DependencyUnavailable, match="did not finish a statement"):
            await session.interrupt()
        await others_go_on(runtime)
        await eventually(lambda: len(sql(postgres_url, SLEEPING)) <= 1)
        sql(postgres_url, "INSERT INTO fast DEFAULT VALUES")
        assert await output(session, "first") == "slow"


@pytest.mark.parametrize("size", [1, 100_000])
async def test_others_do_not_wait_for_a_write_that_is_under_way(
    postgres_url, world, monkeypatch, size
):
    """A large one goes alone from the start, and need not first be found slow."""
    monkeypatch.setattr("tenure.adapters.postgres.database.STATEMENT_TIMEOUT", 600.0)
    if size > 1:
        monkeypatch.setattr("tenure.actors.journal_writer._SLOW_SECONDS", 600.0)
    async with tenure.open(agent_in(world, size), store=postgres_url) as runtime:
        session = runtime.session("slow")
        await session.send("slow", input_id="first")
        await world.reached()
        slow_down(postgres_url, "blobs" if size > 1 else "events")
        world.open()
        await eventually(lambda: sql(postgres_url, SLEEPING))
        await others_go_on(runtime)
        sql(postgres_url, "INSERT INTO fast DEFAULT VALUES")
        assert await output(session, "first") == "slow"
