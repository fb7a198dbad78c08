import asyncio
import json
from contextlib import asynccontextmanager
from urllib.parse import quote

import httpx
import pytest
import uvicorn
from fastapi import FastAPI

import tenure
from tenure.host.endpoint import find_endpoint
from tests.protocol.app import AGENTS
from tests.protocol.hosts import configured_token
from tests.protocol.wire import bearer
from tests.support.sessions import log, output, output_of
from tests.support.waiting import eventually

MESSAGES, EVENTS = "/api/v1/sessions/s/messages", "/api/v1/sessions/s/events"


@pytest.fixture
def http(served):
    return served.http(served.token)


async def server_sent(response):
    fields = {}
    async for line in response.aiter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = json.loads(value) if name == "data" else value
        else:
            yield fields
            fields = {}


async def test_the_plain_probes_need_no_token(served):
    for path in "/healthz", "/readyz":
        assert (await served.http(None).get(path)).status_code == 200


async def test_a_message_posted_twice_with_one_key_runs_once(served, http):
    key = {"Idempotency-Key": "clé-1".encode()}
    first, again = [await http.post(MESSAGES, json={"content": "hi"}, headers=key) for _ in "12"]
    assert (first.status_code, first.json()["status"]) == (202, "admitted")
    assert (again.status_code, again.json()["duplicate"]) == (202, True)
    assert await output(served.runtime.session("s"), "clé-1") == "hi"
    other = await http.post(MESSAGES, json={"content": "else"}, headers=key)
    assert (other.status_code, other.json()["status"]) == (409, "rejected")


async def test_a_full_queue_answers_429_and_says_when_to_come_back(serve):
    served = await serve(queue_max=1)
    http, body = served.http(served.token), {"content": "?", "agent": "ask"}
    answers = [await http.post(MESSAGES, json=body) for _ in range(3)]
    assert [answer.status_code for answer in answers] == [202, 202, 429]
    assert int(answers[2].headers["Retry-After"]) >= 1
    assert answers[2].json()["code"] == "RATE_LIMITED"


@pytest.mark.parametrize("id", ["a/b", "a b?c#d%2F", "é😀", "x/messages", "two\nlines", "\0"])
async def test_any_session_id_can_be_named_in_a_path(served, http, id):
    path = f"/api/v1/sessions/{quote(id, safe='')}"
    assert (await http.post(f"{path}/messages", json={"content": 1})).status_code == 202
    assert [session.id for session in await served.runtime.sessions()] == [id]
    assert "session.created" in (await http.get(f"{path}/events?follow=false")).text


async def test_bad_requests_get_their_status_and_store_nothing(served, http):
    bodies = {
        b"": 400,
        b"hello": 400,
        b'"hello"': 400,
        b"{}": 400,
        b'{"content": 1, "policy": "soon"}': 400,
        b'{"content": 1, "sessionId": "other"}': 400,
        b'{"content": "%b"}' % (b"x" * 2**20): 413,
    }
    for body, status in bodies.items():
        response = await http.post(MESSAGES, content=body)
        assert response.status_code == status, body[:40]
        assert response.json()["error"]["data"]["suggestion"]
    for path, status in {
        f"{EVENTS}?after=-1": 400,
        f"{EVENTS}?after=5": 409,
        MESSAGES: 405,
    }.items():
        assert (await http.get(path)).status_code == status
    assert await served.runtime.sessions() == []


async def test_an_error_carries_the_callers_trace_id(http):
    header = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    response = await http.post(MESSAGES, content=b"?", headers=header)
    assert response.json()["error"]["data"]["traceId"] == "ab" * 16


