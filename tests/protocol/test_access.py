"""Who gets what. The tables name every method and route, and a test fails if one is missing."""

import asyncio
import time
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

import tenure
from tenure.api.service import Caller
from tenure.host.server.server import public_routes
from tenure.ports.store import StoreDown
from tenure.protocol import rate_limit
from tenure.protocol.registry import METHODS
from tenure.protocol.server import authentication, tokens
from tenure.protocol.server import http as web_server
from tenure.protocol.server.authentication import Authenticator
from tenure.protocol.server.routes import Routes
from tenure.protocol.tenant_tree import tenant_at
from tests.protocol.hosts import configured_token
from tests.protocol.wire import code_of, over_websocket
from tests.support.sessions import log, nodes, output_of, question
from tests.support.waiting import DEADLINE, eventually

SECRET = "acme's own words"
WEAKER = {"reader": [], "client": ["reader"], "operator": ["reader", "client"]}
S = {"sessionId": "victim"}

CALLS = {
    "session.create": ("client", S),
    "session.sendMessage": ("client", S | {"content": "x"}),
    "session.steer": ("client", S | {"text": "x"}),
    "session.signal": ("client", S | {"name": "paid"}),
    "question.answer": ("client", S | {"id": None, "value": "x"}),
    "session.withdraw": ("client", S | {"inputId": "waiting"}),
    "session.interrupt": ("client", S),
    "session.pause": ("client", S),
    "session.resumeRun": ("client", S),
    "session.retry": ("client", S),
    "session.close": ("client", S),
    "session.update": ("client", S | {"title": "x"}),
    "session.rewind": ("client", S | {"afterTurn": 0}),
    "session.history": ("reader", S),
    "file.upload": ("client", S | {"data": "", "mediaType": "text/plain"}),
    "file.download": ("reader", S | {"id": "turn-1-0"}),
    "session.archive": ("client", S),
    "session.fork": ("client", S | {"newId": "copy"}),
    "approval.respond": ("client", S | {"id": None, "decision": "approve"}),
    "schedule.set": ("client", S | {"name": "n", "content": "x", "cron": "0 0 29 2 *"}),
    "schedule.remove": ("client", {"name": "n"}),
    "schedule.list": ("reader", {}),
    "session.delete": ("operator", S),
    "tenant.delete": ("operator", {"tenant": "acme"}),
    "session.fail": ("operator", S),
    "session.topUp": ("operator", S | {"amounts": {"usd": 1}}),
    "session.stack": ("operator", S),
    "effect.resolve": ("operator", S | {"id": None, "verdict": "fail"}),
    "supervision.kill": ("operator", {"path": "/sessions/acme/victim"}),
    "workers.reload": ("operator", {}),
    "diagnostics.get": ("operator", {}),
    "audit.changes": ("operator", {}),
    "diagnostics.smoke": ("operator", {}),
    "diagnostics.export": ("operator", {}),
    "session.result": ("reader", S | {"inputId": "asking"}),
    "session.stream": ("reader", S | {"inputId": "asking"}),
    "session.snapshot": ("reader", S),
    "session.attach": ("reader", S),
    "session.resume": ("reader", S),
    "session.events": ("reader", S),
    "session.forks": ("reader", S),
    "session.list": ("reader", {}),
    "session.count": ("reader", {}),
    "appVersion.list": ("reader", {}),
    "pending.list": ("reader", {}),
    "audit.list": ("reader", {}),
    "session.answerTo": ("reader", S | {"id": None}),
    "limits.list": ("reader", {}),
    "tenant.list": ("reader", {}),
    "tenant.totals": ("reader", {}),
    "supervision.tree": ("reader", {}),
}
OF_THE_CONNECTION = {"initialize", "cancel"}

ROUTES = {
    "POST /api/v1/sessions/victim/messages": "client",
    "POST /api/v1/sessions/victim/signals/{name}": "client",
    "GET /api/v1/sessions/victim/events?follow=false": "reader",
    "POST /api/v1/sessions/victim/files": "client",
    "GET /api/v1/sessions/victim/files/{file}": "reader",
    "GET /metrics": "reader",
    "GET /readyz?smoke=full": "operator",
    "GET /api/v1/diagnostics": "operator",
    "POST /api/v1/diagnostics/export": "operator",
}


