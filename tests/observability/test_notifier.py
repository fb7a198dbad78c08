"""`notify_url`, against a receiver that checks signatures with the Standard Webhooks library."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from standardwebhooks import Webhook

import tenure
from tenure.host.host import host_of
from tenure.observability import notifier
from tenure.testing import throwaway
from tests.maintenance.clerk import files_with
from tests.support.sessions import logged, nodes, question, reaches
from tests.support.waiting import eventually
from tests.workers.support import pooled

KEY = "c2VjcmV0LWtleS1vZi10aGUtcmVjZWl2ZXItMTIzNDU="
PATH = "/hook/private-path?code=private-code"
CONTENT = "the customer's own words"


class Receiver(ThreadingHTTPServer):
    """Answers with `status`, or refuses the sessions in `refused`. It keeps what it has taken."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.status, self.refused, self.tries, self.taken = 204, (), [], []
        url = f"http://127.0.0.1:{self.server_port}{PATH}"
        self.settings = {"notify_url": url, "notify_secret": f"whsec_{KEY}"}

    async def has(self, count):
        await eventually(lambda: len(self.taken) >= count)
        return {
            each["data"]["session_id"]: {"type": each["type"]} | each["data"] for each in self.taken
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        message = Webhook(f"whsec_{KEY}").verify(body, dict(self.headers))
        status = 400 if message["data"]["session_id"] in server.refused else server.status
        server.tries.append(self.headers["webhook-id"])
        if status == 204 and self.path == PATH:
            server.taken.append(message)
        self.answer(status)

    def do_GET(self):
        self.answer(200)

    def answer(self, status):
        self.send_response(status)
        self.send_header("Location", "/sign-in")
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setattr(notifier, "CHECK_SECONDS", 0.02)
    monkeypatch.setattr(notifier, "RETRY_SECONDS_MAX", 0.1)
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def fail(error):
    raise error(CONTENT)


async def agent(turn):
    match turn.text.partition(":")[0]:
        case "staff" | "user" as to:
            await turn.approve("refund", preview=turn.text, to=to)
        case "ask staff" | "ask user" as ask:
            await turn.ask(turn.text, to=ask.removeprefix("ask "))
        case "unsure":
            await turn.effect("pay", lambda: fail(tenure.Uncertain))
        case "down":
            await turn.step("model", lambda: fail(tenure.Unavailable))
        case "spend":
            await turn.spend(usd=2)
        case "delegate":
            await turn.child("default", "staff")


async def start(runtime, what, id=None):
    session = runtime.session(id or what, budget={"usd": 1})
    await session.send(f"{what}: {CONTENT}")
    return session


async def test_staff_hear_of_each_question_and_hold_and_of_no_content(receiver):
    async with throwaway(agent, **receiver.settings) as runtime:
        for what in "user", "ask user":
            await question(await start(runtime, what))
        await (await start(runtime, "nothing", "paused by a person")).pause()
        approval = await question(await start(runtime.tenant("acme"), "staff"))
        down = await start(runtime, "down")
        for what in "ask staff", "unsure", "spend", "delegate":
            await start(runtime, what)
        await receiver.has(6)
        await runtime.advance(90)
        await logged(down, "session.runner.state.changed", times=4)
        await start(runtime, "staff", "zz last")
        told = await receiver.has(7)
        (child,) = (await runtime.session("delegate").snapshot()).children

    assert len(receiver.taken) == 7
    assert {id: each.get("kind") or each["cause"] for id, each in told.items()} == {
        **dict.fromkeys(["staff", child, "zz last"], "approval"),
        "ask staff": "question",
        "unsure": "confirmation",
        "down": "outage",
        "spend": "budget",
    }
    wanted = {"type": "question.opened", "tenant": "acme", "id": approval.id, "name": "refund"}
    assert wanted.items() <= told["staff"].items()
    assert told["down"]["type"] == "session.held" and told["down"]["resume_at"]
    assert "own words" not in json.dumps(receiver.taken)


async def test_a_host_with_workers_tells_of_their_turns_and_of_one_that_a_reload_holds(receiver):
    app, code = Path("app.py"), "async def agent(turn):\n    await turn.effect({!r}, str, 1)\n"
    asks = "    await turn.ask('Why?', to='staff')\n"
    app.write_text(code.format("charge") + asks)
    async with pooled("app.py:agent", **receiver.settings) as runtime:
        await (session := runtime.session("s")).send("go")
        asked = (await receiver.has(1))["s"]
        await logged(session, "turn.suspended")  # A turn that still runs stays on the old code.
        app.write_text(code.format("charge twice") + asks)
        await runtime.reload()
        await session.answer(asked["id"], "Because.")
        assert (await receiver.has(2))["s"]["cause"] == "code"


async def test_a_turn_that_new_code_does_not_fit_is_told_of_and_can_be_paused(receiver):
    async def old(turn):
        await turn.effect("charge", str, 1)
        await turn.approve("ship", to="user")

    async def new(turn):
        await turn.effect("bill", str, 1)

    async with tenure.open(old, app_version="1") as runtime:
        approval = await question(await start(runtime, "order"))
    async with tenure.open(new, app_version="2", **receiver.settings) as runtime:
        await runtime.session("order").approve(approval.id)
        assert (await receiver.has(1))["order"]["cause"] == "code"
        await runtime.session("order").pause()
    async with tenure.open(old, app_version="1") as runtime:
        await runtime.session("order").create()
        assert (await runtime.session("order").snapshot()).state == "PAUSED"
        await runtime.session("order").resume()
        await reaches(runtime.session("order"), "IDLE")


@pytest.mark.parametrize("status", [500, 302])
async def test_a_post_is_repeated_through_a_restart_until_it_is_taken_or_moot(
    receiver, status, caplog
):
    caplog.set_level(logging.DEBUG, "tenure")
    receiver.status = status
    async with tenure.open(agent, **receiver.settings) as runtime:
        answered = await start(runtime, "staff", "answered")
        await start(runtime, "staff", "open")
        await eventually(lambda: len(receiver.tries) > 12 and len(set(receiver.tries)) == 2)
        await answered.approve((await question(answered)).id)
        # Retries go one at a time, so this outlasts any that began while the question was open.
        tried = len(receiver.tries)
        await eventually(lambda: len(receiver.tries) > tried + 2)
        await runtime.kill("/notifier")
        reports = [await runtime.diagnostics(), await host_of(runtime).operations.bundle()]
    async with tenure.open(agent, **receiver.settings):
        receiver.status = 204
        assert list(await receiver.has(1)) == ["open"]
    assert len(set(receiver.tries)) == 2

    assert f"answered with status {status}" in caplog.text
    for secret in KEY, "private-path", "private-code":
        assert secret not in caplog.text + repr(reports)
        assert not files_with(secret)


async def test_a_post_that_is_always_refused_holds_up_no_other(receiver):
    receiver.refused = ["a"]
    async with tenure.open(agent, **receiver.settings) as runtime:
        await start(runtime, "staff", "a")
        await eventually(lambda: receiver.tries)
        await start(runtime, "staff", "b")
        assert list(await receiver.has(1)) == ["b"]


async def test_one_of_several_hosts_notifies_and_another_takes_over(receiver, postgres_url):
    async def leads(runtime):
        tree = nodes(await runtime.tree())
        return next(node.detail["leads"] for node in tree if node.path == "/notifier")

    async def one_leads():
        return await leads(first) != await leads(second)

    settings = {"store": postgres_url, **receiver.settings}
    async with tenure.open(agent, home="a", **settings) as first:
        async with tenure.open(agent, home="b", **settings) as second:
            await eventually(one_leads)
            await start(second, "staff", "a")
            await receiver.has(1)
            await start(first, "staff", "b")
            await receiver.has(2)
            assert len(receiver.taken) == 2
        await start(first, "staff", "c")
        await eventually(lambda: receiver.taken[-1]["data"]["session_id"] == "c")


@pytest.mark.parametrize(
    "bad",
    [
        {"notify_secret": None},
        {"notify_secret": "too short"},
        {"notify_secret": "env:NO_SUCH_VARIABLE"},
        {"notify_url": "127.0.0.1/private-path"},
        {"notify_url": "http://127.0.0.1/private path"},
        {"notify_url": "http://ann:private@127.0.0.1/"},
    ],
    ids=str,
)
async def test_a_bad_url_or_secret_stops_the_start_and_is_not_quoted(receiver, bad):
    with pytest.raises(tenure.CannotStart) as refusal:
        async with tenure.open(agent, **receiver.settings | bad):
            pass
    assert "private" not in str(refusal.value) and "too short" not in str(refusal.value)
