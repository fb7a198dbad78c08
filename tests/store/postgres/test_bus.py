"""The `Bus` port's contract, on every bus, and then what each does about its own faults."""

import os
import re
import signal
import socket
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
from redis import Redis as Client
from redis import ResponseError

from tenure.adapters.bus import FastPathBus
from tenure.adapters.ray.batching import MESSAGE_MAX, ShardSender
from tenure.bridge import LoopThread
from tenure.kernel.errors import CannotStart
from tenure.testing.chaos.proxy import FaultProxy
from tests.support.servers import PASSWORD, Redis, sql
from tests.support.waiting import DEADLINE, until

SENT = "SELECT coalesce(pg_sequence_last_value('tenure.messages_id_seq'), 0)"


@pytest.fixture(params=["postgres", "pgbouncer", "redis", "ray"])
def buses(request, stores):
    url = request.getfixturevalue(
        "pgbouncer_url" if request.param == "pgbouncer" else "postgres_url"
    )
    redis = request.getfixturevalue("redis_url") if request.param == "redis" else None
    pair = stores(url, redis=redis).bus, stores(url, redis=redis).bus
    return before_ray(request, *pair) if request.param == "ray" else pair


def before_ray(request, *fallbacks):
    """Ray's bus with a stand-in for the actor's handle. `tests/on_ray` has the real one."""
    thread, senders = LoopThread("ray"), {}
    request.addfinalizer(thread.close)

    async def remote(host, messages):
        buses[1].receive(messages)

    async def connect(host):
        return ShardSender(SimpleNamespace(deliver=SimpleNamespace(remote=remote)), host)

    def offer(host, message):
        if host == buses[1].host and host not in senders:
            senders[host] = thread.wait_for(connect(host))
        return host in senders and senders[host].put(message)

    buses = [FastPathBus(fallback, offer, MESSAGE_MAX) for fallback in fallbacks]
    return buses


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
    with FaultProxy(redis_url) as proxy:
        one = stores(postgres_url, redis=redis_url).bus
        two = stores(postgres_url, redis=proxy.url.partition("?")[0]).bus
        _, (host, heard) = listening(one), listening(two)

        def goes_by_redis():
            before = sql(postgres_url, SENT)
            one.send(host, b"hello")
            return sql(postgres_url, SENT) == before

        until(goes_by_redis)
        proxy.go_silent()
        until(lambda: not goes_by_redis())
        one.send(host, b"through")
        assert b"through" in iter(lambda: heard.get(timeout=DEADLINE), None)


RIGHTS = "~tenure:host:* &tenure:host:* +ping +set +exists +publish +subscribe".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def own_redis():
    with Redis() as server:
        yield server


def user_with(server, rights):
    """The URL of the user `app`, whose rights these now are."""
    with Client.from_url(server.url) as admin:
        rules = "resetkeys", "resetchannels", "-@all", *rights
        admin.execute_command("ACL SETUSER app on", f">{PASSWORD}", *rules)
    return server.url.replace("//:", "//app:")


@pytest.mark.parametrize("missing", RIGHTS)
def test_a_redis_user_that_lacks_a_right_is_refused_and_told_which_it_needs(
    stores, postgres_url, own_redis, missing
):
    url = user_with(own_redis, [right for right in RIGHTS if right != missing])
    with pytest.raises(CannotStart) as caught:
        stores(postgres_url, redis=url)
    assert " ".join(RIGHTS) in caught.value.suggestion
    assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize("fault", ["no keys", "no channels", "a replica"])
def test_a_redis_that_stops_serving_the_bus_fails_the_probe_and_is_logged_once(
    stores, postgres_url, own_redis, caplog, fault
):
    caplog.set_level("INFO", "tenure")
    bus = stores(postgres_url, redis=user_with(own_redis, RIGHTS)).bus
    host, heard = listening(bus)

    def logged():
        return re.findall(r"redis\.(up|down)", caplog.text)

    until(logged)
    with Client.from_url(own_redis.url) as admin, socket.socket() as absent:
        if fault == "a replica":
            absent.bind(("127.0.0.1", 0))
            admin.replicaof(*absent.getsockname())
        else:
            user_with(own_redis, [r for r in RIGHTS if r[0] != "~&"[fault == "no channels"]])
        until(lambda: "down" in logged())
        with pytest.raises(ResponseError):
            bus.probe()
        connections = admin.info()["total_connections_received"]
        until(lambda: admin.info()["total_connections_received"] > connections + 2)
        bus.send(host, b"hello")
        assert heard.get(timeout=DEADLINE) == b"hello"
        assert logged() == ["up", "down"]
        admin.replicaof("NO", "ONE")
    user_with(own_redis, RIGHTS)
    until(lambda: logged() == ["up", "down", "up"])
    bus.probe()
