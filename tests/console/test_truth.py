"""What is not known is never shown as empty, and each figure says what it counts."""

import os
import signal

import pytest
from playwright.async_api import expect

import tenure
from tests.console.app import AGENTS
from tests.console.support import (
    APP,
    Line,
    actor,
    alert,
    button,
    go,
    push,
    region,
    sign_in,
    start,
    toast,
)
from tests.protocol.hosts import sidecar
from tests.support.sessions import output_of, question

pytestmark = pytest.mark.asyncio(loop_scope="package")


def figure(page, label):
    return page.locator(".figure").filter(has=page.get_by_text(label, exact=True)).locator("b")


async def test_a_view_says_that_it_is_loading_or_stale_and_a_chart_shows_the_gap(page, served):
    line = await Line().attach(page)
    line.hold("session.list")
    await sign_in(page, served, "overview")
    needs, chart = region(page, "Needs attention"), page.get_by_role("figure", name="Work in hand")
    await expect(figure(page, "Sessions")).to_have_text("0")
    await expect(needs).to_contain_text("Loading…")
    line.release()
    await expect(needs).to_contain_text("Nothing needs a person.")
    await expect(chart.locator("path.line")).to_have_count(2)

    await line.cut()
    await expect(needs).to_contain_text("This is as it was at")
    await expect(chart.locator("figcaption b")).to_have_text(["\N{EN DASH}"] * 2)
    line.is_cut = False
    await expect(chart.locator("path.line")).to_have_count(4)
    await expect(chart.locator("path.gap")).to_have_count(1)
    await expect(needs).not_to_contain_text("This is as it was at")


async def test_no_view_is_empty_for_a_token_that_may_not_read_it(page, served):
    await start(served, "mine", "ask", "well?")
    await sign_in(page, served, "overview", served.new_token(session="mine", staff=True))
    for view in "Overview", "Tree", "Sessions", "Inbox", "Audit", "Schedules", "Workers":
        await go(page, view)
        await expect(page.get_by_role("heading", level=1)).to_contain_text(view, ignore_case=True)
        await expect(page.get_by_text("This could not be read.").first).to_be_visible()
        await expect(page.locator(".empty").filter(has_text="No")).to_have_count(
            int(view == "Tree")  # No restart has been seen.
        )
    await push(page.get_by_role("link", name="mine"))
    await expect(button(page, "Approve")).to_be_visible()


async def test_figures_are_the_tenant_s_own_and_the_list_leads_to_what_waits(page, served):
    runtime, acme = served.runtime, served.runtime.tenant("acme")
    for id in "kept", "old":
        await output_of(runtime.session(id))
    await runtime.session("old").close()
    await runtime.session("old").archive()
    await acme.session("s", agent="ask").send("well?")
    await question(acme.session("s"))
    await sign_in(page, served, "overview")
    await expect(figure(page, "Sessions")).to_have_text(str(len(await runtime.sessions())))
    await expect(figure(page, "Waiting for a person")).to_have_text("0")

    await go(page, "Tenants")
    await expect(page.locator("tbody tr")).to_have_text(["acme10000", "default00000"])
    await page.get_by_label("Only where something waits").check()
    await expect(page.locator("tbody tr")).to_have_count(1)
    await push(page.locator("[data-title='Waiting for a person'] a"))
    await expect(button(page, "Approve")).to_be_visible()


async def test_a_clean_start_reports_the_turns_that_it_resumed(page, serve, home, world):
    async with tenure.open(AGENTS, home=home, shutdown_timeout=0.5) as runtime:
        for id in "ab":
            await runtime.session(id, agent="wait").send(str(world.folder))
        await world.reached(times=2)
    await sign_in(page, await serve(), "overview")
    await expect(region(page, "Last recovery")).to_contain_text("2 sessions with unfinished work")