@pytest.fixture
async def victim(served):
    """A session of tenant acme, with an open approval and a waiting input. Nothing may move it."""
    session = served.host.runtime(Caller("acme")).session("victim", agent="ask")
    await session.send(SECRET, input_id="asking")
    await session.send(SECRET, input_id="waiting")
    session.question = (await question(session)).id
    yield session
    assert {event.actor for event in await log(session)} <= {"local", "runtime", "agent"}
    assert [pending.id for pending in (await session.snapshot()).pending] == [session.question]


def params_for(method, victim):
    return {k: victim.question if v is None else v for k, v in CALLS[method][1].items()}


async def fetch(http, route):
    verb, path = route.split()
    return await http.request(verb, path, json={"content": "x"} if verb == "POST" else None)


def test_the_tables_name_every_method_and_route():
    public_routes()  # It imports the console, and so any method that the console declares.
    assert CALLS.keys() | OF_THE_CONNECTION == METHODS.keys()
    paths = {route.split()[1].partition("?")[0].replace("victim", "{id:path}") for route in ROUTES}
    served = Routes(None, Authenticator(None, None, [])).router.routes
    assert paths | {"/healthz", "/rpc"} == {route.path for route in served}


async def test_with_no_good_token_every_route_and_the_websocket_answer_401(served, victim):
    revoked = served.new_token(tenant="acme", role="operator")
    served.host.system.ports.store.set_token(tokens.digest_of(revoked), None)
    expired = served.new_token(tenant="acme", role="operator", expires_at=time.time() - 1)
    for token in None, "made-up", tokens.digest_of(served.token), revoked, expired:
        http = served.http(token)
        for route in ROUTES:
            response = await fetch(http, route)
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        with pytest.raises(InvalidStatus, match="401"):
            async with over_websocket(served.url, token):
                pass


@pytest.mark.parametrize("role", ["reader", "client"])
async def test_a_weaker_role_is_denied_every_method_and_route(served, victim, role):
    token = served.new_token(tenant="acme", role=role, all_tenants=True)
    wire, http = await served.wire(token=token), served.http(token)
    for method, (needed, _) in CALLS.items():
        if role in WEAKER[needed]:
            assert await wire.refusal(method, **params_for(method, victim)) == "PERMISSION_DENIED"
    for route, needed in ROUTES.items():
        if role in WEAKER[needed]:
            assert (await fetch(http, route)).status_code == 403, route


async def test_another_sessions_token_is_denied_every_method_and_route(served, victim):
    token = served.new_token(tenant="acme", role="operator", session="mine")
    wire, http = await served.wire(token=token), served.http(token)
    for method in CALLS:
        assert await wire.refusal(method, **params_for(method, victim)) == "PERMISSION_DENIED"
    for route in ROUTES:
        assert (await fetch(http, route)).status_code == 403, route
    assert await wire.refusal("session.create") == "PERMISSION_DENIED"
    assert await wire.refusal("session.fork", sessionId="mine", newId="b") == "PERMISSION_DENIED"
    assert await wire.refusal("session.sendMessage", sessionId="mine", content="x") is None


@pytest.mark.parametrize("method", CALLS)
async def test_to_another_tenant_a_session_is_just_as_if_it_did_not_exist(served, victim, method):
    async def answer(tenant, session_id):
        wire = await served.wire(token=served.new_token(tenant=tenant, role="operator"))
        params = params_for(method, victim) | {"requestId": "r"}
        params = {
            k: v.replace("victim", session_id) if type(v) is str else v for k, v in params.items()
        }
        answer = await wire.ask(method, **params)
        await wire.ask("cancel", id=0)
        assert wire.heard == []
        answer.get("error", {}).get("data", {}).pop("traceId", None)
        if method == "supervision.tree":
            answer["result"].pop("uptime")
        if method == "file.upload":
            answer["result"].pop("id")
        return str(answer).replace(session_id, "ID").replace(tenant, "TENANT")

    seen = await answer("rival", "victim")
    assert seen == await answer("stranger", "nobody")
    assert "acme" not in seen


async def test_another_tenant_gets_nothing_from_any_route(served, victim):
    http = served.http(served.new_token(tenant="rival", role="operator"))
    assert (await http.get("/api/v1/sessions/victim/events?follow=false")).text == ""
    for route in ROUTES:
        response = await fetch(http, route)
        expected = (404,) if "{file}" in route else (200, 201, 202) if "victim" in route else (403,)
        assert response.status_code in expected, route
        assert SECRET not in response.text
        as_acme = await fetch(http, f"{route}{'&' if '?' in route else '?'}tenant=acme")
        assert as_acme.status_code == 403


