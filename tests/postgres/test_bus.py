import os
import signal
from queue import SimpleQueue

import pytest

from tenure.testing.chaos.relay import Relay
from tests.support.servers import Redis, sql
from tests.support.waiting import DEADLINE, until

SENT = "SELECT coalesce(pg_sequence_last_value('tenure.messages_id_seq'), 0)"


@pytest.fixture(params=["postgres", "pgbouncer", "redis"])
def buses(request, stores):
    url = request.getfixturevalue(
        "pgbouncer_url" if request.param == "pgbouncer" else "postgres_url"
    )
    redis = request.getfixturevalue("redis_url") if request.param == "redis" else None
    return stores(url, redis=redis).bus, stores(url, redis=redis).bus


def listening(bus):
    host, heard = os.urandom(8).hex(), SimpleQueue()
    bus.listen(host, heard.put)
    return host, heard


def test_messages_of_any_size_reach_their_host_alone(buses):
    (_, at_a), (b, at_b) = map(listening, buses)
    messages = [b"", b"\0", os.urandom(9 << 20), *(b"%d" % n for n in range(600))]
    for message in messages:
        buses[0].send(b, message)
    buses[0].send("nobody", b"lost")
    assert {at_b.get(timeout=DEADLINE) for _ in messages} == set(messages)
    assert at_a.empty()


def test_a_listener_that_raises_still_gets_the_next_message(buses):
    heard, host = SimpleQueue(), os.urandom(8).hex()
    buses[1].listen(host, lambda message: heard.put(int(message)))
    buses[0].send(host, b"not a number")
    buses[0].send(host, b"7")
    assert heard.get(timeout=DEADLINE) == 7


def test_postgres_carries_the_messages_only_while_redis_is_away(stores, postgres_url):
    with Redis() as redis:
        one, two = (stores(postgres_url, redis=redis.url).bus for _ in range(2))
        _, (host, heard) = listening(one), listening(two)

        def goes_by_redis():
            before = sql(postgres_url, SENT)
            one.send(host, b"hello")
            assert heard.get(timeout=DEADLINE) == b"hello"
            return sql(postgres_url, SENT) == before

        until(goes_by_redis)
        redis.stop()
        assert not goes_by_redis()
        redis.start()
        until(goes_by_redis)
        redis.process.send_signal(signal.SIGSTOP)
        assert not goes_by_redis()


def test_a_listener_goes_on_after_postgres_restarts(stores, own_postgres):
    bus = stores(own_postgres.url).bus
    host, heard = listening(bus)
    own_postgres.restart()
    bus.send(host, b"hello")
    assert heard.get(timeout=DEADLINE) == b"hello"


def test_postgres_carries_the_messages_for_a_host_that_alone_has_lost_redis(
    stores, postgres_url, redis_url
):
    """Redis has not seen the connection go, so it still counts that host as a subscriber."""
    with Relay(redis_url) as relay:
        one = stores(postgres_url, redis=redis_url).bus
        two = stores(postgres_url, redis=relay.url.partition("?")[0]).bus
        _, (host, heard) = listening(one), listening(two)

        def goes_by_redis():
            before = sql(postgres_url, SENT)
            one.send(host, b"hello")
            return sql(postgres_url, SENT) == before

        until(goes_by_redis)
        relay.go_silent()
        until(lambda: not goes_by_redis())
        one.send(host, b"through")
        assert b"through" in iter(lambda: heard.get(timeout=DEADLINE), None)
