"""Finding sessions and decisions, reading a conversation, and acting on many at once."""

import asyncio
from base64 import b64decode

import pytest
from playwright.async_api import expect

from tenure import File
from tests.console.support import button, go, push, region, sign_in, start
from tests.extensions.support import hello, install
from tests.support.sessions import outcome_of, output_of, question

pytestmark = pytest.mark.asyncio(loop_scope="package")

PIXEL = b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
FIRST, LAST = "שלום", "עולם"
WORDS = "Words that were said"


def listed(page):
    return page.get_by_role("table").get_by_role("link")


async def test_sessions_are_found_by_each_filter_and_the_address_keeps_it(page, served):
    runtime = served.runtime
    for number in range(53):
        await output_of(runtime.session(f"s{number:02}", agent="chat"), "hi")
    order = runtime.session("Order-7", agent="chat", metadata={"user": "ann", "tier": 2})
    await outcome_of(order, "fail")
    await output_of(order, "My café never came")
    await sign_in(page, served, "sessions")
    ids, total = listed(page), page.locator(".total")
    await expect(total).to_have_text("1 to 50 of 54 sessions")
    await expect(ids.first).to_have_text("Order-7")

    await page.get_by_label("Order", exact=True).select_option("id")
    await expect(ids.nth(1)).to_have_text("s00")
    await push(button(page, "Next"))
    await expect(total).to_have_text("51 to 54 of 54 sessions")
    await push(ids.last)
    await expect(page.get_by_role("heading", level=1)).to_contain_text("s52")
    await page.go_back()
    await expect(ids).to_have_text(["s49", "s50", "s51", "s52"])

    for label, text in [
        (WORDS, "CAFE came "),
        (WORDS, "order-7 "),
        ("Id starts with", "Ord "),
        ("Metadata", "user=ann"),
        ("Metadata", '{"tier": 2}'),
    ]:
        await page.get_by_label(label).fill(text)
        await expect(ids).to_have_text(["Order-7"])
        await page.keyboard.press("Escape")
        await expect(ids).to_have_count(50)
    await page.get_by_label("Metadata").fill("ann")
    await expect(page.get_by_text("Write the metadata as user=ann")).to_be_visible()
    await page.keyboard.press("Escape")

    await page.get_by_label("Outcome").select_option("failed")
    await page.get_by_label("When that turn ended").select_option("hour")
    await page.get_by_label("Agent").fill("chat")
    await page.reload()
    await expect(ids).to_have_text(["Order-7"])
    await expect(page.get_by_label("Agent")).to_have_value("chat")
    await page.get_by_label("When that turn ended").select_option("between")
    await page.get_by_label("Until").fill("2020-01-01T09:00")
    await expect(total).to_have_text("0 sessions")
    await page.go_back()
    await expect(total).to_have_text("1 session")


async def test_failed_sessions_are_retried_after_a_preview_with_a_result_for_each(page, served):
    sessions = {id: served.runtime.session(id, agent="chat") for id in "abcd"}
    for session in sessions.values():
        await outcome_of(session, "fail")
    await sign_in(page, served, "sessions")
    await push(page.get_by_role("checkbox", name="Tick a"))
    await push(button(page, "Retry the 1 ticked…"))
    preview = region(page, "Preview and results")
    await expect(preview.get_by_role("link")).to_have_text(["a"])
    await expect(preview).to_be_focused()
    await push(button(page, "Cancel"))

    await push(button(page, "Retry all 4 failed…"))
    await expect(preview.get_by_role("link")).to_have_text(["d", "c", "b", "a"])
    await expect(preview.locator(".error")).to_have_text(["ValueError: It was told to."] * 4)
    await sessions["d"].pause()
    await outcome_of(sessions["b"], "fail")  # Another turn than the one in the preview.
    await push(button(page, "Retry 4 sessions"))

    await expect(preview.get_by_role("status")).to_have_text("2 done, 2 not done by this.")
    results = ["is paused or busy", "runs again", "meant for turn 1", "runs again"]
    await expect(preview.locator(".result")).to_contain_text(results)
    policies = {
        id: [event.payload.get("policy") async for event in session.events()].count("retry")
        for id, session in sessions.items()
    }
    assert policies == {"a": 1, "b": 0, "c": 1, "d": 1}


async def test_the_inbox_is_oldest_first_across_pages_and_denies_many_at_once(page, served):
    ids = [f"s{number:03}" for number in reversed(range(104))]
    asked = [await question(await start(served, id, "transfer", {"to": id})) for id in ids]
    await sign_in(page, served, "inbox", served.new_token(name="ada"))
    links = page.get_by_role("article").get_by_role("link")
    await expect(links).to_have_text(ids[:100])
    await expect(page.get_by_text("104 open, oldest first")).to_be_visible()
    await push(button(page, "Next"))
    await expect(links).to_have_text(ids[100:])

    await page.get_by_role("article").last.get_by_label("Reason").fill("Its own")
    await push(page.get_by_role("checkbox", name="Tick all"))
    await push(button(page, "Deny the ticked…"))
    preview = region(page, "Preview and results")
    await expect(preview.locator("pre")).to_contain_text(ids[100:])
    await expect(preview).to_be_focused()
    await served.runtime.session("s003").deny(asked[100].id)
    await served.runtime.session("s002").approve(asked[101].id)
    await preview.get_by_label("Reason for all").fill("Not today")
    await push(button(page, "Deny 4 requests"))

    results = ["Already denied by local", "it was approved by local", "Denied.", "Denied."]
    await expect(preview.locator(".result")).to_contain_text(results)
    for id, reason in ("s001", "Not today"), ("s000", "Its own"):
        denied = await served.runtime.session(id).result("first")
        assert denied.output == [False, "ada", reason, None]
    assert await served.runtime.pending() == asked[:100]


