"""The official npm client, against a real server that gets killed."""

import json
from pathlib import Path

import httpx2
import pytest

import tenure
from tenure.integrations import ag_ui
from tests.integrations.front_ends.browsers import browsing
from tests.integrations.front_ends.browsers import server as server
from tests.protocol.test_commands import run as command_line
from tests.support.fixtures import world as world
from tests.support.waiting import eventually

OPEN = {"user": "ann?open"}


@pytest.fixture
def browser(server):
    with browsing("ag_ui_client.mjs", ["@ag-ui/client@1.0.5"], server.url) as browser:
        yield browser


def test_a_conversation_with_an_approval_goes_on_across_a_kill(browser, server, world):
    assert browser.run("hi")["deltas"] == ["You said: hi"]
    asked = browser.run("refund")
    assert asked["asks"][0]["metadata"]["preview"] == {"order": 7}
    server.kill()
    server.start()

    assert browser.run(page="reloaded")["asks"] == asked["asks"]
    done = browser.answer(asked, {"approved": True})
    whole = ["hi", "You said: hi", "refund", "Let me look. ", "Refunded."]
    assert (done["messages"], done["last"]["outcome"]) == (whole, {"type": "success"})
    assert browser.answer(asked, {"approved": True}, page="reloaded")["messages"] == whole
    assert browser.run(page="new")["messages"] == whole
    assert browser.run(page="someone else's", user="bob")["messages"] == []
    assert world.lines() == ["refund"]


def test_an_answer_that_a_kill_cut_off_is_replaced_by_the_whole_one(browser, server, world):
    browser.start("ramble")
    assert browser.hear() == {"delta": "Try 1"}
    server.kill()
    browser.finish()
    server.start()
    browser.start()
    world.open()
    assert browser.finish()["messages"] == ["ramble", "Try 2 is done."]


def test_the_users_questions_reach_them_and_a_sub_agents_too(browser, world):
    asked = browser.run("refund")
    refused = browser.answer(asked, {"approved": "no"})["last"]
    assert (refused["type"], refused["code"]) == ("RUN_ERROR", "INVALID_ARGUMENT")
    assert browser.answer(asked, None, "cancelled")["messages"][-1].endswith("No refund.")

    from_child = browser.run("delegate")
    done = browser.answer(from_child, {"approved": True, "editedArgs": {"order": 8}})
    assert (done["messages"][-1], world.lines()) == ("Let me look. Refunded.", [{"order": 8}])


async def test_a_sub_agents_session_is_no_thread_of_the_users(browser, server):
    browser.run("delegate")
    shown = await command_line("show", "ann:thread", "--json", "--home=home")
    (child,) = json.loads(shown)["children"]
    body = {"threadId": child.removeprefix("ann:"), "runId": "r", "messages": []}

    said = httpx2.post(f"{server.url}/ann", json=body, trust_env=False, timeout=60).text
    assert "PERMISSION_DENIED" in said and "refund" not in said


STAFF = {"page": "of staff", "user": "ann?staff"}


def post(server, asked, payload):
    """Answers an interrupt that this caller was never sent, which the official client will not."""
    entry = {"interruptId": asked["asks"][0]["id"], "status": "resolved", "payload": payload}
    run = {"threadId": "thread", "runId": "r", "messages": [], "resume": [entry]}
    return httpx2.post(f"{server.url}/ann", json=run, trust_env=False, timeout=60).text


def test_an_uncertain_effect_is_for_staff_and_the_user_only_waits(browser, server, world):
    waiting = browser.run("wire")
    assert (waiting["last"]["code"], waiting["asks"]) == ("WAITING", [])
    uncertain = browser.run(**STAFF)
    assert uncertain["asks"][0]["reason"] == "confirmation"

    assert "WAITING" in post(server, uncertain, {"verdict": "retry"})
    browser.answer(uncertain, {"verdict": "done", "result": "By hand."}, **STAFF)
    assert (browser.run()["messages"][-1], len(world.lines("wires"))) == ("By hand.", 1)


def test_a_reply_that_came_after_the_users_next_message_still_reaches_them(browser):
    assert browser.run("wire")["last"]["code"] == browser.run("hello?")["last"]["code"] == "WAITING"
    browser.answer(browser.run(**STAFF), {"verdict": "done", "result": "By hand."}, **STAFF)
    assert browser.run()["messages"] == ["wire", "hello?", "By hand.", "You said: hello?"]