async def test_an_event_stream_resumes_after_last_event_id_and_goes_on_live(served, http):
    session = served.runtime.session("s")
    await output_of(session, "before")
    async with http.stream("GET", f"{EVENTS}?after=1", headers={"Last-Event-ID": "3"}) as response:
        assert response.headers["Content-Type"].startswith("text/event-stream")
        await output_of(session, "line\n\ndata: not a field")
        heard = server_sent(response)
        for event in (await log(session))[3:]:
            fields = await anext(heard)
            assert (fields["id"], fields["data"]["payload"]) == (str(event.seq), event.payload)
    await eventually(lambda: not served.host.system.hub.followed())


async def test_a_live_event_stream_has_deltas_and_they_have_no_id(served, http, world):
    world.open("start")
    await served.runtime.session("s", agent="talk").send(str(world.folder))
    async with http.stream("GET", f"{EVENTS}?live=true") as response:
        delta = await anext(f async for f in server_sent(response) if f.get("event") == "delta")
    assert (delta["data"]["text"], "id" in delta) == ("One 😀 ", False)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"listen": "0.0.0.0:0", "tls_proxy": True}, "no tokens"),
        ({"listen": "0.0.0.0:0", "tokens": configured_token()[1]}, "without TLS"),
        ({"listen": "localhost"}, "no port"),
        ({"listen": "0", "tls_cert": "missing.pem"}, "tls_cert"),
        ({"listen": "0", "tokens": "tnr_the-token-itself"}, "Entry 1"),
        ({"socket": "x" * 200}, "socket"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_host_that_would_be_exposed_or_cannot_bind_refuses_to_start(home, settings, named):
    with pytest.raises(tenure.CannotStart, match=named) as refusal:
        await tenure.open(AGENTS, home=home, **settings).__aenter__()
    assert "the-token-itself" not in str(refusal.value)
    async with tenure.open(AGENTS, home=home):
        assert find_endpoint(home) is None


async def test_a_port_or_socket_in_use_is_not_taken_over(served, tmp_path):
    (notes := served.socket.with_name("notes")).write_text("mine")
    port = served.url.removeprefix("http://")
    for settings in {"listen": port}, {"socket": served.socket}, {"socket": notes}:
        with pytest.raises(tenure.CannotStart, match="in use"):
            await tenure.open(AGENTS, home=tmp_path / "second", **settings).__aenter__()
    assert notes.read_text() == "mine"
    assert served.socket.stat().st_mode & 0o777 == 0o600
    await served.wire("unix")


@pytest.fixture
async def mounted(home):
    """A user's FastAPI application, on the user's own uvicorn."""

    @asynccontextmanager
    async def lifespan(app):
        async with tenure.open(AGENTS, home=home) as app.state.runtime:
            yield

    def authorize(request):
        user = {"Bearer of-ann": "ann", "Bearer of-bob": "bob"}.get(
            request.headers.get("authorization")
        )
        return user and tenure.Grant(tenant=user, name=user)

    app = FastAPI(lifespan=lifespan)
    app.mount("/agents", tenure.routes(lambda: app.state.runtime, authorize=authorize))
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None))
    serving = asyncio.create_task(server.serve())
    await eventually(lambda: server.started)
    yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}/agents"
    server.should_exit = True
    await serving


async def test_the_routes_mount_in_a_users_app_behind_its_own_authorisation(mounted):
    async with httpx.AsyncClient(base_url=mounted, trust_env=False) as http:
        assert (await http.post(MESSAGES, json={"content": "hi"})).status_code == 401
        headers = bearer("of-ann") | {"Idempotency-Key": "m"}
        assert (await http.post(MESSAGES, json={"content": "hi"}, headers=headers)).is_success
        foreign = headers | {"Origin": "https://elsewhere.test"}
        assert (await http.get(EVENTS, headers=foreign)).status_code == 403
    async with tenure.connect(mounted, token="of-ann") as ann:
        assert await output(ann.session("s"), "m") == "hi"
    async with tenure.connect(mounted, token="of-bob") as bob:
        with pytest.raises(tenure.NotFound):
            await bob.session("s").snapshot()
    with pytest.raises(tenure.Unauthenticated):
        await tenure.connect(mounted, token="of-eve").__aenter__()
