"""Each view in real Chromium, against a real host."""

import asyncio
import json
import logging

import pytest
from playwright.async_api import expect

import tenure
from tests.console.support import APP, actor, alert, button, go, push, region, sign_in, start, toast
from tests.protocol.hosts import sidecar
from tests.support.sessions import output_of, question
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="package")

MARKUP = '<img src=x onerror="document.title=1"><b>&amp;</b>'


async def test_a_killed_actor_is_seen_to_restart_and_the_log_says_who_killed_it(
    page, served, world, caplog
):
    caplog.set_level(logging.INFO, "tenure")
    await start(served, "busy", "wait", str(world.folder))
    await world.reached()
    await sign_in(page, served, "tree", served.new_token(role="operator", name="ada"))

    await push(actor(page, "/sessions/default/busy"))
    await push(button(page, "Kill"))

    await expect(actor(page, "/sessions/default/busy")).to_contain_text("↻1")
    await expect(region(page, "Restarts seen")).to_contain_text("killed by an operator")
    (line,) = [json.loads(each) for each in caplog.messages if "actor.killed" in each]
    assert (line["path"], line["by"]) == ("/sessions/default/busy", "ada")
    await push(page.get_by_role("link", name="Open session"))
    await expect(region(page, "Timeline")).to_contain_text("Crash: turn 1 was cut off")
    await expect(region(page, "Timeline")).to_contain_text("Recovered")
    await expect(region(page, "Stack")).to_contain_text("world.py")
    await expect(page.get_by_text("The end of step 'ponder' in turn 1.")).to_be_visible()


async def test_a_kill_of_the_console_s_own_transport_is_logged_too(page, served, caplog):
    caplog.set_level(logging.INFO, "tenure")
    await sign_in(page, served, "tree")
    page.on("dialog", lambda dialog: dialog.accept())
    await push(actor(page, "/transports/http"))
    await push(button(page, "Kill"))

    await expect(actor(page, "/transports/http")).to_contain_text("↻1")
    assert [each for each in caplog.messages if "actor.killed" in each and "owner" in each]


async def test_a_wide_branch_folds_and_a_filter_finds_what_was_not_listed(page, served):
    for number in range(60):
        await served.runtime.session(f"s{number}").send("hi")
    await sign_in(page, served, "tree")
    sessions = page.get_by_title("/sessions/default/")
    await expect(button(page, "12 more")).to_be_visible()
    await expect(sessions).to_have_count(48)

    await push(button(page, "Children of /sessions/default"))
    await expect(sessions).to_have_count(0)
    await page.get_by_label("Filter actors").fill("S59")
    await expect(sessions).to_have_count(1)
    await expect(actor(page, "/journal")).to_have_count(0)


async def test_a_held_turn_shows_its_version_and_what_differs_and_can_be_failed(page, serve, home):
    async def earlier(turn):
        await turn.approve("an older question")

    async with tenure.open({"transfer": earlier}, home=home, app_version="v1") as runtime:
        await (session := runtime.session("s")).send("go", input_id="first")
        asked = await question(session)
    served = await serve()
    session = served.runtime.session("s")
    await session.approve(asked.id)
    await eventually(lambda: served.runtime.sessions(state="HELD"))
    later = [served.runtime.session(f"paused{number}") for number in range(50)]
    for step in "create", "pause":
        await asyncio.gather(*(getattr(each, step)() for each in later))
    await sign_in(page, served, "workers")
    await expect(region(page, "Unfinished turns by version")).to_contain_text("v1")
    await expect(region(page, "Held turns")).to_contain_text("an older question")
    await push(region(page, "Held turns").get_by_role("link"))
    await expect(page.locator(".waiting")).to_contain_text("never for approval 'an older question'")
    await expect(region(page, "About")).to_contain_text("v1")
    await push(button(page, "Fail"))
    assert (await session.result("first")).outcome == "failed"


async def test_sessions_are_found_by_a_prefix_that_follows_the_surrogates(page, served):
    for id in ("a", "\ue000b"):
        await served.runtime.session(id).send("hi")
    await sign_in(page, served, "sessions")
    ids = page.get_by_role("table").get_by_role("link")
    await expect(ids).to_have_count(2)

    await page.get_by_label("Id starts with").fill("\ue000")

    await expect(ids).to_have_count(1)
    await expect(ids).to_contain_text("b")