async def test_a_reply_that_ends_while_the_next_message_waits_is_made_whole(browser, server, world):
    async def queue():
        shown = await command_line("show", "ann:thread", "--json", "--home=home")
        return json.loads(shown)["queue"]

    browser.start("ramble")
    assert browser.hear() == {"delta": "Try 1"}
    server.kill()
    browser.finish()
    server.start()
    httpx2.get(server.url, trust_env=False, timeout=60)  # It holds the home before `show` can.
    browser.start("next")
    await eventually(queue)
    world.open()
    assert browser.finish()["messages"] == ["ramble", "Try 2 is done.", "next", "You said: next"]


@pytest.mark.parametrize("user", ["", " ", None, 7])
async def test_a_caller_with_no_name_gets_no_thread(user):
    with pytest.raises(tenure.InvalidArgument, match="user"):
        await ag_ui.respond(None, None, user=user)


def test_a_question_for_staff_neither_reaches_the_user_nor_hides_theirs(browser, server):
    browser.start("discount")
    browser.finish()
    while not (asked := browser.run(page="reloaded"))["asks"]:
        assert asked["last"]["code"] == "WAITING"
    assert [each["metadata"]["name"] for each in asked["asks"]] == ["refund"]
    assert browser.answer(asked, {"approved": True}, page="reloaded")["last"]["code"] == "WAITING"

    discount = browser.run(**STAFF)
    said = post(server, discount, {"approved": True})
    assert "WAITING" in said and "margin" not in said
    done = browser.answer(discount, {"approved": False}, **STAFF)
    assert done["messages"][-1].endswith("Refunded. Discount: False.")


def test_staff_are_not_offered_a_consent_that_their_own_message_asked_for(browser):
    rule = '[[allow]]\nsubject = "local"\ncommand = "effect:pay"\nconsent = 600'
    browser.run("hi", **STAFF)
    Path("home/policy.toml").write_text(f'[resources.bank]\nurl = "https://bank.test"\n{rule}')
    assert browser.run("guarded", **STAFF)["last"]["code"] == "WAITING"


def test_each_way_that_a_turn_ends_is_told(browser):
    assert json.loads(browser.run("report")["messages"][-1]) == {"total": 3}
    failed = browser.run("fail")["last"]
    assert (failed["code"], "password" in failed["message"]) == ("FAILED", False)
    browser.run("refund")
    cancelled = browser.run(page="other tab", forwardedProps={"cancel": True})
    assert cancelled["last"]["outcome"] == {"type": "cancelled"}
    assert browser.run("outage", page="other tab")["last"]["code"] == "PAUSED"


def test_what_is_not_a_run_is_refused_with_the_cause(server):
    with httpx2.Client(base_url=server.url, trust_env=False, timeout=60) as http:
        assert http.post("/ann", data={"a": "form"}).status_code == 415
        assert "threadId" in http.post("/ann", json={}).json()["message"]
        long = {"threadId": "x" * 300, "runId": "r", "messages": []}
        assert http.post("/ann", json=long).status_code == 400


def test_files_reach_the_agent_but_only_by_their_bytes_or_a_web_address(browser):
    def image(**source):
        return {"type": "image", "source": source}

    sent = image(type="data", value="cG5n", mimeType="image/png")
    linked = image(type="url", value="https://files.example/7")
    said = browser.run([{"type": "text", "text": "look"}, sent, linked])["messages"][-1]
    assert said == "You said: look + image/png b'png' + image/* https://files.example/7"
    loaded = browser.run(page="second")["messages"]
    linked["source"]["mimeType"] = "image/*"
    assert loaded == [[{"type": "text", "text": "look"}, sent, linked], said]
    refused = browser.run([image(type="url", value="s3://bucket/a.png")])["last"]
    assert refused["code"] == "INVALID_ARGUMENT" and "http or https" in refused["message"]


def test_the_next_message_answers_a_text_question_and_a_form_any_other(browser, server):
    assert browser.run("book")["messages"] == ["book", "Gladly. ", "Your name?"]
    server.kill()
    server.start()
    assert browser.run(page="second")["messages"][:2] == ["book", "Your name?"]
    asked = browser.run("Ada")
    assert asked["messages"][2:] == ["Your name?", "Ada", "Hello, Ada. "]
    assert asked["asks"][0]["responseSchema"] == {"type": "integer"}
    assert browser.answer(asked, 4)["messages"][4:] == ["Hello, Ada. Booked for 4."]
    assert browser.run("hi")["messages"][4:] == ["Hello, Ada. Booked for 4.", "hi", "You said: hi"]

    assert browser.run("forward", page="other", user="bob")["deltas"] == ["Your name?"]
    asked = browser.run("Bob", page="other", user="bob")
    done = browser.answer(asked, 2, page="other", user="bob")
    assert done["messages"][1:] == ["Your name?", "Bob", "Gladly. Hello, Bob. Booked for 2."]


