"""Results go to their own calls, in the order of the first run, whatever steps come and go."""

import asyncio

import pytest

from tests.replay.people import Deploys, approve, asked, started, suspended
from tests.support.sessions import logged, output, question


def asking(*tasks, before=None):
    """An agent whose tasks each ask some questions. It returns the order of their answers.

    A question that starts with `step` is a step instead, and so is `before`.
    """

    async def agent(turn):
        async def ask(names):
            for name in names:
                if name.startswith("step"):
                    await turn.step(name, asyncio.sleep, 0.05)
                else:
                    await turn.approve(name, preview=name)
                    order.append(name)

        order = []
        await ask([before] if before else [])
        await asyncio.gather(*map(ask, tasks))
        await turn.approve("end", preview="end")
        return order

    return agent


async def test_a_step_that_is_rolled_back_and_deployed_again_changes_no_order(replaying, patient):
    async def stops_after_the_step(turn):
        await turn.step("step", asyncio.sleep, 0.05)
        await asyncio.Event().wait()

    agent = Deploys(stops_after_the_step)
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await logged(session, "item.completed")
        await agent.deploy(runtime, asking(["second"], ["first"]))
        await approve(session, "first", "second")
        await asked(session, "end")
        await agent.deploy(runtime, asking(["second"], ["first"], before="step"))
        await approve(session, "end")
        assert await output(session, "m") == ["first", "second"]


async def test_a_question_that_a_replay_added_keeps_its_place_when_steps_are_added(
    replaying, patient
):
    agent = Deploys(asking(["first", "second"]))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await approve(session, "first")
        second = await asked(session, "second")
        await agent.deploy(runtime, asking(["first", "second", "fourth"], ["third"]))
        await session.approve(second.id)
        await asked(session, "fourth")
        await approve(session, "third", "fourth")
        await asked(session, "end")
        tasks = ["step 2", "first", "second", "fourth"], ["third"]
        await agent.deploy(runtime, asking(*tasks, before="step 1"))
        await approve(session, "end")
        assert await output(session, "m") == ["first", "second", "third", "fourth"]


async def test_a_new_result_does_not_overtake_others_when_a_step_is_rolled_back(replaying):
    def code(*, has_step=False, effect_ends=False):
        async def agent(turn):
            async def ask():
                await turn.approve("first")
                order.append("first")

            async def wait():
                await (asyncio.sleep(0) if effect_ends else asyncio.Event().wait())

            order = []
            if has_step:
                await turn.step("added", int)
            aside = asyncio.create_task(ask())
            await turn.effect("second", wait, idempotent=True)
            order.append("second")
            await aside
            return order

        return agent

    agent = Deploys(code())
    async with replaying(agent, shutdown_timeout=0.05) as runtime:
        session = await started(runtime)
        await logged(session, "item.started")
        first = await question(session)
        await agent.deploy(runtime, code(has_step=True))
        await logged(session, "item.completed")
        await session.approve(first.id)
        await agent.deploy(runtime, code(effect_ends=True))
        assert await output(session, "m") == ["first", "second"]


async def test_a_step_that_has_lost_a_step_ends_after_the_results_on_record(replaying):
    def code(is_new):
        async def agent(turn):
            async def outer():
                if not is_new:
                    await turn.step("removed", int)
                    await turn.receive("never")

            async def work():
                await turn.step("outer", outer)
                order.append("second")

            async def ask():
                await turn.approve("first")
                order.append("first")

            order = []
            await asyncio.gather(work(), ask())
            return order

        return agent

    agent = Deploys(code(is_new=False))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await logged(session, "item.completed")
        first = await asked(session)
        await agent.deploy(runtime, code(is_new=True))
        await session.approve(first.id)
        assert await output(session, "m") == ["first", "second"]


@pytest.mark.parametrize("amount", [(), (5,)], ids=["no data", "equal data"])
@pytest.mark.parametrize("change", ["steps removed", "first step removed", "question added"])
async def test_no_task_gets_the_record_of_one_that_is_yet_to_start(opened, change, amount):
    paid = []

    def code(is_new):
        async def agent(turn):
            def pay(invoice):
                return turn.effect("pay", lambda *_: paid.append(invoice) or invoice, *amount)

            async def pay_later():
                if is_new and change == "question added":
                    await turn.approve("added", preview="added")
                for name in "first", "second":
                    if not is_new and change == "steps removed":
                        await turn.step(name, int)
                    await turn.approve(name, preview=name)
                return await asyncio.create_task(pay("old"))

            async def pay_now():
                return await (pay("new") if is_new else asyncio.sleep(0))

            if not is_new and change == "first step removed":
                await turn.step("removed", int)
            receipts = await asyncio.gather(pay_later(), pay_now())
            await turn.receive("end")
            return receipts

        return agent

    agent = Deploys(code(is_new=False))
    async with opened(agent) as runtime:
        session = await started(runtime)
        await approve(session, "first", "second")
        await suspended(session)
        await agent.deploy(runtime, code(is_new=True))
        await session.signal("end")
        if change == "question added":
            await approve(session, "added")
        assert await output(session, "m") == ["old", "new"]
    assert paid == ["old", "new"]


