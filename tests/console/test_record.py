"""The console says who did what: whose answer counted, and their reasons, edits and drops."""

import pytest
from playwright.async_api import expect

from tenure.api.service import Caller
from tests.console.support import Line, button, go, push, region, sign_in, start, toast
from tests.extensions.support import set_policy
from tests.extensions.test_consent import BANK, RULE
from tests.support.sessions import question

pytestmark = pytest.mark.asyncio(loop_scope="package")


def as_user(served, name, id):
    return served.host.runtime(Caller(name=name)).session(id)


def card_of(page, id):
    return page.get_by_role("article").filter(has=page.get_by_role("link", name=id, exact=True))


async def test_a_late_answer_is_told_whose_counted_and_each_card_says_how_it_closed(page, served):
    asked = {}
    for id in "same", "other", "changed", "gone":
        asked[id] = (await question(await start(served, id, "transfer", {"usd": 42}))).id
    await served.runtime.session("same").pause()
    line = await Line().attach(page)
    await sign_in(page, served, "inbox", served.new_token(name="ada"))
    same, other, changed, gone = (card_of(page, id) for id in asked)
    await expect(same).to_contain_text("is paused")
    await expect(other).not_to_contain_text("is paused")
    line.hold("pending.list")
    await line.holds("pending.list", readings=2)  # The inbox, and the count beside its tab.

    await as_user(served, "bob", "same").approve(asked["same"], reason="Known customer")
    await as_user(served, "bob", "other").deny(asked["other"])
    await as_user(served, "cy", "changed").approve(asked["changed"], arguments={"usd": 7})
    await as_user(served, "dee", "gone").interrupt()
    await same.get_by_label("Reason").fill("Mine")
    await push(button(same, "Approve"))
    await expect(toast(page)).to_contain_text("Already approved by bob. Nothing of your answer")
    await push(button(other, "Approve"))
    await expect(toast(page)).to_contain_text("it was denied by bob")
    line.release()

    await expect(same.locator(".record")).to_contain_text("Approved by bob")
    await expect(same.locator(".record")).to_contain_text("Known customer")
    await expect(other.locator(".record")).to_contain_text("Denied by bob")
    await expect(gone.locator(".record")).to_contain_text("Withdrawn by dee")
    await expect(changed.locator("dd pre").last).to_contain_text('"usd": 7')
    await push(changed.get_by_role("link"))
    approved = region(page, "Timeline").get_by_role("listitem").filter(has_text="Approved by cy")
    await expect(approved).to_contain_text("“transfer”, changed to")
    await expect(approved.locator("pre")).to_contain_text('"usd": 7')


async def test_an_effect_whose_turn_is_over_is_not_offered_to_run_again(page, serve, world):
    served = await serve(cancel_timeout=0.2)
    session = await start(served, "order", "refund", str(world.folder))
    await world.reached()
    await session.interrupt()
    await session.result("first")
    doubt = await question(session)
    await sign_in(page, served, "sessions/order", served.new_token(role="operator", name="ada"))
    card = page.get_by_role("article")
    await expect(card.get_by_role("button")).to_have_text(
        ["It took place", "It did not take place"]
    )

    await card.get_by_label("Reason").fill("The bank has no trace")
    await push(button(card, "It did not take place"))

    await expect(toast(page)).to_contain_text("It will not run, since its turn is over.")
    entry = region(page, "Timeline").get_by_role("listitem").filter(has_text="not done by ada")
    for text in "It will not run", "The bank has no trace", doubt.action_id:
        await expect(entry).to_contain_text(text)


async def test_whoever_asked_for_a_consent_is_offered_only_to_deny_it(page, serve, home):
    home.mkdir(mode=0o700)
    set_policy(home, BANK + RULE)
    served = await serve()
    token = served.new_token(name="ada")
    wire = await served.wire(token=token)
    await wire.call("session.sendMessage", sessionId="hers", agent="pay", content="go")
    await question(await start(served, "other", "pay", "go"))
    await sign_in(page, served, "sessions/hers", token)
    await expect(card_of(page, "hers").get_by_role("button")).to_have_text(["Deny"])
    await expect(card_of(page, "hers")).to_contain_text("token:ada asked for this consent")

    await go(page, "Inbox")
    await push(page.get_by_role("checkbox", name="Tick all"))
    await expect(button(page, "Approve")).to_have_count(1)
    await push(button(page, "Approve the ticked…"))
    await expect(region(page, "Preview and results").get_by_role("link")).to_have_text(["other"])


async def test_a_dropped_input_and_an_interrupted_answer_keep_their_text(page, served, world):
    session = await start(served, "chat", "muse", str(world.folder))
    await world.reached()
    await session.send("Never mind", input_id="second")
    await as_user(served, "bob", "chat").withdraw("second")
    await session.interrupt()
    await sign_in(page, served, "sessions/chat")

    entries = region(page, "Timeline").get_by_role("listitem")
    admitted, dropped = (entries.filter(has_text="Never mind").nth(at) for at in (0, 1))
    await expect(dropped).to_contain_text("Input dropped by bob")
    await expect(admitted).to_contain_text("dropped · policy queue")
    await expect(entries.filter(has_text="Turn 1 cancelled")).to_contain_text("Let me think")
    await push(button(page, "Messages"))
    await expect(region(page, "Conversation")).to_contain_text("it was interruptedLet me think")
