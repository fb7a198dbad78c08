"""The console where it is deployed: on two hosts, behind TLS, in an app, and in Firefox."""

import pytest
from playwright.async_api import expect

import tenure
from tests.console.support import APP, actor, button, go, paste, push, region, sign_in, start
from tests.protocol.hosts import certificates, sidecar
from tests.support.firefox import ENTER, firefox
from tests.support.sessions import node_of, question

pytestmark = pytest.mark.asyncio(loop_scope="package")


async def answer_from_the_overview(page, served):
    """Finds a waiting session, approves its request, and sees the turn end."""
    session = await start(served, "order", "transfer", {"account": 12345678901234567891})
    await question(session)
    await push(region(page, "Needs attention").get_by_role("link", name="order"))
    await expect(page.get_by_role("article")).to_contain_text("12345678901234567891")
    await push(button(page, "Approve"))
    await expect(region(page, "Timeline")).to_contain_text("Turn 1 succeeded")
    assert (await session.result("first")).output[0] is True


async def test_on_two_hosts_it_follows_answers_and_kills_what_the_other_runs(
    postgres_url, page, serve, tmp_path, world
):
    here = await serve(store=postgres_url)
    there = await serve(store=postgres_url, home=tmp_path / "other")
    await sign_in(page, here, "overview")
    await answer_from_the_overview(page, there)

    session = await start(there, "busy", "wait", str(world.folder))
    await world.reached()
    await page.goto(f"{here.url}/#/sessions/busy")
    await expect(region(page, "Stack")).to_contain_text("world.py")
    await push(button(page, "Kill"))
    await expect(region(page, "Timeline")).to_contain_text("Crash: turn 1 was cut off")
    assert (await node_of(there.runtime, session)).restarts == 1

    await go(page, "Tree")
    journal = page.locator('[title^="/hosts/"][title$="/journal"]')
    page.on("dialog", lambda dialog: dialog.accept())
    await push(journal)
    await push(button(page, "Kill"))
    await expect(journal).to_contain_text("↻1")
    await expect(actor(page, "/journal")).not_to_contain_text("↻")


async def test_the_workers_of_another_host_are_listed(postgres_url, page, serve, tmp_path):
    async with sidecar(APP, tmp_path / "other", store=postgres_url, workers=1):
        await sign_in(page, await serve(store=postgres_url), "workers")
        await expect(page.locator("[data-title=Phase]")).to_have_text("serving")
        await push(region(page, "Workers").get_by_role("link"))
        await expect(region(page, "Actor")).to_contain_text("/hosts/")


async def test_behind_tls(page, serve, tmp_path):
    served = await serve(**certificates(tmp_path)[0])
    await page.goto(served.url)
    await paste(page, served.token)
    assert page.url.startswith("https://")
    await answer_from_the_overview(page, served)


async def test_mounted_in_an_application_it_acts_as_that_application_s_user(page, served):
    await page.goto(served.mount(tenure.Grant(role="client", name="ann", staff=True)))
    await answer_from_the_overview(page, served)
    await expect(region(page, "Timeline")).to_contain_text("by ann")


async def test_in_firefox(served, tmp_path):
    session = await start(served, "order", "transfer", {"account": 12345678901234567891})
    await question(session)
    async with firefox(tmp_path / "profile") as tab:
        await tab.go_to(served.url)
        await tab.click("//input[@name='token']")
        await tab.type(served.token + ENTER)
        await tab.click("//main[not(.//p[@aria-busy])]//a[.='order']")  # It has stopped moving.
        tab.errors.clear()  # Before the token was given, the connection was refused.
        await tab.find("//article//pre[contains(., '12345678901234567891')]")
        await tab.click("//button[.='Approve']")
        await tab.find("//main[contains(., 'Turn 1 succeeded')]")
        for view in "Sessions", "Inbox", "Audit", "Schedules", "Workers", "Tenants":
            await tab.click(f"//nav/a[@href='#/{view.lower()}']")
            await tab.find(f"//main[.//h1[contains(., '{view}')]][not(.//p[@aria-busy])]")
        await tab.type("2")
        await tab.click("//button[@title='/sessions/default/order']")
        await tab.click("//button[.='Kill'][not(@aria-disabled)]")
        await tab.find("//button[@title='/sessions/default/order'][contains(., '↻1')]")
    assert not tab.errors
