"""A replay keeps to its path while a step that has calls on record is kept from running."""

import asyncio

import pytest

from tenure.kernel.transaction import Directive
from tenure.testing import throwaway
from tenure.turn.frames import current
from tests.replay.people import approve, asked, started, suspended
from tests.support.sessions import log, logged, output

IN_THE_LOG = ["first", "second", "last"]

pytestmark = pytest.mark.usefixtures("patient")


class TwoTasks:
    """One task asks twice inside a step. The other asks once, and then pays."""

    def __init__(self):
        self.has_begun, self.may_start = asyncio.Event(), asyncio.Event()
        self.may_start.set()
        self.paid = []

    async def __call__(self, turn):
        order = []

        async def ask(name):
            await turn.approve(name, preview=name)
            order.append(name)

        async def review():
            await asyncio.sleep(0.05)
            await ask("first")
            await ask("last")

        async def pay():
            await ask("second")
            await turn.effect("pay", self.paid.append, "paid")

        self.attempt = current.get().attempt
        self.has_begun.set()
        await self.may_start.wait()
        await asyncio.gather(turn.step("review", review), pay())
        return order

    async def replay_up_to_the_step(self, runtime, session, *, answered):
        """Gives the second question, which may be `answered` before the replay starts."""
        await approve(session, "first")
        await asked(session, "last")
        second = await asked(session, "second")
        await session.pause()
        await runtime.restart()
        if answered:
            await session.approve(second.id)
        else:
            await session.approve((await asked(session, "last")).id)
        self.may_start.clear()
        self.has_begun.clear()
        await session.resume()
        await self.has_begun.wait()
        return second


async def test_a_pause_that_stops_a_replay_before_a_step_does_not_fail_it(opened):
    agent = TwoTasks()
    async with opened(agent) as runtime:
        session = await started(runtime)
        await agent.replay_up_to_the_step(runtime, session, answered=True)
        await session.pause()
        agent.may_start.set()
        await suspended(session)
        await session.resume()
        await approve(session, "last")
        assert await output(session, "m") == IN_THE_LOG
    assert agent.paid == ["paid"]


async def test_a_long_pause_does_not_put_a_new_answer_before_those_on_record(opened, monkeypatch):
    agent = TwoTasks()
    async with opened(agent) as runtime:
        session = await started(runtime)
        second = await agent.replay_up_to_the_step(runtime, session, answered=False)
        await session.pause()
        await session.approve(second.id)
        agent.may_start.set()
        await suspended(session)
        now = agent.attempt.env.now
        monkeypatch.setattr(agent.attempt.env, "now", lambda: now() + 3600)
        await session.resume()
        assert await output(session, "m") == ["first", "last", "second"]


async def test_a_replay_that_is_to_move_sees_a_step_through_that_has_begun(replaying):
    agent = TwoTasks()
    async with replaying(agent) as runtime:
        session = await started(runtime)
        second = await agent.replay_up_to_the_step(runtime, session, answered=False)
        await session.approve(second.id)
        agent.attempt.direct(Directive("move"))
        agent.may_start.set()
        await output(session, "m")
        story = [e.payload.get("reason", e.payload.get("name")) for e in await log(session)]
    assert "review" not in story[story.index("moved") :]
    assert agent.paid == ["paid"]


async def test_a_childs_replay_waits_for_its_parent_to_pay_for_a_steps_time():
    child = TwoTasks()

    async def parent(turn):
        return await turn.child("child", "go")

    async with throwaway({"parent": parent, "child": child}) as runtime:
        session = runtime.session(agent="parent", budget={"seconds": 3600})
        await session.send("go", input_id="m")
        [call] = [each for each in await logged(session, "item.started") if each["kind"] == "child"]
        await child.has_begun.wait()
        own = runtime.session(call["session"])
        await child.replay_up_to_the_step(runtime, own, answered=True)
        child.may_start.set()
        await approve(own, "last")
        assert await output(session, "m") == IN_THE_LOG
    assert child.paid == ["paid"]