async def test_an_effect_cut_off_by_a_crash_is_resolved_from_the_inbox(page, serve, home, world):
    async with sidecar(APP, home), tenure.connect(home=home) as runtime:
        await runtime.session("order", agent="refund").send(str(world.folder), input_id="first")
        await world.reached()
    served = await serve()
    session = served.runtime.session("order")
    (item,) = await eventually(served.runtime.pending)
    await question(await start(served, "other", "transfer", 1))
    await sign_in(page, served, "inbox", served.new_token(role="operator", name="ada"))
    await expect(page.get_by_role("article")).to_have_count(2)
    await page.get_by_label("Kind").select_option("confirmation")
    await expect(page.get_by_role("article")).to_have_count(1)
    card = page.get_by_role("article", name="Did “refund” take place?")
    await expect(card).to_contain_text(item.action_id)
    await expect(card.locator("pre")).to_contain_text("42")

    await card.get_by_label("Its result").fill("R-1")
    await push(button(card, "It took place"))
    await expect(card.get_by_label("Its result")).to_be_focused()  # It is not JSON.
    await card.get_by_label("Its result").fill('"R-1"')
    await push(button(card, "It took place"))

    assert (await session.result("first")).output == "R-1"
    assert world.lines() == [42]
    await push(card.get_by_role("link", name="order"))
    await expect(region(page, "Timeline")).to_contain_text("settled as done by ada")


async def test_approvals_are_granted_changed_and_denied_with_every_digit_kept(page, served):
    account = 12345678901234567891
    granted = await start(served, "a", "transfer", {"account": account, "usd": 9})
    denied = await start(served, "b", "transfer", {"account": 7})
    await sign_in(page, served, "inbox", served.new_token(name="ada"))
    first, second = (
        page.get_by_role("article").filter(has=page.get_by_role("link", name=id, exact=True))
        for id in "ab"
    )
    await expect(first.locator("pre")).to_contain_text(str(account))

    await push(first.get_by_text("Change the request"))
    await first.get_by_label("The changed request").fill(f'{{"account": {account}, "usd": 5}}')
    await push(button(first, "Approve as changed"))
    await second.get_by_label("Reason").fill("Unknown account")
    await push(button(second, "Deny"))

    changed = {"account": account, "usd": 5}
    assert (await granted.result("first")).output == [True, "ada", None, changed]
    assert (await denied.result("first")).output == [False, "ada", "Unknown account", None]
    await expect(button(first, "Deny")).to_be_disabled()


async def test_a_question_is_a_form_and_an_awaited_signal_can_be_sent(page, served):
    session = await start(served, "table", "book", MARKUP)
    await sign_in(page, served, "sessions/table")
    form = page.get_by_role("article")
    await expect(form.locator("dd pre")).to_have_text(MARKUP)
    for label, text in {
        "Name": "007",
        "Day": "2030-01-02",
        "Guests": "04",
        "Allergies": "[1]",
    }.items():
        await form.get_by_label(label, exact=True).fill(text)
    await form.get_by_role("combobox", name="Meal").select_option(label="tofu")
    await form.get_by_role("combobox", name="Outside").select_option(label="No")
    await push(button(form, "Answer"))
    await expect(page.get_by_text("allergies.0: 1 is not of type")).to_be_visible()
    await form.get_by_label("Allergies", exact=True).fill('["nuts"]')
    await push(button(form, "Answer"))

    signals = region(page, "Signals")
    await expect(signals.get_by_role("listitem")).to_have_text("paidawaited")
    await signals.get_by_label("value").fill('{"usd": 5.0}')
    await push(button(signals, "Send signal"))
    booking = {"name": "007", "day": "2030-01-02", "guests": 4, "meal": "tofu", "outside": False}
    output = (await session.result("first")).output
    assert output == [booking | {"allergies": ["nuts"], "note": None}, {"usd": 5}]
    assert type(output[1]["usd"]) is float


async def test_the_box_sends_with_every_policy_and_each_action_names_its_operator(
    page, served, world
):
    text = str(world.folder)
    session = await start(served, "busy", "wait", text)
    await world.reached()
    await sign_in(page, served, "sessions/busy", served.new_token(role="operator", name="ada"))
    box = page.get_by_label("Message")

    async def send(policy):
        await page.get_by_label("Policy").select_option(policy)
        await box.fill(text)
        await box.press("Enter")

    await expect(button(page, "Interrupt")).to_be_enabled()
    await send("reject")
    await expect(page.locator("output")).to_contain_text("Rejected.")
    await expect(box).to_have_value(text)
    await send("queue")
    await push(button(page, "Withdraw"))
    await expect(region(page, "Timeline")).to_contain_text("Input dropped")
    await expect(box).to_have_value("")
    for policy in "coalesce", "steer", "interrupt":
        await send(policy)
        await expect(box).to_have_value("")
    await expect(page.get_by_text("The end of step 'ponder' in turn 2.")).to_be_visible()
    await push(button(page, "Pause"))
    await push(button(page, "Resume"))
    await expect(button(page, "Pause")).to_be_enabled()

    events = [event async for event in session.events() if event.actor == "ada"]
    policies = [e.payload["policy"] for e in events if e.type == "session.input.admitted"]
    assert policies == ["queue", "coalesce", "steer", "interrupt"]
    assert {"turn.cancelling", "session.input.dropped"} <= {event.type for event in events}
    assert any(event.payload.get("to") == "PAUSED" for event in events)
    assert any(event.payload.get("from") == "PAUSED" for event in events)