RESEARCH = [
    ["user", "research"],
    ["reasoning", "Thought 1"],
    ["assistant", "I will look."],
    ["search", {"query": "secret"}],
    ["tool", '{\n  "hits": 3\n}'],
    ["assistant", "Try 2 is done."],
]


@pytest.mark.parametrize("server", [1], indirect=True, ids=["in a worker"])
def test_reasoning_and_tools_outlast_a_kill_and_are_shown_only_if_the_app_says(
    browser, server, world
):
    browser.start("research", **OPEN)
    browser.hear_of("Try 1")
    server.kill()
    assert browser.finish()["all"] == [*RESEARCH[:-1], ["assistant", "Try 1"]]
    server.start()
    browser.start(**OPEN)
    browser.hear_of("Try 2")
    world.open()
    assert browser.finish()["all"] == browser.run(page="reloaded", **OPEN)["all"] == RESEARCH
    plain = browser.run(page="by default")
    assert plain["all"] == [RESEARCH[0], RESEARCH[2], ["search", {}], ["tool", ""], RESEARCH[5]]
    assert world.lines() == ["search"]


def test_a_client_runs_its_tools_and_shares_only_the_state_that_the_app_names(browser):
    tools = [{"name": "locate", "description": "Where?"}]
    for result, said in [({"content": "Oslo"}, "['locate']: Oslo"), ({"error": "No."}, "No.")]:
        asked = browser.run("locate", tools=tools, **OPEN)
        assert asked["all"][-1] == ["locate", {"exact": True}]
        (id,) = asked["last"]["outcome"]["pendingToolCallIds"]
        assert browser.run(result={"toolCallId": id, **result})["messages"][-1].endswith(said)
    browser.run("locate")
    assert "You said: hi" in browser.run("hi")["messages"]

    counted = browser.run("count", state={"theme": "dark", "role": "admin", "count": 9})
    shared = {"count": 1, "theme": "dark"}
    assert (counted["messages"][-1], counted["state"]) == ("guest dark", shared)
    assert browser.run(page="reloaded", **OPEN)["state"] == shared
    assert browser.run(page="by default")["state"] == {}
    unshared = browser.run("count", page="by default", state={"theme": "light"})
    assert unshared["messages"][-1] == "guest dark"


def test_a_message_is_edited_and_an_answer_regenerated_but_no_effect_on_a_guess(browser, world):
    browser.run("cats")
    browser.run(page="other tab")
    assert browser.run(keep=1, edit="dogs")["messages"] == ["dogs", "You said: dogs"]
    assert browser.run("recall")["messages"][2:] == ["recall", "['dogs']"]
    assert browser.run(keep=3)["messages"][2:] == ["recall", "['dogs']"]
    assert len(world.lines("recalls")) == 2
    browser.run("birds", keep=2, forwardedProps={"rewind": True})
    whole = ["dogs", "You said: dogs", "birds", "You said: birds"]
    assert browser.run(page="other tab")["messages"] == whole

    world.open()
    browser.run("research", keep=0, forwardedProps={"rewind": True})
    assert browser.run(keep=1)["messages"] == ["research", "I will look.", "Try 1 is done."]
    again = browser.run(keep=1, forwardedProps={"rewind": True})
    assert again["messages"] == ["research", "I will look.", "Try 2 is done."]


def test_a_client_that_is_behind_or_posts_only_its_newest_message_loses_no_turn(
    browser, server, world
):
    def asked(*messages):
        """The user's messages in the thread, after a post of these. Each is an id and a text."""
        listed = [{"id": id, "role": "user", "content": text} for id, text in messages]
        run = {"threadId": "thread", "runId": "r", "messages": listed}
        said = httpx2.post(f"{server.url}/ann", json=run, trust_env=False, timeout=60).text
        assert "RUN_FINISHED" in said
        return browser.run(keep=0, page="reader")["messages"][::2]

    assert asked(("1", "cats")) == ["cats"]
    assert asked(("2", "recall")) == ["cats", "recall"]
    assert asked(("1", "cats"), ("3", "birds")) == ["cats", "recall", "birds"]
    assert asked(("1", "cats")) == ["cats", "recall", "birds"]
    assert asked(("1", "dogs")) == ["dogs"]
    assert asked(("1", "cats"), ("2", "recall")) == ["dogs"]
    assert asked(("1", "cats"), ("2", "recall"), ("4", "fish")) == ["dogs", "fish"]
    assert len(world.lines("recalls")) == 1
    assert asked(("4", "recall")) == asked(("1", "dogs"), ("5", "recall")) == ["dogs", "recall"]
    assert len(world.lines("recalls")) == 3
