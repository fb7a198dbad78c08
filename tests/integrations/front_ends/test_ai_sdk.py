"""The AI SDK's own chat, against a real server that gets killed."""

import base64
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest

from tests.integrations.front_ends.browsers import Server, browsing
from tests.integrations.front_ends.browsers import server as server
from tests.support.fixtures import world as world
from tests.support.waiting import eventually

SDK = ["ai@7.1.21", "zod@4.6.7"]
OPEN = {"user": "ann?open"}
SEARCH = ["search", {"query": "secret"}, "output-available", {"hits": 3}]


@pytest.fixture
def browser(server):
    with browsing("ai_sdk_client.mjs", SDK, f"{server.url}/sdk") as browser:
        yield browser


@pytest.mark.parametrize("going_on", ["resumeStream", "sendMessage"])
def test_an_answer_goes_on_after_a_reload_and_after_a_kill(going_on, browser, server, world):
    begun = [["reasoning", "Thought 1"], "I will look.", SEARCH]
    browser.start("research", **OPEN)
    browser.hear_of("Try 1")
    server.kill()
    cut_off = browser.finish()
    assert cut_off["error"] and cut_off["messages"] == [["research"], [*begun, "Try 1"]]
    server.start()
    assert browser.run(page="reloaded", **OPEN)["messages"] == [["research"], begun]
    browser.start(do=going_on)
    browser.hear_of("Try 2")
    world.open()
    whole = [["research"], [*begun, "Try 2 is done."]]
    assert browser.finish()["messages"] == whole
    assert browser.run(page="reloaded", do="resumeStream")["messages"] == whole
    hidden = ["search", {}, "output-available", None]
    assert browser.run(page="by default")["messages"][1] == [begun[1], hidden, "Try 2 is done."]
    assert browser.run(page="someone else's", user="bob", do="resumeStream")["messages"] == []
    assert world.lines() == ["search"]


@pytest.mark.parametrize("user", ["ann", "ann?short"], ids=["posting all", "posting the last two"])
def test_the_user_approves_answers_and_runs_tools(user, browser, server, world):
    asked = ["approval", {"name": "refund", "preview": {"order": 7}}]
    waiting = ["Let me look. ", [*asked, "approval-requested", None]]
    assert browser.run("refund", user=user)["messages"][1] == waiting
    assert browser.run(page="reloaded", do="resumeStream")["messages"][1] == waiting
    assert browser.run(approve=True)["messages"][1][1:] == [
        [*asked, "output-available", {"approved": True}],
        ["refund", {}, "output-available", None],
        "Refunded.",
    ]
    assert browser.run(page="reloaded", approve=False)["messages"][1][1][2] == "output-available"
    browser.run("refund")
    denied = browser.run(approve=False)["messages"][3][1:]
    assert (denied, world.lines()) == ([[*asked, "output-denied", None], "No refund."], ["refund"])

    assert browser.run("book")["messages"][-1] == ["Gladly. ", "Your name?"]
    form = browser.run("Ada")["messages"][-1]
    assert form[1][:2] == ["question", {"question": "How many?", "schema": {"type": "integer"}}]
    assert browser.run(output=4)["messages"][-1][::2] == ["Hello, Ada. ", "Booked for 4."]
    assert browser.run()["marks"][-3::2] == [None, {"joined": True}]
    assert browser.run(page="loaded")["marks"][-3:] == [None, *[{"joined": True}] * 2]

    assert browser.run("locate", body={"tools": {"locate": {}}})["calls"] == ["locate"]
    assert browser.run(output="Oslo")["messages"][-1][-1] == "['locate']: Oslo"
    assert browser.run(do="resumeStream")["calls"] == []


def test_editing_regenerating_state_files_and_errors(browser, server, world):
    browser.run("cats", **OPEN)
    browser.run("recall")
    assert browser.run(do="regenerate")["messages"][2:] == [["recall"], ["['cats']"]]
    assert len(world.lines("recalls")) == 2
    assert browser.run("recall", edit=0)["messages"] == [["recall"], ["[]"]]

    counted = browser.run("count", body={"state": {"theme": "dark", "role": "admin"}})
    assert counted["messages"][-1] == ["guest dark"]
    assert counted["data"] == {"data-state": {"count": 1, "theme": "dark"}}
    browser.run("cats", body={"state": {"theme": "light"}})
    assert browser.run("count", edit=4)["messages"][-1] == ["guest light"]

    image = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,cG5n"}
    said = browser.run("look", files=[image])["messages"]
    assert said[-2:] == [[["file", image["url"]], "look"], ["You said: look + image/png b'png'"]]
    assert browser.run(page="reloaded")["messages"] == said

    browser.start("fail")
    assert browser.finish()["error"] == "FAILED: The agent failed on this message."
    browser.start("look", files=[image | {"url": "s3://bucket/a.png"}], edit=0)
    assert "http or https" in browser.finish()["error"]
    with httpx2.Client(base_url=f"{server.url}/sdk", trust_env=False, timeout=60) as http:
        (failed,) = http.get("/ann/thread").json()[len(said) :]
        assert failed["metadata"] == {"tenure": {"outcome": "failed"}}
        assert http.post("/ann", data={"a": "form"}).status_code == 415
        assert "messages" in http.post("/ann", json={"id": "t"}).json()["message"]
        assert http.get("/ann").status_code == http.get(f"/ann/{'x' * 300}").status_code == 400


