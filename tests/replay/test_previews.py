"""An approval whose preview changes more than once, as in a rollback or a rolling deploy."""

import asyncio

import pytest

from tests.replay.people import approve, asked, started
from tests.support.sessions import output


class Refunds:
    """Asks once for each of its previews, and pays at the end. `show` changes the previews."""

    def __init__(self, *previews):
        self.previews, self.paid = previews, []

    async def __call__(self, turn):
        waking = asyncio.create_task(self._wake(turn))
        answers = [await turn.approve("refund", preview=preview) for preview in self.previews]
        await turn.approve("ready", preview="ready")
        await turn.effect("pay", self.paid.extend, [each.reason for each in answers if each])
        waking.cancel()

    async def _wake(self, turn):
        while True:
            await turn.approve("wake", preview="wake")

    async def show(self, session, *previews):
        await asked(session, "wake")
        self.previews = previews
        await approve(session, "wake")


async def reply(session, preview, how, reason=None):
    question = await asked(session, preview)
    if how != "wait":
        await getattr(session, how)(question.id, reason=reason)


async def open_refunds(session):
    return [each.preview for each in (await session.snapshot()).pending if each.name == "refund"]


@pytest.mark.parametrize("last", ["old", "newest"])
@pytest.mark.parametrize("second", ["approve", "deny", "wait"])
@pytest.mark.parametrize("first", ["approve", "deny", "wait"])
async def test_only_the_latest_preview_is_open_and_its_answer_holds(replaying, first, second, last):
    agent = Refunds("old")
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await reply(session, "old", first, "first")
        await agent.show(session, "new")
        await reply(session, "new", second, "second")
        await agent.show(session, last)
        await asked(session, last)
        assert await open_refunds(session) == [last]
        await reply(session, last, "approve", "third")
        await approve(session, "ready")
        await output(session, "m")
    assert agent.paid == ["third"]


async def test_no_earlier_answer_is_used_for_a_later_question_that_looks_the_same(replaying):
    agent = Refunds("old", "old")
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await reply(session, "old", "approve", "outdated")
        await reply(session, "old", "approve", "second")
        for preview in ("new", "old", "new"):
            await agent.show(session, preview, "old")
            await reply(session, preview, "approve", "outdated")
        await agent.show(session, "old", "old", "old")
        await reply(session, "old", "approve", "first")
        await reply(session, "old", "approve", "third")
        await approve(session, "ready")
        await output(session, "m")
    assert agent.paid == ["first", "second", "third"]


async def test_a_question_that_is_added_before_another_leaves_that_its_answer(replaying):
    agent = Refunds("old")
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await reply(session, "old", "approve", "old")
        await agent.show(session, "added", "old")
        await reply(session, "added", "approve", "added")
        await approve(session, "ready")
        await output(session, "m")
    assert agent.paid == ["added", "old"]


async def test_a_question_that_is_added_before_another_leaves_that_its_latest_answer(replaying):
    agent = Refunds("old")
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await reply(session, "old", "approve", "outdated")
        for preview in ("new", "old"):
            await agent.show(session, preview)
            await reply(session, preview, "approve", "outdated" if preview == "new" else "latest")
        await agent.show(session, "added", "old")
        await reply(session, "added", "approve", "added")
        await approve(session, "ready")
        await output(session, "m")
    assert agent.paid == ["added", "latest"]


async def test_a_new_preview_that_is_asked_again_by_a_retry_still_stands_for_the_old(replaying):
    paid, preview = [], "old"

    async def agent(turn):
        await turn.approve("start", preview="start")
        async with asyncio.timeout(0.05 if (preview, turn.number) == ("new", 1) else None):
            await turn.approve("refund", preview=preview)
        await turn.approve("ready", preview="ready")
        await turn.effect("pay", paid.append, preview)

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await approve(session, "start", "old")
        ready = await asked(session, "ready")
        preview = "new"
        await session.approve(ready.id)
        assert "TimeoutError" in (await session.result("m")).error
        retry = await session.retry()
        await approve(session, "new")
        await output(session, retry.input_id)
    assert paid == ["new"]