async def test_a_long_timeline_opens_at_its_end_and_goes_back_on_request(page, served):
    await (await start(served, "long", "count", 400)).result("first")
    await sign_in(page, served, "sessions/long")
    timeline = region(page, "Timeline")
    await expect(timeline).to_contain_text("Turn 1 succeeded")
    await expect(timeline).not_to_contain_text("Turn 1 started")

    while "Turn 1 started" not in await timeline.text_content():
        shown = await timeline.get_by_role("listitem").count()
        await push(button(page, "Earlier events"))
        await expect(timeline.get_by_role("listitem")).not_to_have_count(shown)

    await expect(timeline.get_by_text("Step “count” done")).to_have_count(400)


async def test_markup_is_text_in_every_view(page, served):
    await start(served, MARKUP, "parrot", MARKUP)
    await sign_in(page, served, f"sessions/{MARKUP}")
    await expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP)
    await expect(page.get_by_label("Live text")).to_have_text(MARKUP)
    await expect(page.locator(".timeline blockquote")).to_have_text(MARKUP)
    await push(button(page, "Approve"))
    await expect(region(page, "Timeline")).to_contain_text(f"ValueError: {MARKUP}")

    for view in "Tree", "Sessions", "Overview":
        await expect(page.locator("main img")).to_have_count(0)
        await go(page, view)
        await expect(page.get_by_role("heading", level=1)).to_contain_text(view, ignore_case=True)
        await expect(page.get_by_role("main")).to_contain_text(MARKUP)

    await start(served, "pay\u202e01", "ask", "well?")
    await expect(region(page, "Needs attention")).to_contain_text(r"pay\u202e01")


async def test_the_overview_charts_turns_and_reports_the_last_recovery(page, served):
    await sign_in(page, served, "overview")
    await expect(region(page, "Last recovery")).to_contain_text("0 sessions with unfinished work")
    await expect(region(page, "Capabilities")).to_contain_text("store")
    latency = page.get_by_role("figure", name="Turn latency").locator("path.line")

    async def charted():
        await output_of(served.runtime.session("s"), "hi")
        return await latency.count()

    await eventually(charted)


async def test_a_capability_that_goes_down_is_announced_with_its_cause(page, serve):
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 %d -\r\nContent-Length: 0\r\n\r\n" % status)
        writer.close()

    status = 200
    async with await asyncio.start_server(answer, "127.0.0.1") as model:
        address = f"127.0.0.1:{model.sockets[0].getsockname()[1]}"
        served = await serve(required_endpoints=[f"http://{address}"], probe_interval=0.2)
        await sign_in(page, served, "overview")
        await expect(region(page, "Capabilities")).to_contain_text(address)

        status = 503

        await expect(alert(page, f"{address} is down.")).to_be_visible()
        await expect(region(page, "Capabilities")).to_contain_text("503")


async def test_the_overview_shows_limits_in_use_and_who_waits(page, serve, world):
    served = await serve(limits={"api": {"concurrency": 1, "per_minute": 50}})
    await start(served, "first", "limited", str(world.folder))
    await world.reached()
    await start(served, MARKUP, "limited", str(world.folder))
    await sign_in(page, served, "overview")

    await expect(region(page, "Shared limits")).to_contain_text("api1 of 11 of 501")
    await push(region(page, "Waiting for a limit").get_by_role("link", name=MARKUP))
    await expect(page.get_by_text("A share of limit 'api', in turn 1.")).to_be_visible()
    await expect(region(page, "Timeline")).to_contain_text("waiting for limit api")


async def test_schedules_show_their_next_time_and_last_outcome_and_can_be_removed(page, served):
    runtime = served.runtime
    await runtime.schedule(MARKUP, MARKUP, session="s", cron="0 9 29 2 *", tz="Europe/Paris")
    await runtime.schedule("often", "hello", session="t", every=0.5)
    await sign_in(page, served, "schedules")
    rare, often = (page.get_by_role("row").filter(has_text=text) for text in (MARKUP, "often"))
    await expect(rare).to_contain_text("0 9 29 2 * (Europe/Paris)in ")
    await expect(often).to_contain_text("succeeded")

    async def replace_and_accept(dialog):
        await runtime.schedule("often", "another", session="t", every=0.5)
        await dialog.accept()

    page.on("dialog", replace_and_accept)
    await push(button(often, "Remove"))
    await expect(toast(page)).to_contain_text("has been replaced")
    await expect(often).to_contain_text("another")
    await push(button(often, "Remove"))
    await expect(often).to_contain_text("removed")
    assert [each.name for each in await runtime.schedules()] == [MARKUP]
