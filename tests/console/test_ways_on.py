"""There is always a way on, in signing in, on a phone and by keyboard. axe-core checks too."""

import asyncio

import pytest
from playwright.async_api import expect

from tests.console.support import actor, alert, button, paste, push, sign_in, start
from tests.support import npm

pytestmark = pytest.mark.asyncio(loop_scope="package")

AXE = "axe-core@4.10.3"
FAULTS = """async () => (await axe.run({ resultTypes: ["violations"] })).violations.flatMap(
    ({ nodes }) => nodes.map(({ html, failureSummary }) => `${html} ${failureSummary}`))"""


async def test_a_tenant_or_token_that_is_refused_leaves_a_way_on(page, served):
    await page.goto(f"{served.url}/#/sessions/50%-off")
    await paste(page, f" Bearer {served.token} ")
    await expect(page.get_by_text("There is no session '50%-off'.")).to_be_visible()

    await page.get_by_label("Tenant", exact=True).fill("acme/eu")
    await page.keyboard.press("Enter")
    await expect(alert(page, "tenant")).to_be_visible()
    await push(page.get_by_role("link", name="Go to your own tenant"))
    await expect(page.get_by_label("Tenant", exact=True)).to_have_value("default")

    await page.goto(f"{served.url}/?tenant=acme")
    await page.set_viewport_size({"width": 740, "height": 340})
    await expect(button(page, "Sign out")).to_be_in_viewport(ratio=1)
    await push(button(page, "Sign out"))
    await paste(page, served.new_token())
    await expect(page.get_by_label("Tenant", exact=True)).to_have_value("default")


async def test_kill_is_one_tab_from_any_actor(page, served):
    for number in range(20):
        await served.runtime.session(f"s{number}").send("hi")
    await sign_in(page, served, "overview")
    await page.keyboard.press("2")
    await expect(actor(page, "/journal")).to_be_visible()
    for key in "/", "ArrowDown", "End", "Home", "ArrowDown", "ArrowDown":
        await page.keyboard.press(key)
    await expect(actor(page, "/journal")).to_be_focused()
    await actor(page, "/sessions/default/s0").press("Enter")
    await expect(button(page, "Kill")).to_be_enabled()

    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")

    await expect(actor(page, "/sessions/default/s0")).to_contain_text("↻1")


async def test_every_view_passes_axe_in_both_themes_and_fits_a_phone(page, serve, world):
    folder = await asyncio.to_thread(npm.installed, AXE)
    await page.add_init_script(path=folder / "node_modules/axe-core/axe.min.js")
    served = await serve(limits={"api": {"concurrency": 1}})
    id = "a-long-id-" + "x" * 150
    session = await start(served, id, "transfer", "y" * 300)
    await session.send("next")
    await start(served, "table", "book", "A table?")
    await start(served, "broken", "count", "no number")
    await served.runtime.schedule("daily", "hello", session="t", every=86400)
    signs = {
        "overview": "Last recovery",
        "tree?actor=/journal": "Mailbox",
        "sessions": id,
        f"sessions/{id}": "Withdraw",
        "sessions/broken?view=messages": "no number",
        "inbox": "A table?",
        "audit": "Audit",
        "schedules": "daily",
        "workers": "No turn is held",
        "tenants": "Inputs queued",
    }
    await page.goto(served.url)
    await expect(page.get_by_label("Token")).to_be_visible()
    assert await page.evaluate(FAULTS) == []
    await paste(page, served.token)

    faults = []
    for view, sign in signs.items():
        await page.goto(f"{served.url}/#/{view}")
        await expect(page.get_by_role("main")).to_contain_text(sign, ignore_case=True)
        await expect(page.get_by_text("Loading…")).to_have_count(0)
        for width, theme, colour in (1280, "light", "245, 246, 247"), (360, "dark", "14, 17, 20"):
            await page.set_viewport_size({"width": width, "height": 740})
            await page.emulate_media(color_scheme=theme)
            await expect(page.locator("body")).to_have_css("background-color", f"rgb({colour})")
            faults += [f"{view} {theme} {fault}" for fault in await page.evaluate(FAULTS)]
            assert await page.evaluate("() => document.documentElement.scrollWidth") <= width, view
    assert not faults, "\n".join(faults)
