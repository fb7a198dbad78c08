"""Databases that are set up otherwise than by default."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import psycopg
import pytest

import tenure
from tenure.kernel.errors import InternalError
from tenure.kernel.events import SessionKey
from tenure.ports.store import Append, Head, StoredEvent, StoreDown
from tests.support.servers import sql
from tests.support.sessions import output_of
from tests.support.waiting import DEADLINE, until

KEY = SessionKey("acme", "one")
FIRST = Append(KEY, "batch", Head(), Head(1, 1, "host"), [StoredEvent(1, "note", b"{}", 0)])


async def echo(turn):
    return await turn.step("upper", str.upper, turn.text)


@pytest.fixture(params=["repeatable read", "serializable"])
def strict(request, postgres_url):
    name = postgres_url.rpartition("/")[2]
    sql(
        postgres_url, f"ALTER DATABASE {name} SET default_transaction_isolation = '{request.param}'"
    )
    return request.param


@pytest.mark.parametrize("way", ["postgres_url", "pgbouncer_url"])
async def test_two_hosts_share_sessions_under_any_default_isolation(request, strict, way):
    url = request.getfixturevalue(way)
    async with (
        tenure.open(echo, store=url, home="a") as one,
        tenure.open(echo, store=url, home="b") as two,
    ):
        sql(
            url,
            """CREATE TABLE seen (level text);
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                INSERT INTO seen VALUES (current_setting('transaction_isolation')); RETURN NULL;
            END $$;
            CREATE TRIGGER note AFTER UPDATE ON tenure.heads EXECUTE FUNCTION note()""",
        )
        sessions = [(one, two)[n % 2].session(f"s{n % 7}") for n in range(28)]
        assert await asyncio.gather(*map(output_of, sessions)) == ["GO"] * 28
    assert sql(url, "SELECT DISTINCT level FROM seen") == [("read committed",)]
    assert sql(url, "SHOW transaction_isolation") == [(strict,)]


def test_errors_and_messages_are_as_usual_under_another_default_isolation(
    stores, postgres_url, strict
):
    opened, heard = stores(postgres_url), SimpleQueue()
    with pytest.raises(InternalError, match="duplicate key"):
        opened.store.append([FIRST._replace(events=FIRST.events * 2)])
    assert opened.store.append([FIRST]) == [True]
    opened.bus.listen("host", heard.put)
    opened.bus.send("host", bytes(9 << 20))
    assert heard.get(timeout=DEADLINE) == bytes(9 << 20)

    blocked = "FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'"
    with ThreadPoolExecutor(1) as thread, psycopg.connect(postgres_url) as client:
        client.execute("LOCK tenure.events")
        read = thread.submit(opened.store.events, KEY, 0, 10)

        def fails_when_its_backends_end():
            sql(postgres_url, f"SELECT pg_terminate_backend(pid) {blocked}")
            return read.done()

        until(fails_when_its_backends_end)
        assert isinstance(read.exception(), StoreDown)
    assert opened.store.events(KEY, 0, 10) == FIRST.events


async def test_every_table_can_be_published(postgres_url):
    async with tenure.open(echo, store=postgres_url) as runtime:
        sql(postgres_url, "CREATE PUBLICATION everything FOR ALL TABLES")
        session = runtime.session("s")
        assert await output_of(session) == "GO"
        await session.delete()
        assert await runtime.sessions() == []
    tables = sql(postgres_url, "SELECT tablename FROM pg_publication_tables")
    assert ("damaged_events",) in tables
    for (table,) in tables:
        sql(postgres_url, f"DELETE FROM tenure.{table}")