def test_the_stream_stays_open_while_staff_decide_and_a_delete_stops_the_turn(browser, server):
    browser.start("wire")
    browser.hear_of("WAITING")
    with browsing("ai_sdk_client.mjs", SDK, f"{server.url}/sdk") as staff:
        assert staff.run(user="ann?staff", do="resumeStream")["calls"] == ["confirmation"]
        staff.run(output={"verdict": "done", "result": "By hand."})
        assert browser.finish()["messages"][1][-1] == "By hand."
        browser.start("ramble")
        browser.hear_of("Try 1")
        staff.run(do="cancel")
    stopped = browser.finish()
    assert (stopped["error"], stopped["messages"][-1]) == (None, ["Try 1"])


def test_a_tool_that_asks_for_text_shows_its_result_at_once(browser):
    assert browser.run("enquire", **OPEN)["messages"][1][-1] == "Your name?"
    call = ["default", {}, "output-available", "Ada"]
    assert browser.run("Ada")["messages"][-1] == [call, "Hello, Ada."]
    assert browser.run(do="sendMessage")["messages"][-1] == [call, "Hello, Ada."]
    loaded = browser.run(page="reloaded", do="resumeStream", **OPEN)["messages"]
    assert loaded[1:] == [[call, "Your name?"], ["Ada"], ["Hello, Ada."]]


def test_an_approval_that_the_user_has_written_past_is_answered_at_once(browser, world):
    browser.run("refund")
    browser.run("never mind")
    done = browser.run(approve=True)
    assert (done["messages"][-1][-1], world.lines()) == ("You said: never mind", ["refund"])
    assert done["marks"][-1] == {"outdated": True}


def test_the_how_to_s_on_finish_shows_the_end_of_an_earlier_reply(browser, world):
    browser.run("refund", user="ann?documented")
    browser.run("never mind")
    refunded = ["Let me look. ", ["refund", {}, "output-available", None], "Refunded."]
    whole = [["refund"], refunded, ["never mind"], ["You said: never mind"]]
    assert (browser.run(approve=True)["messages"], world.lines()) == (whole, ["refund"])


def test_a_request_that_is_posted_again_runs_nothing_again(server, world):
    def post(id, text, trigger="submit-message"):
        message = {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}
        body = {"id": "thread", "messages": [message], "messageId": id, "trigger": trigger}
        return httpx2.post(f"{server.url}/sdk/ann", json=body, trust_env=False, timeout=60)

    post("1", "cats")
    assert all("['cats']" in post("2", "recall").text for _ in range(2))
    post("1", "dogs")
    assert post("2", "recall").json()["code"] == "CONFLICT"
    assert len(world.lines("recalls")) == 1
    assert "['dogs']" in post("x" * 256, "recall", "regenerate-message").text
    assert "You said: birds" in post("x" * 256, "birds").text


@contextmanager
def host_at(path):
    app = "tests.integrations.front_ends.chat_app:support"
    with subprocess.Popen([sys.executable, "-m", "tenure", "serve", app, "--socket", path]) as host:
        try:
            yield
        finally:
            host.kill()


async def test_a_web_app_that_is_connected_streams_on_through_a_kill_of_its_host(world):
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        server = Server(listener, HOST="unix:host.sock")
        browser = stack.enter_context(browsing("ai_sdk_client.mjs", SDK, f"{server.url}/sdk"))
        with host_at("host.sock"):
            await eventually(Path("host.sock").exists)
            server.start()
            stack.callback(server.kill)
            browser.start("research", **OPEN)
            browser.hear_of("Try 1")
        with host_at("host.sock"):
            browser.hear_of("Try 2")
            world.open()
            whole = [["reasoning", "Thought 1"], "I will look.", SEARCH, "Try 2 is done."]
            assert (browser.finish()["messages"][1], world.lines()) == (whole, ["search"])

            browser.run("locate", body={"tools": {"locate": {}}})
            assert browser.run(output="Oslo")["messages"][-1][-1] == "['locate']: Oslo"
            browser.run("delegate")
            assert browser.run(approve=True)["messages"][-1][-1].endswith("Refunded.")
            assert browser.run("recall", edit=2)["messages"][2:] == [["recall"], ["['research']"]]

            url = "data:image/png;base64," + base64.b64encode(b"x" * 1_500_000).decode()
            browser.run("report", files=[{"type": "file", "mediaType": "image/png", "url": url}])
            assert browser.run(page="reloaded")["messages"][-2][0] == ["file", url]
            said = [{"id": "m", "role": "user", "content": "hi"}]
            run = {"threadId": "other", "runId": "r", "messages": said}
            events = httpx2.post(f"{server.url}/ann", json=run, trust_env=False, timeout=60).text
            assert "You said: hi" in events and "RUN_FINISHED" in events
