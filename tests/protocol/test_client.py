"""The Python client, while connections, transports and whole hosts come and go."""

import asyncio
import os
import signal
from contextlib import aclosing
from functools import wraps
from random import Random

import pytest
from opentelemetry import trace as otel

import tenure
from tenure.host.endpoint import find_endpoint
from tenure.protocol import trace
from tenure.protocol.client import client
from tenure.protocol.methods import METHODS
from tests.protocol.hosts import APP, certificates, sidecar
from tests.support.sessions import log, nodes, output, output_of, payloads, question
from tests.support.waiting import eventually, freeze


@pytest.fixture
async def host(home):
    async with sidecar(APP, home) as host:
        yield host


@pytest.fixture
async def remote(served, way):
    url, token = (f"unix:{served.socket}", None) if way == "unix" else (served.url, served.token)
    async with tenure.connect(url, token=token) as runtime:
        runtime.transport = "/transports/socket" if way == "unix" else "/transports/http"
        yield runtime


async def cut(served, remote):
    """Ends the client's connection from the host's side."""
    await remote.sessions()
    losses = remote.service.client.losses
    await served.runtime.kill(remote.transport)
    await eventually(lambda: remote.service.client.losses > losses)


class Reading:
    """Joins a stream's deltas as they come."""

    def __init__(self, news):
        self.text, self.deltas = "", []
        self.task = asyncio.create_task(self._read(news))

    async def _read(self, news):
        async with aclosing(news):
            async for each in news:
                if isinstance(each, tenure.Delta):
                    self.deltas.append(each)
                    self.text = each.apply(self.text)
                elif getattr(each, "type", None) == "turn.ended":
                    return


async def test_a_listener_dropped_at_random_through_1000_events_and_a_restart_gets_the_log(host):
    random, heard = Random(10), []
    async with tenure.connect(home=host.home) as runtime:
        session = runtime.session("s", agent="count")
        await session.send(1000, input_id="m")
        async with aclosing(session.events(follow=True)) as events:
            async for event in events:
                heard.append(event)
                if event.type == "turn.ended":
                    break
                if event.seq == 300:
                    await host.crash_and_restart()
                elif random.random() < 0.02:
                    await runtime.kill("/transports/http")
        assert len(heard) > 1000 and runtime.service.client.losses > 10
        assert heard == (await log(session))[: len(heard)]


@pytest.mark.parametrize("how", ["stream", "watch"])
async def test_text_is_whole_and_told_once_whenever_the_client_reconnects(
    served, remote, world, how
):
    session = remote.session("s", agent="talk")
    await session.send(str(world.folder), input_id="m")
    reading = Reading(session.stream("m") if how == "stream" else session.watch())
    await world.reached("start")
    await cut(served, remote)
    world.open("start")
    await eventually(lambda: reading.text)
    await cut(served, remote)
    world.open("middle")
    await session.approve((await question(session)).id)
    await world.reached("end")
    await cut(served, remote)
    await eventually(served.host.system.hub.followed)
    await remote.sessions()
    world.open("end")
    await reading.task
    assert "".join(reading.deltas) == await output(session, "m") == "One 😀 two three."


async def test_text_that_a_restarted_turn_tells_otherwise_is_taken_back(host, world):
    async with tenure.connect(home=host.home) as runtime:
        session = runtime.session("s", agent="fickle")
        await session.send(str(world.folder), input_id="m")
        reading = Reading(session.stream("m"))
        await eventually(lambda: reading.text)
        await host.crash_and_restart()
        await eventually(lambda: reading.text.endswith("six"))
        world.open()
        await reading.task
    assert reading.text == "The answer is six"
    assert [(d, d.discard) for d in reading.deltas[1:]] == [("six", len("forty-two, I think"))]


async def test_calls_in_flight_through_many_lost_connections_each_act_once(served, remote):
    sessions = [remote.session(f"s{n}") for n in range(10)]

    async def chatter(session):
        return [await output_of(session, n) for n in range(20)]

    work = asyncio.gather(*map(chatter, sessions))
    while not work.done():
        await cut(served, remote)
    assert await work == [list(range(20))] * 10
    for session in sessions:
        assert len(await payloads(session, "session.input.admitted")) == 20


def lose_answer(monkeypatch, method):
    """The next such call takes effect, and is never answered. The list fills when it has."""
    serve, served = method.serve, []

    @wraps(serve)
    async def unanswered(call, **arguments):
        monkeypatch.setattr(method, "serve", serve)
        served.append(await serve(call, **arguments))
        await asyncio.Event().wait()

    monkeypatch.setattr(method, "serve", unanswered)
    return served


@pytest.mark.parametrize("made_again", [False, True])
async def test_a_delete_whose_answer_was_lost_spares_a_newer_session(
    served, remote, monkeypatch, made_again
):
    session = served.runtime.session("s")
    await session.create()
    acted = lose_answer(monkeypatch, METHODS["session.delete"])
    deleting = asyncio.create_task(remote.session("s").delete())
    await eventually(lambda: acted)
    if made_again:
        await session.send("acknowledged", input_id="m")
    await cut(served, remote)
    if made_again:
        with pytest.raises(tenure.DependencyUnavailable, match="not known whether"):
            await deleting
        assert await output(session, "m") == "acknowledged"
    else:
        await deleting