async def test_only_a_token_for_all_tenants_may_choose_one(served, victim):
    with pytest.raises(tenure.PermissionDenied):
        token = served.new_token(tenant="rival", role="operator")
        async with tenure.connect(served.url, token=token, tenant="acme"):
            pass
    async with tenure.connect(home=served.home, tenant="acme") as runtime:
        assert [session.id for session in await runtime.sessions()] == ["victim"]


@pytest.mark.parametrize("staff", [True, False])
async def test_a_call_cannot_name_a_tenant_that_its_token_is_not_for(served, victim, staff):
    token = served.new_token(tenant="rival", role="operator", staff=staff)
    wire = await served.wire(token=token)
    for method in CALLS:
        params = params_for(method, victim) | {"forTenant": "acme"}
        assert await wire.refusal(method, **params) == "PERMISSION_DENIED", method
    assert await wire.refusal("pending.list", forTenant=["acme"]) == "INVALID_ARGUMENT"
    assert await wire.refusal("pending.list", forTenant="rival") is None


async def test_a_call_for_another_tenant_is_logged_under_the_connections_user(served):
    async with tenure.connect(home=served.home, user="ann") as runtime:
        await runtime.tenant("acme").session("s").create()
    assert (await log(served.runtime.tenant("acme").session("s")))[0].actor == "owner:ann"


@pytest.mark.parametrize("limit", [None, 1])
async def test_a_tenant_sees_and_kills_only_its_own_branch(served, victim, limit):
    await output_of(served.host.runtime(Caller("acme")).session("x/sessions/rival/y"))
    token = served.new_token(tenant="rival", role="operator")
    async with tenure.connect(served.url, token=token) as runtime:
        await output_of(runtime.session("own"))
        tree = list(nodes(await runtime.tree(limit=limit)))
        assert [n.path for n in tree] == [
            "/",
            "/sessions",
            "/sessions/rival",
            "/sessions/rival/own",
        ]
        assert not any(node.hidden for node in tree)
        await runtime.kill("/sessions/rival/own")
        for path in "/", "/journal", "/sessions", "/sessions/acme/x/sessions/rival/y":
            with pytest.raises(tenure.PermissionDenied):
                await runtime.kill(path)


def test_a_path_on_another_host_belongs_to_the_first_tenant_that_it_names():
    assert tenant_at("/hosts/node/shard/sessions/acme/x/sessions/rival/y") == "acme"
    assert tenant_at("/hosts/a/journal") is tenant_at("/hosts/a/sessions") is None


async def test_events_name_the_token_whatever_its_holder_claims(served):
    token = served.new_token(name="billing")
    async with tenure.connect(served.url, token=token, user="the boss") as runtime:
        await runtime.session("s").create()
    assert (await log(served.runtime.session("s")))[0].actor == "billing"


async def test_revoking_a_token_closes_its_websocket_and_event_stream(served):
    token = served.new_token()
    wire = await served.wire(token=token)
    async with served.http(token).stream("GET", "/api/v1/sessions/s/events") as stream:
        served.host.system.ports.store.set_token(tokens.digest_of(token), None)
        assert await stream.aread() == b""
    with pytest.raises(ConnectionClosed, match="1008"):
        await wire.next()


async def test_while_the_store_is_down_known_tokens_still_get_the_tree(served, monkeypatch):
    def down(digest):
        raise StoreDown("The store is down.")

    known, unseen = served.new_token(), served.new_token()
    await served.wire(token=known)
    monkeypatch.setattr(tokens, "RECHECK_SECONDS", 0.01)
    monkeypatch.setattr(served.host.system.ports.store, "token", down)
    for token in known, served.token:
        assert await (await served.wire(token=token)).call("supervision.tree")
    assert (await served.http(unseen).get("/api/v1/sessions/s/events")).status_code == 503


async def test_a_token_in_the_settings_needs_no_store(serve):
    token, entry = configured_token(tenant="a b,c", role="reader", session="x&y=z")
    served = await serve(tokens=f"{configured_token()[1]}, {entry}")
    welcome = await (await served.dial(token=token)).initialize()
    assert [welcome[key] for key in ("tenant", "role", "sessionId")] == ["a b,c", "reader", "x&y=z"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "rebound.test"},
        {"Host": "rebound.test", "Origin": "http://rebound.test"},
    ],
    ids=str,
)
async def test_a_foreign_origin_or_host_gets_403_even_with_the_token(served, headers):
    http = served.http(served.token)
    http.headers.update(headers)
    for route in [*ROUTES, "GET /healthz"]:
        assert (await fetch(http, route)).status_code == 403
    if "Host" not in headers:
        with pytest.raises(InvalidStatus, match="403"):
            async with over_websocket(served.url, served.token, headers):
                pass