async def test_an_added_step_does_not_get_the_result_of_a_task_that_starts_later(replaying):
    def code(is_new):
        async def agent(turn):
            def fetch(page):
                return turn.step("fetch", lambda: page)

            async def aside():
                await turn.approve("aside", preview="aside")
                pages.append("aside")

            pages, beside = [], asyncio.create_task(aside())
            if is_new:
                pages.append(await fetch("new"))
            await turn.approve("first", preview="first")
            pages.append(await asyncio.create_task(fetch("old")))
            await beside
            await turn.approve("end", preview="end")
            return pages

        return agent

    agent = Deploys(code(is_new=False))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await approve(session, "first")
        await logged(session, "item.completed")
        await approve(session, "aside")
        await asked(session, "end")
        await agent.deploy(runtime, code(is_new=True))
        await approve(session, "end")
        assert await output(session, "m") == ["new", "old", "aside"]


async def test_an_effect_is_found_although_its_task_is_renamed_and_a_step_removed(replaying):
    paid = []

    def code(is_new):
        async def agent(turn):
            async def pay():
                return await turn.effect("pay", lambda: paid.append("paid") or "receipt")

            async def settle():
                return await pay()

            if not is_new:
                await turn.step("removed", int)
            receipt = await asyncio.create_task(settle() if is_new else pay())
            await turn.approve("end")
            return receipt

        return agent

    agent = Deploys(code(is_new=False))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        await agent.deploy(runtime, code(is_new=True))
        await approve(session)
        assert await output(session, "m") == "receipt"
    assert paid == ["paid"]


@pytest.mark.parametrize("has_paid_both", [True, False])
async def test_a_new_step_that_looks_like_one_of_another_task_changes_no_order(
    replaying, has_paid_both
):
    paid = []

    def code(is_new):
        async def agent(turn):
            async def first():
                if is_new:
                    await turn.step("fetch", lambda: "first")
                await turn.approve("first", preview="first")
                return "first"

            async def second():
                await turn.approve("second", preview="second")
                return await turn.step("fetch", lambda: "second")

            def pay(invoice):
                return turn.effect("pay", lambda: paid.append(invoice) or invoice)

            receipts = {}
            for approved in asyncio.as_completed([*map(asyncio.create_task, (first(), second()))]):
                invoice = await approved
                if receipts and not has_paid_both:
                    await turn.approve("end", preview="end")
                receipts[invoice] = await pay(invoice)
            if has_paid_both:
                await turn.approve("end", preview="end")
            return receipts

        return agent

    agent = Deploys(code(is_new=False))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await approve(session, "first")
        await logged(session, "item.completed")
        await approve(session, "second")
        end = await asked(session, "end")
        await agent.deploy(runtime, code(is_new=True))
        await session.approve(end.id)
        receipts = await output(session, "m")
    assert (paid, receipts) == (["first", "second"], {"first": "first", "second": "second"})


@pytest.mark.parametrize("shared", ["an amount", "a step"])
async def test_no_task_gets_the_record_of_one_that_waits_behind_a_removed_step(replaying, shared):
    paid = []

    def code(is_new):
        async def agent(turn):
            async def pay(invoice):
                amount = [5] if shared == "an amount" else []
                if shared == "a step":
                    await turn.step("rate", str, "EUR")
                return await turn.effect("pay", lambda *_: paid.append(invoice) or invoice, *amount)

            async def pay_later():
                if not is_new:
                    await turn.step("removed", int)
                await turn.approve("first", preview="first")
                return await pay("old")

            receipts = await asyncio.gather(pay_later(), pay("new") if is_new else asyncio.sleep(0))
            await turn.receive("end")
            return receipts

        return agent

    agent = Deploys(code(is_new=False))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await approve(session, "first")
        await suspended(session)
        await agent.deploy(runtime, code(is_new=True))
        await session.signal("end")
        receipts = await output(session, "m")
    assert (paid, receipts) == (["old", "new"], ["old", "new"])


@pytest.mark.parametrize("is_awaited", [False, True])
async def test_a_new_step_goes_before_changes_that_build_on_the_code_after_it(
    replaying, is_awaited
):
    has_list, has_begun = asyncio.Event(), asyncio.Event()

    def code(is_new):
        async def agent(turn):
            async def note():
                has_begun.set()
                turn.state["notes"].append("effect")
                await has_list.wait()

            async def make_list():
                if is_new:
                    await turn.step("added", int)
                turn.state["notes"] = []
                if not is_awaited:
                    noting = asyncio.create_task(turn.effect("note", note))
                    await asyncio.sleep(0)
                    await has_begun.wait()
                    noting.cancel()
                has_list.set()

            await asyncio.gather(
                make_list(), *[turn.effect("note", note) for _ in range(is_awaited)]
            )
            await turn.receive("end")
            return list(turn.state["notes"])

        return agent

    agent = Deploys(code(is_new=False))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await logged(session, "item.completed")
        await agent.deploy(runtime, code(is_new=True))
        await session.signal("end")
        assert await output(session, "m") == ["effect"]