async def test_the_audit_finds_decisions_among_any_sessions(page, serve, home, tmp_path):
    home.mkdir(mode=0o700)
    install(home, hello(tmp_path / "hello"))
    served = await serve()
    await asyncio.gather(*(served.runtime.session(f"a{number}").create() for number in range(600)))
    for id in "z-first", "z-second":
        await (await start(served, id, "greet", "Ada")).result("first")
    await sign_in(page, served, "audit")
    await expect(listed(page).first).to_have_text("z-second")
    await expect(listed(page).last).to_have_text("z-first")

    changes = region(page, "Changes to extensions, grants and trust")
    await expect(changes.locator("[data-title=Change]")).to_contain_text(["allow"])

    await page.get_by_role("searchbox").fill("HELLO.gr first")
    await expect(changes).to_contain_text("No change matches.")
    await expect(listed(page).first).to_have_text("z-first")
    await expect(page.get_by_role("row").nth(1)).to_contain_text("allow")
    await page.get_by_label("Decision").select_option("deny")
    await expect(page.get_by_text("No decision matches")).to_be_visible()
    await go(page, "Inbox")
    await page.go_back()
    await expect(page.get_by_role("searchbox")).to_have_value("HELLO.gr first")
    await expect(page.get_by_label("Decision")).to_have_value("deny")


async def test_a_long_conversation_is_searched_and_opened_at_any_turn(page, served):
    session = served.runtime.session("long", agent="chat")
    for number in range(1, 301):
        await output_of(session, "A Crème brûlée (2)" if number == 12 else f"message {number}")
    await sign_in(page, served, "sessions/long")
    await push(button(page, "Messages"))
    turns = region(page, "Conversation").get_by_role("listitem")
    await expect(turns.last).to_contain_text("message 300")
    await expect(turns.last).to_be_in_viewport()
    await output_of(session, "one more")
    await expect(turns.last).to_contain_text("Agentone more")

    await page.get_by_label("Search the messages").fill("BRULEE creme (2")
    await expect(turns).to_have_count(1)
    await expect(turns.locator("mark")).to_have_text(["Crème", "brûlée", "(2"] * 2)
    await push(button(page, "Turn 12"))
    await expect(turns.nth(1)).to_contain_text("message 13")

    await page.get_by_role("spinbutton", name="Turn").fill("200")
    await page.keyboard.press("Enter")
    await page.reload()
    await expect(turns.first).to_contain_text("message 200")
    await expect(turns.first).to_be_in_viewport()
    await push(button(page, "Earlier turns"))
    await expect(turns.last).to_contain_text("message 199")
    await push(button(page, "Later turns"))
    await expect(turns.first).to_contain_text("message 200")


async def test_messages_show_their_images_and_read_rightly_in_any_script(page, served):
    session = served.runtime.session("chat", agent="chat")
    drawing = File(b"<svg onload='alert(1)'/>", "image/svg+xml", "plan.svg")
    elsewhere = File("https://example.com/far.png")
    await output_of(session, "```please cancel order 77\nthanks")
    await output_of(session, ["Look", File(PIXEL, name="dot.png"), drawing, elsewhere])
    await output_of(
        session, f"\u200f{FIRST} Tenure {LAST}\nHello <b>there</b>\n```py\nx = '\u202e'\n```"
    )
    await sign_in(page, served, "sessions/chat")
    await push(button(page, "Messages"))
    messages = region(page, "Conversation")

    await expect(messages.locator("pre").first).to_have_text("please cancel order 77 thanks")
    await expect(messages.get_by_role("img")).to_have_count(1)
    await expect(messages.get_by_alt_text("dot.png")).to_have_js_property("naturalWidth", 1)
    await expect(messages.get_by_role("link", name="far.png")).to_be_visible()
    await push(button(messages, "Load"))
    await expect(messages.get_by_role("link", name="Save")).to_have_attribute(
        "download", "plan.svg"
    )

    text = messages.locator(".prose").last
    await expect(text).to_contain_text("Hello <b>there</b>")
    await expect(text).not_to_contain_text(r"\u200f")
    await expect(text.locator("pre")).to_have_text(r"x = '\u202e'")
    left_edges = """(element, words) => words.map((word) => {
        const [range, node] = [new Range(), element.firstChild];
        range.setStart(node, node.data.indexOf(word));
        range.setEnd(node, node.data.indexOf(word) + word.length);
        return range.getBoundingClientRect().left;
    })"""
    first, last, hello_, there = await text.evaluate(left_edges, [FIRST, LAST, "Hello", "there"])
    assert first > last
    assert hello_ < there