async def test_a_turn_that_waits_in_quarantine_is_not_shown_as_running(page, serve, home, world):
    async with sidecar(APP, home) as host:
        async with tenure.connect(home=home) as runtime:
            for id in "ab":
                await runtime.session(id, agent="wait").send(str(world.folder))
        await world.reached(times=2)
        await host.crash_and_restart()
        await world.reached(times=4)
    served = await serve(max_active=1)
    await world.reached(times=5)  # Until the first round begins, both of them wait.
    await sign_in(page, served, "tree")
    await expect(
        page.get_by_title("/sessions/default/").filter(has_text="quarantined")
    ).to_be_visible()
    await go(page, "Sessions")
    await push(page.get_by_role("row").filter(has_text="quarantined").get_by_role("link"))

    await expect(page.get_by_role("heading", level=1)).to_contain_text("quarantined")
    await expect(page.locator(".waiting")).to_contain_text("Its round in quarantine")


async def test_a_chosen_actor_stays_when_the_tree_has_no_room_for_it(page, served, world):
    for number in range(50):
        await served.runtime.session(f"s{number}").send("hi")
    await start(served, "zebra", "wait", str(world.folder))
    await (await start(served, "broken", "count", "no number")).result("first")
    await sign_in(page, served, "tree")
    await page.get_by_label("Filter actors").fill("zebra")
    await push(actor(page, "/sessions/default/zebra"))

    await page.get_by_label("Filter actors").press("Escape")
    await expect(actor(page, "/journal")).to_be_visible()
    await page.reload()

    await expect(region(page, "Actor")).to_contain_text("world.py")
    await expect(button(page, "Kill")).to_be_enabled()
    await expect(actor(page, "/sessions/default/zebra")).to_have_count(0)
    await page.get_by_label("In trouble").check()
    await expect(page.get_by_title("/sessions/default/")).to_have_text(["brokenfailed"])


async def test_a_session_that_takes_a_deleted_one_s_id_replaces_it_and_takes_none_of_its_clicks(
    page, served
):
    session = served.runtime.session("s", agent="ask")
    await session.send("the old words")
    await question(session)
    line = await Line().attach(page)
    await sign_in(page, served, "sessions/s")
    await expect(region(page, "Timeline")).to_contain_text("the old words")
    line.hold("session.snapshot")
    await line.holds("session.snapshot")
    await session.delete()
    await session.send("the new words")
    asked = await question(session)
    await push(button(page, "Interrupt"))
    await expect(toast(page)).to_contain_text("that this was meant for has been deleted")
    assert (await session.snapshot()).pending == [asked]
    line.release()

    await expect(region(page, "Timeline")).to_contain_text("the new words")
    await expect(region(page, "Timeline")).not_to_contain_text("the old words")


async def test_the_box_follows_its_message_and_spend_is_topped_up(page, served, world):
    session = served.runtime.session("s", agent="wait", budget={"usd": 1})
    await session.send(str(world.folder))
    await sign_in(page, served, "sessions/s")
    box, said = page.get_by_label("Message", exact=True), page.locator(".composer output")
    for text, answer in ("  ", "nothing to send"), (str(world.folder), "number 1 in the queue"):
        await box.fill(text)
        await box.press("Enter")
        await expect(said).to_contain_text(answer)
    world.open()
    await expect(said).to_have_text("Sent.")

    await region(page, "Spend").get_by_label("usd").fill("0.0025")
    await push(button(page, "Top up"))
    await expect(region(page, "Spend")).to_contain_text("0 usd spent, 1.0025 left")
    assert (await session.snapshot()).turns == 2


async def test_workers_are_listed_and_reloaded_even_when_none_can_start(page, home, tmp_path):
    code = "from tests.console.app import AGENTS"
    (app := tmp_path / "shop.py").write_text(code)
    async with sidecar(f"{app}:AGENTS", home, workers=1) as host:
        await sign_in(page, host, "workers")
        process, phase = page.locator("[data-title=Process]"), page.locator("[data-title=Phase]")
        await expect(phase).to_have_text("serving")
        before = await process.text_content()
        app.write_text("import nosuchmodule")
        os.kill(int(before), signal.SIGKILL)
        await expect(alert(page, "No worker can start.")).to_be_visible()
        await expect(region(page, "Workers")).to_contain_text("nosuchmodule")
        app.write_text(code)
        page.on("dialog", lambda dialog: dialog.accept())

        await push(button(page, "Reload this host"))

        await expect(toast(page)).to_contain_text("The workers run version")
        await expect(phase.first).to_have_text("serving")
        await expect(process.first).not_to_have_text(before)
