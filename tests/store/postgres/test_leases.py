import subprocess
import sys
from contextlib import suppress

import psycopg
import pytest

from tenure.adapters.postgres.connection import SQL
from tenure.kernel.events import SessionKey
from tenure.kernel.views import Summary
from tenure.ports.cluster import Member
from tenure.ports.store import FIRST_KEY, Append, Head, StoreDown
from tenure.testing.chaos.proxy import FaultProxy
from tests.support.servers import sql
from tests.support.waiting import until

KEY = SessionKey("acme", "one")
ACTIVE = Summary("RUNNING", "default", 1, 0, 0, 0.0, 0.0, False, True, None, {})
HOLDER = """
import contextlib, sys
from tenure.host.settings import load_settings
from tenure.host.storage.stores import open_stores
opened = open_stores(load_settings({"store": sys.argv[1]}), contextlib.ExitStack())
opened.leases.renew("a", 600, b"")
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(params=["postgres_url", "pgbouncer_url"])
def url(request):
    return request.getfixturevalue(request.param)


def status(opened, host="a"):
    return {member.host: member.status for member in opened.leases.members()}.get(host)


def own(opened, host):
    opened.store.append([Append(KEY, "batch", Head(), Head(1, 1, host), summary=ACTIVE)])


def test_a_host_is_alive_until_it_leaves(stores, url):
    a, b = stores(url), stores(url)
    a.leases.renew("a", 600, b"\0info")
    own(a, "a")
    assert b.leases.members() == [Member("a", "alive", b"\0info")]
    assert b.store.head(KEY).owner_is == "alive"
    assert b.store.unfinished("b", FIRST_KEY, 9) == []
    assert a.store.unfinished("a", FIRST_KEY, 9) == [KEY]
    a.leases.leave("a")
    assert status(b) == b.store.head(KEY).owner_is == "dead"
    assert b.store.unfinished("b", FIRST_KEY, 9) == [KEY]


def test_a_host_whose_lease_runs_out_is_silent_until_it_renews(stores, url):
    a, b = stores(url), stores(url)
    a.leases.renew("a", 0.05, b"")
    own(a, "a")
    until(lambda: status(b) == b.store.head(KEY).owner_is == "silent")
    assert b.store.unfinished("b", FIRST_KEY, 9) == [KEY]
    a.leases.renew("a", 600, b"")
    assert status(b) == "alive"


def test_a_host_renews_and_leaves_while_its_row_is_locked(stores, postgres_url):
    a, b = stores(postgres_url), stores(postgres_url)
    a.leases.renew("a", 0, b"old")
    with psycopg.connect(postgres_url) as client:
        client.execute("SELECT FROM tenure.hosts FOR UPDATE")
        a.leases.renew("a", 600, b"new")
        assert b.leases.members() == [Member("a", "alive", b"new")]
    a.leases.renew("a", 600, b"new")
    assert sql(postgres_url, "SELECT count(*) FROM tenure.hosts") == [(1,)]
    with psycopg.connect(postgres_url) as client:
        client.execute("SELECT FROM tenure.hosts FOR UPDATE")
        a.leases.leave("a")
        assert status(b) == "dead"
        assert sql(postgres_url, SQL["leases_held"]) == [(0,)]


def test_the_first_host_back_after_a_failover_waits_for_the_others(stores, own_postgres, standby):
    """It would take a session whose lost events only its owner knows of."""
    own_postgres.replicate_synchronously()
    a = stores(own_postgres.url)
    a.leases.renew("a", 0, b"")  # As if the failover took longer than a lease lasts.
    own(a, "a")
    # Unlike a server that restarts, a standby has been up for long when it takes over.
    until(lambda: standby.sql("SELECT 1 WHERE now() > pg_postmaster_start_time() + '5 s'"))
    own_postgres.stop()
    standby.promote()
    b = stores(standby.url)
    assert b.store.head(KEY).owner_is == "alive"
    assert b.store.unfinished("b", FIRST_KEY, 9) == []
    until(lambda: status(b) == "silent")
    assert b.store.unfinished("b", FIRST_KEY, 9) == [KEY]


def test_an_unknown_owner_is_silent(stores, postgres_url):
    opened = stores(postgres_url)
    own(opened, "stranger")
    assert opened.store.head(KEY).owner_is == "silent"


def test_a_killed_process_on_this_machine_is_dead(stores, url):
    command = [sys.executable, "-c", HOLDER, url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        b = stores(url)
        assert status(b) == "alive"
        holder.kill()
        until(lambda: status(b) == "dead")


def test_a_host_whose_connection_stays_away_is_silent_but_never_dead(stores, postgres_url):
    b = stores(postgres_url)
    with FaultProxy(postgres_url) as proxy:
        stores(proxy.url).leases.renew("a", 600, b"")
        proxy.go_silent()
        proxy.hang_up()
        until(lambda: status(b) != "alive")
        assert status(b) == "silent"
        proxy.heal()
        until(lambda: status(b) == "alive")


def test_a_host_comes_back_by_itself_after_the_server_restarts(stores, own_postgres):
    a, b = stores(own_postgres.url), stores(own_postgres.url)
    a.leases.renew("a", 600, b"")
    own_postgres.restart()
    connected = "SELECT 1 FROM tenure.hosts JOIN pg_stat_activity AS s ON s.pid = backend"
    seen = set()

    def back():
        with suppress(StoreDown):
            seen.add(status(b))
        return sql(own_postgres.url, connected)

    until(back)
    assert seen | {status(b)} == {"alive"}