async def test_a_resent_change_that_is_turned_away_is_never_called_refused(
    served, remote, monkeypatch
):
    @wraps(METHODS["session.topUp"].serve)
    async def busy(call, **arguments):
        raise tenure.RateLimited("Too fast.")

    await remote.session("s", budget={"usd": 1}).create()
    acted = lose_answer(monkeypatch, METHODS["session.topUp"])
    topping_up = asyncio.create_task(remote.session("s").top_up(usd=5))
    await eventually(lambda: acted)
    monkeypatch.setattr(METHODS["session.topUp"], "serve", busy)
    await cut(served, remote)
    with pytest.raises(tenure.DependencyUnavailable, match="not known whether"):
        await topping_up


@pytest.mark.parametrize("path", ["/", "/transports", "own"])
async def test_a_kill_that_cuts_off_its_own_answer_kills_once(remote, path):
    path = remote.transport if path == "own" else path
    await remote.kill(path)
    assert [node.restarts for node in nodes(await remote.tree()) if node.path == path] == [1]


async def test_a_reader_that_lags_costs_bounded_memory_and_misses_nothing(remote, monkeypatch):
    monkeypatch.setattr(client, "_UNREAD_MAX", 10)
    session = remote.session("s", agent="count")
    await session.create()
    async with aclosing(session.events(follow=True)) as events:
        heard = [await anext(events)]
        await output_of(session, 60)
        await eventually(lambda: not remote.service.client._open)
        whole = await log(session)
        while len(heard) < len(whole):
            heard.append(await anext(events))
    assert heard == whole


async def test_a_call_that_a_vanished_host_may_have_heard_is_never_called_rejected(host):
    async with tenure.connect(home=host.home, reconnect_timeout=0.2) as runtime:
        session = runtime.session("s")
        await freeze(host.process.pid)
        sending = asyncio.create_task(session.send("hello", input_id="m"))
        await asyncio.sleep(0)
        host.kill()
        with pytest.raises(tenure.DependencyUnavailable, match="not known whether"):
            await sending
        await host.start()
        await session.send("hello", input_id="m")
        assert await output(session, "m") == "hello"


async def test_callers_are_answered_while_an_agent_blocks_its_loop(host, world):
    async with tenure.connect(home=host.home) as runtime:
        session = runtime.session("s", agent="block")
        await session.send(str(world.folder), input_id="m")
        await world.reached()
        assert (await runtime.session("other").send("hi")).status == "admitted"
        assert "/transports/http" in [node.path for node in nodes(await runtime.tree())]
        assert (await session.snapshot()).state == "RUNNING"
        assert await session.interrupt()
        world.open()
        assert (await session.result("m")).outcome == "cancelled"


async def test_a_spawned_child_that_dies_comes_back_and_leaves_with_its_parent(home, world):
    async with tenure.spawn(APP, home=home) as runtime:
        session = runtime.session("s", agent="pay")
        await session.send(str(world.folder), input_id="m")
        result = asyncio.create_task(output(session, "m"))
        await world.reached()
        os.kill(find_endpoint(home).pid, signal.SIGKILL)
        await session.resolve((await question(session)).id, "done", "paid by hand")
        assert (await result, world.lines()) == ("paid by hand", ["charged"])
        await runtime.kill("/transports/stdio")
        assert await output_of(runtime.session("next"), "still here") == "still here"
        pid = find_endpoint(home).pid
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    assert not (home / "endpoint.json").exists()


async def test_a_spawned_child_comes_back_with_no_caller_asking_and_imports_as_its_parent_does(
    home, world, tmp_path, monkeypatch
):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/beside_the_script.py").write_text("from tests.protocol.app import fickle")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    async with tenure.spawn("beside_the_script:fickle", home=home) as runtime:
        await runtime.session("s").send(str(world.folder))
        await world.reached()
        os.kill(find_endpoint(home).pid, signal.SIGKILL)
        await world.reached(times=2)


async def test_spawn_raises_what_kept_the_child_from_starting(served):
    with pytest.raises(tenure.CannotStart, match="no module 'nowhere'"):
        await tenure.spawn("nowhere:agent").__aenter__()
    with pytest.raises(tenure.Conflict, match=f"pid {os.getpid()}.*sidecar.*PostgreSQL"):
        await tenure.spawn(APP, home=served.home).__aenter__()


async def test_a_content_past_the_frame_limit_is_refused_with_the_settings_name(remote):
    with pytest.raises(tenure.InvalidArgument, match="frame_max_bytes"):
        await remote.session("s").send("x" * 2**20)
    assert await remote.sessions() == []


async def test_an_endpoint_file_that_a_crash_left_is_not_believed(host):
    assert (host.home / "endpoint.json").stat().st_mode & 0o777 == 0o600
    host.kill()
    with pytest.raises(tenure.DependencyUnavailable, match="tenure serve"):
        await tenure.connect(home=host.home).__aenter__()


async def test_a_certificate_is_trusted_only_by_its_authority_or_through_the_home(serve, tmp_path):
    tls, ca = certificates(tmp_path)
    served = await serve(socket=None, **tls)
    with pytest.raises(tenure.InvalidArgument, match="not trusted"):
        await tenure.connect(served.url, token=served.token).__aenter__()
    for way in {"url": served.url, "token": served.token, "ca": ca}, {"home": served.home}:
        async with tenure.connect(**way) as runtime:
            assert await runtime.sessions() == []


async def test_the_callers_span_reaches_the_host(served, remote, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "tenure.observability.monitor.callers_trace_id",
        lambda: seen.append(trace.traceparent.get()),
    )
    span = otel.NonRecordingSpan(otel.SpanContext(0xABC, 0xDEF, False, otel.TraceFlags(1)))
    with otel.use_span(span):
        await remote.session("s").create()
    await remote.session("t").create()
    assert seen == [f"00-{0xABC:032x}-{0xDEF:016x}-01", None]