async def test_allowed_origins_and_hosts_are_let_in(serve):
    served = await serve(allowed_origins="https://App.test/", allowed_hosts="Agents.test:8700")
    headers = {"Origin": "https://app.test", "Host": "agents.test"}
    response = await served.http(served.token).get("/api/v1/diagnostics", headers=headers)
    assert response.status_code == 200
    assert response.headers["Access-Control-Allow-Origin"] == "https://app.test"


async def test_a_browser_gives_its_token_as_a_subprotocol(served):
    offers, origin = ["tenure", f"bearer.{served.token}"], {"Origin": served.url}
    async with over_websocket(served.url, None, origin, subprotocols=offers) as wire:
        assert wire.socket.subprotocol == "tenure"
        assert (await wire.initialize())["role"] == "operator"


async def test_a_caller_past_its_rate_is_refused_and_others_are_not(serve):
    served = await serve(rate_limit=1)
    greedy = await served.wire(token=served.new_token(name="greedy"))
    ids = [await greedy.start("session.list") for _ in range(200)]
    codes = [code_of(await greedy.answer(id)) for id in ids]
    assert codes[0] is None
    assert codes.count("RATE_LIMITED") > 150
    assert await (await served.wire(token=served.new_token())).call("session.list") == []


async def test_connections_past_the_limit_are_refused_but_never_the_owners(serve):
    served = await serve(max_connections=1)
    first = await served.wire(token=(token := served.new_token()))
    assert (await served.http(token).get("/api/v1/sessions/s/events")).status_code == 429
    with pytest.raises(tenure.RateLimited, match="max_connections"):
        async with tenure.connect(served.url, token=token):
            pass
    async with tenure.connect(served.url, token=served.token):
        await first.socket.close()
    await eventually(lambda: not served.host.serving.context.connections)
    await served.wire(token=token)


async def test_strangers_are_slowed_before_the_store_and_known_tokens_are_not(serve, monkeypatch):
    monkeypatch.setattr(authentication, "FAILURES_PER_SECOND", 0.001)
    monkeypatch.setattr(rate_limit, "BURST_SECONDS", 3000)
    served, route = await serve(), "/api/v1/sessions/s/events?follow=false"
    known = [served.http(served.new_token()) for _ in range(4)]
    assert [(await http.get(route)).status_code for http in known] == [200] * 4
    stranger = served.http("made-up")
    assert [(await stranger.get(route)).status_code for _ in range(4)] == [401, 401, 401, 429]
    assert (await served.http(None).get(route)).status_code == 429
    for http in known[0], served.http(served.token):
        assert (await http.get(route)).status_code == 200
    assert (await stranger.get("/healthz")).status_code == 200


HALF_A_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"


@pytest.mark.parametrize("said", [b"", HALF_A_REQUEST, HALF_A_REQUEST + b"\r\n" + HALF_A_REQUEST])
async def test_a_connection_with_no_whole_request_is_closed_in_time(served, monkeypatch, said):
    monkeypatch.setattr(web_server, "IDLE_SECONDS", 0.2)
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(served.url).port)
    writer.write(said)
    async with asyncio.timeout(DEADLINE):
        with suppress(ConnectionResetError):
            await reader.read()
    writer.close()


async def test_too_many_idle_connections_cost_the_oldest_and_no_one_at_work(served, monkeypatch):
    monkeypatch.setattr(web_server, "IDLE_MAX", 2)
    monkeypatch.setattr(web_server, "IDLE_SECONDS", 3600)
    wire, port = await served.wire(), urlsplit(served.url).port
    async with served.http(served.token).stream("GET", "/api/v1/sessions/s/events") as stream:
        idle = [await asyncio.open_connection("127.0.0.1", port) for _ in range(3)]
        assert await asyncio.wait_for(idle[0][0].read(), DEADLINE) == b""
        assert (await served.http(None).get("/healthz")).status_code == 200
        await wire.call("session.create", sessionId="s")
        assert await anext(stream.aiter_lines()) == "id: 1"
    for _, writer in idle:
        writer.close()
