"""A click does what was on the screen, once."""

import pytest
from playwright.async_api import expect

from tests.console.support import Line, actor, button, go, push, region, sign_in, start, toast
from tests.support.sessions import node_of, payloads, question, questions
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="package")


async def spot_of(control):
    await control.hover()
    box = await control.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def test_a_double_click_withdraws_interrupts_and_kills_once(page, served, world):
    text = str(world.folder)
    session = await start(served, "busy", "wait", text)
    for id in "abc":
        await session.send(text, input_id=id)
    await sign_in(page, served, "sessions/busy")

    for label, said in ("Withdraw", "Withdrawn"), ("Interrupt", "Turn 1 was"), ("Kill", "Killed"):
        control = button(page, label).first
        await expect(control).to_be_enabled()
        await page.mouse.move(0, 0)
        await control.dblclick(delay=100)
        await expect(toast(page)).to_contain_text(said)
        await expect(page.locator("[data-action^=Pause]")).to_be_enabled()
        if label == "Withdraw":  # Its row stays for as long as the pointer does.
            await expect(page.locator(".gone").get_by_role("button")).to_be_disabled()

    snapshot = await session.snapshot()
    assert (snapshot.running, snapshot.queue) == (["b"], ["c"])
    assert (await served.runtime.diagnostics())["counters"]["restarts"]["session"] == 1


async def test_a_page_that_is_behind_cannot_act_on_the_next_turn_or_actor(page, served, world):
    session = await start(served, "busy", "wait", str(world.folder))
    await session.send(str(world.folder), input_id="second")
    line = await Line().attach(page)
    await sign_in(page, served, "sessions/busy")
    await expect(button(page, "Kill")).to_be_enabled()
    line.hold("session.snapshot", "supervision.tree")
    await line.holds("session.snapshot")
    await line.holds("supervision.tree")
    await session.interrupt()
    await world.reached(times=2)
    await served.runtime.kill("/sessions/default/busy")

    await push(button(page, "Interrupt"))
    await expect(toast(page)).to_contain_text("This was meant for turn 1")
    await push(button(page, "Kill"))
    await expect(toast(page)).to_contain_text("has restarted or ended since")

    assert len(await payloads(session, "turn.cancelling")) == 1
    assert (await eventually(lambda: node_of(served.runtime, session))).restarts == 1


async def test_an_answered_card_keeps_its_place(page, served):
    session = await start(served, "s", "both", "go")
    await questions(session, 2)
    await sign_in(page, served, "sessions/s")
    first = page.get_by_role("article").first
    spot = await spot_of(button(first, "Approve"))

    await page.mouse.click(*spot)
    await expect(first.get_by_role("group")).to_have_attribute("disabled", "")
    await page.mouse.click(*spot)

    await expect(page.get_by_role("article")).to_have_count(2)
    await push(button(page.get_by_role("article").last, "Deny"))
    assert sorted((await session.result("first")).output) == [False, True]


async def test_a_button_that_has_just_come_under_the_pointer_takes_no_click(page, served, world):
    session = await start(served, "busy", "wait", str(world.folder))
    await session.send(str(world.folder))
    await page.add_init_script("Date.now = () => 0")
    await sign_in(page, served, "sessions/busy")
    spot = await spot_of(button(page, "Interrupt"))
    await session.interrupt()
    await expect(page.get_by_text("The end of step 'ponder' in turn 2.")).to_be_visible()

    await page.mouse.click(*spot)
    await expect(toast(page)).to_contain_text("only just come under the pointer")
    await page.evaluate("() => { Date.now = () => 2000; }")
    await page.mouse.click(*spot)
    await expect(toast(page)).to_have_text("Turn 2 was told to stop.")


async def test_the_card_shows_the_change_that_will_be_sent_and_keeps_it(page, served):
    session = await start(served, "s", "transfer", {"usd": 42})
    await sign_in(page, served, "sessions/s")
    card = page.get_by_role("article")
    await push(card.get_by_text("Change the request"))
    await card.get_by_label("The changed request").fill("null")
    await push(button(card, "Approve as changed"))
    await expect(toast(page)).to_contain_text("cannot be changed to null")
    await question(session)

    await card.get_by_label("The changed request").fill('{"usd": 4200}')
    await page.get_by_label("Message", exact=True).fill("half a thought")
    await go(page, "Tree")
    await page.go_back()
    await page.reload()

    await expect(card.locator("dd pre")).to_have_text(['{ "usd": 42 }', '{ "usd": 4200 }'])
    await expect(page.get_by_label("Message", exact=True)).to_have_value("half a thought")
    await push(button(card, "Approve as changed"))
    assert (await session.result("first")).output[-1] == {"usd": 4200}


async def test_on_a_phone_a_filter_closes_the_panel_and_a_kill_above_a_session_asks(page, served):
    await start(served, "needle", "ask", "well?")
    await page.set_viewport_size({"width": 360, "height": 640})
    await sign_in(page, served, "tree")
    asked = []
    page.on("dialog", lambda dialog: asked.append(dialog.message) or dialog.dismiss())
    await push(actor(page, "/journal"))
    await push(button(page, "Kill"))
    assert await eventually(lambda: asked) == ["Kill /journal?"]

    await page.get_by_label("Filter actors").fill("needle")
    await expect(button(page, "Kill")).to_have_count(0)
    await expect(actor(page, "/sessions/default/needle")).to_contain_text("needs a person")
    await actor(page, "/sessions/default/needle").click()
    await push(button(region(page, "Actor"), "Close"))
    await expect(button(page, "Kill")).to_have_count(0)
    assert not (await served.runtime.diagnostics())["counters"]["restarts"]["journal"]
