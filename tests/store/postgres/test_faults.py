import contextlib
import os

import pytest

from tenure.kernel.errors import InternalError
from tenure.kernel.events import SessionKey
from tenure.ports.store import Append, Head, StoredEvent, StoreDown
from tenure.testing.chaos.proxy import FaultProxy
from tests.support.servers import sql
from tests.support.waiting import until

KEY = SessionKey("acme", "one")
EVENT = StoredEvent(1, "note", b"{}", 0)
FIRST = Append(KEY, "batch", Head(), Head(1, 1, "host"), [EVENT])


def takes(store, append):
    with contextlib.suppress(StoreDown):
        return store.append([append]) == [True]


def test_a_commit_whose_reply_is_lost_is_stored_once(stores, postgres_url):
    with FaultProxy(postgres_url) as proxy:
        store = stores(proxy.url).store
        proxy.drop_next_commit_reply()
        assert store.append([FIRST]) == [True]
        assert proxy.replies_dropped == 1
        assert store.events(KEY, 0, 10) == [EVENT]


def test_a_write_past_the_servers_limits_is_refused_and_not_taken_for_an_outage(
    stores, postgres_url, monkeypatch
):
    store = stores(postgres_url).store
    with pytest.raises(InternalError, match="index row"):
        store.append([FIRST._replace(key=SessionKey("acme", os.urandom(4096).hex()))])
    monkeypatch.setattr("tenure.adapters.postgres.database.STATEMENT_BYTES_MAX", 10_000)
    with pytest.raises(InternalError, match="in one statement"):
        store.append([FIRST._replace(events=[EVENT._replace(body=bytes(10_000))])])
    assert store.append([FIRST]) == [True]


def test_a_black_hole_is_noticed_and_healed(stores, postgres_url):
    with FaultProxy(postgres_url) as proxy:
        store = stores(proxy.url).store
        store.probe()
        proxy.go_silent()
        with pytest.raises(StoreDown) as caught:
            store.append([FIRST])
        assert caught.value.maybe_written
        proxy.heal()
        until(lambda: takes(store, FIRST))
        assert store.events(KEY, 0, 10) == [EVENT]


def test_the_first_call_after_a_restart_goes_through(stores, own_postgres):
    store = stores(own_postgres.url).store
    assert store.append([FIRST]) == [True]
    own_postgres.restart()
    assert store.events(KEY, 0, 10) == [EVENT]


def test_a_database_that_turns_read_only_refuses_writes_until_it_turns_back(stores, postgres_url):
    store, name = stores(postgres_url).store, postgres_url.rpartition("/")[2]
    admin = postgres_url + "?options=-cdefault_transaction_read_only%3Doff"
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    sql(admin, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    sql(admin, f"SELECT pg_terminate_backend(pid, 60000) {others}")
    with pytest.raises(StoreDown, match="read-only"):
        store.append([FIRST])
    assert store.head(KEY) == Head()
    sql(admin, f"ALTER DATABASE {name} RESET default_transaction_read_only")
    until(lambda: takes(store, FIRST))


def test_a_commit_waits_for_the_disk_even_where_the_default_is_not_to(stores, postgres_url):
    store = stores(postgres_url + "?options=-csynchronous_commit%3Doff").store
    sql(
        postgres_url,
        """CREATE TABLE seen (setting text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO seen VALUES (current_setting('synchronous_commit')); RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON tenure.heads INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION note()""",
    )
    store.append([FIRST])
    assert sql(postgres_url, "SELECT * FROM seen") == [("on",)]
