"""A replay takes the path of the first run, and changed code gets past what it no longer asks."""

import asyncio
from contextvars import Context
from functools import partial
from itertools import count

import anyio
import pytest

from tenure.turn.attempt import Attempt
from tenure.turn.channel import AttemptChannel
from tenure.turn.replay.timers import Timeouts
from tests.replay.people import Deploys, approve, approved, asked, started, suspended
from tests.support.sessions import logged, outcome_of, output, payloads
from tests.support.waiting import eventually


class Invoice:
    def __init__(self, number, ledger):
        self.number, self.ledger = number, ledger

    def pay(self):
        self.ledger.append(self.number)
        return f"receipt {self.number}"


async def with_gather(one, items):
    await asyncio.gather(*map(one, items))


async def with_a_task_group(one, items):
    async with asyncio.TaskGroup() as group:
        for item in items:
            group.create_task(one(item))


async def with_anyio(one, items):
    async with anyio.create_task_group() as group:
        for item in items:
            group.start_soon(one, item)


async def with_wait(one, items):
    await asyncio.wait([asyncio.create_task(one(item)) for item in items])


async def with_as_completed(one, items):
    for next_one in asyncio.as_completed(map(one, items)):
        await next_one


@pytest.mark.parametrize(
    "run_all", [with_gather, with_a_task_group, with_anyio, with_wait, with_as_completed]
)
async def test_each_invoice_is_paid_once_in_the_order_of_its_approval(opened, run_all):
    ledger = []

    async def agent(turn):
        async def one(invoice):
            if await turn.approve("pay", preview=invoice.number):
                receipts[invoice.number] = await turn.effect("pay", invoice.pay)

        receipts = {}
        await run_all(one, [Invoice(number, ledger) for number in "abcd"])
        return list(receipts.items())

    async with opened(agent) as runtime:
        assert await approved(runtime, *"cadb") == [[n, f"receipt {n}"] for n in "cadb"]
    assert ledger == list("cadb")


async def test_a_race_has_the_same_winner_on_every_replay(replaying):
    fast_is_in, winners = asyncio.Event(), []

    async def quote(vendor):
        if vendor == "slow":
            await fast_is_in.wait()
        return vendor

    async def agent(turn):
        tasks = [asyncio.create_task(turn.step("quote", quote, v)) for v in ("slow", "fast")]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winners.append([task.result() for task in done])
        fast_is_in.set()
        await asyncio.gather(*tasks)
        await turn.approve("go on")

    async with replaying(agent) as runtime:
        await approved(runtime)
    assert winners == [["fast"], ["fast"]]


async def test_a_set_of_tasks_has_the_same_order_on_every_replay(replaying):
    orders = []

    async def agent(turn):
        tasks = [asyncio.create_task(turn.step("read", str, number)) for number in range(12)]
        done, _ = await asyncio.wait(tasks)
        orders.append([task.result() for task in done])
        await turn.approve("go on")

    async with replaying(agent) as runtime:
        await approved(runtime)
    assert len(orders) == 2 and orders[0] == orders[1]


async def test_a_lock_is_taken_in_the_same_order_on_every_replay(replaying):
    async def agent(turn):
        async def one(name):
            await turn.approve("start", preview=name)
            async with lock:
                taken.append(name)
                await turn.approve("finish", preview=len(taken))

        lock, taken = asyncio.Lock(), []
        await asyncio.gather(*map(one, "ab"))
        return taken

    async with replaying(agent) as runtime:
        assert await approved(runtime, "b", "a", 1, 2) == ["b", "a"]


async def test_a_step_that_the_agent_gave_up_on_does_not_run_on_a_replay(replaying):
    runs = []

    async def slow():
        runs.append("slow")
        await asyncio.Event().wait()

    async def agent(turn):
        loser = asyncio.create_task(turn.step("slow", slow))
        await turn.step("fast", str)
        loser.cancel()
        await turn.approve("go on")

    async with replaying(agent) as runtime:
        await approved(runtime)
    assert runs == ["slow"]


async def test_a_task_that_spins_holds_no_result_back(replaying):
    async def agent(turn):
        step = asyncio.create_task(turn.step("read", str, 1))
        while not step.done():
            await asyncio.sleep(0)
        return step.result()

    async with replaying(agent) as runtime:
        assert (await outcome_of(runtime.session())).output == "1"


def steps_then_a_question(names, runs, paid):
    async def agent(turn):
        async def branch(side):
            for name in names:
                await turn.step(name, lambda *given: runs.append(given), name, side)
            await turn.effect("pay", paid.append, side)

        await asyncio.gather(branch("left"), branch("right"))
        await turn.approve("one", preview=1)
        await turn.approve("two", preview=2)

    return agent


@pytest.mark.parametrize("names", ["xab", "axb", "abx", "a", "b", "", "ba", "xy"])
async def test_adding_or_removing_steps_is_harmless(replaying, names):
    runs, paid = [], []
    agent = Deploys(steps_then_a_question("ab", runs, paid))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        await agent.deploy(runtime, steps_then_a_question(names, runs, paid))
        await approve(session, 1)
        await asked(session, 2)
        moves = len(await payloads(session, "turn.reordered"))
        await approve(session, 2)
        await output(session, "m")
        assert len(await payloads(session, "turn.reordered")) == moves
    assert sorted(paid) == ["left", "right"]
    assert sorted(runs) == [
        (n, side) for n in sorted({*"ab", *names}) for side in ("left", "right")
    ]


async def test_a_race_keeps_its_winner_when_a_step_before_it_is_removed(replaying):
    winners = []

    def code(with_step):
        async def slow():
            if with_step:
                await asyncio.Event().wait()
            return "step"

        async def agent(turn):
            if with_step:
                await turn.step("gone", str)
            racers = [turn.step("slow", slow), turn.step("quick", lambda: "quick")]
            tasks = [asyncio.ensure_future(racer) for racer in racers]
            winners.append(await next(asyncio.as_completed(tasks)))
            await turn.approve("go on")
            await tasks[0]

        return agent

    agent = Deploys(code(True))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await logged(session, "approval.requested")
        await agent.deploy(runtime, code(False))
        await approve(session)
        await output(session, "m")
    assert len(winners) > 1 and set(winners) == {"quick"}


@pytest.mark.parametrize("added", ["step", "approval"])
async def test_a_write_that_no_one_waits_for_does_not_make_a_replay_skip_results(replaying, added):
    orders = []

    def code(is_new):
        async def agent(turn):
            if is_new:
                await (
                    turn.step("added", str) if added == "step" else turn.approve("added", preview=4)
                )
            order = []

            async def first():
                await turn.approve("first", preview=1)
                order.append("first")

            async def second():
                await turn.approve("second", preview=2)
                order.append("second")

            async def leaves_a_write():
                release = asyncio.Event()
                writing = asyncio.create_task(turn.effect("write", write, release))
                await first()
                writing.cancel()
                release.set()

            async def write(release):
                await release.wait()
                turn.state["written"] = True

            await asyncio.gather(second(), leaves_a_write())
            orders.append(order)
            await turn.approve("end", preview=3)

        return agent

    agent = Deploys(code(False))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await logged(session, "approval.requested", 2)
        pending = {each.preview: each.id for each in (await session.snapshot()).pending}
        await session.approve(pending[1])
        await logged(session, "item.completed")
        await approve(session, 2)
        await asked(session, 3)
        await agent.deploy(runtime, code(True))
        await approve(session, *([3] if added == "step" else [3, 4]))
        await output(session, "m")
    assert len(orders) > 1 and all(order == ["first", "second"] for order in orders)


async def test_a_step_that_is_tried_again_after_a_deploy_keeps_the_order(replaying):
    async def old(turn):
        await turn.step("removed", int)
        await asyncio.Event().wait()

    async def new(turn):
        order, looked, overtaken = [], asyncio.Event(), asyncio.Event()

        async def flaky():
            await turn.step("look", int)
            if not looked.is_set():
                looked.set()
                await overtaken.wait()
                raise ConnectionError

        async def one(name, fn):
            await turn.step(name, fn, retries=1)
            order.append(name)
            overtaken.set()

        await asyncio.gather(one("slow", flaky), one("quick", looked.wait))
        await turn.approve("ship")
        return order

    agent = Deploys(old)
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await logged(session, "item.completed")
        await agent.deploy(runtime, new)
        await asked(session)
        await runtime.restart()
        await approve(session)
        assert await output(session, "m") == ["quick", "slow"]


async def test_a_task_inside_a_step_is_not_taken_for_one_outside_it(replaying, patient):
    runs = []

    async def agent(turn):
        async def branch(work):
            await work()

        async def inside():
            await asyncio.sleep(0.05 * (len(runs) > 2))  # Its I/O is slow on the last replay.
            await turn.sleep(0)
            await turn.approve("end", preview="end")

        async def outside():
            await turn.step("first", asyncio.sleep, 0)
            if len(runs) == 1:
                await asyncio.Event().wait()
            await turn.approve("late", preview="late")
            order.append("late")

        async def early():
            await turn.step("second", asyncio.sleep, 0)
            await turn.approve("early", preview="early")
            order.append("early")

        async def step():
            if len(runs) == 1:
                await asyncio.Event().wait()
            await asyncio.gather(branch(inside))

        order = []
        runs.append(turn)
        await asyncio.gather(branch(outside), branch(early), turn.step("around", step))
        return order

    async with replaying(agent, max_waiting=1) as runtime:
        session = await started(runtime)
        await logged(session, "approval.requested")
        await runtime.restart()
        await asked(session, "end")
        await approve(session, "early", "late")
        await runtime.restart()
        await approve(session, "end")
        assert await output(session, "m") == ["early", "late"]


async def test_a_removed_step_is_passed_although_a_heartbeat_runs(replaying):
    def code(with_step):
        async def agent(turn):
            async def heartbeat():
                while True:
                    await asyncio.sleep(0.05)

            beating = asyncio.create_task(heartbeat())
            try:
                if with_step:
                    await turn.step("gone", str)
                return bool(await turn.approve("go on"))
            finally:
                beating.cancel()

        return agent

    agent = Deploys(code(True))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        await agent.deploy(runtime, code(False))
        await approve(session)
        assert await output(session, "m") is True


def refunds(paid, preview):
    async def agent(turn):
        if preview is None or await turn.approve("refund", preview=preview):
            await turn.effect("refund", paid.append, "refund")
        await turn.approve("close", preview="close")

    return agent


@pytest.mark.parametrize("another_question", [False, True])
async def test_a_denied_action_does_not_run_when_the_code_no_longer_asks(
    replaying, another_question
):
    async def unasked(turn):
        others = [turn.approve("refund", preview="another")] if another_question else []
        await asyncio.gather(refunds(paid, None)(turn), *others)

    async def asking(turn):
        await asyncio.gather(refunds(paid, 100)(turn))

    paid, agent = [], Deploys(asking)
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await session.deny((await asked(session, 100)).id)
        closing = await asked(session, "close")
        await agent.deploy(runtime, unasked)
        await session.approve(closing.id)
        if another_question:
            await approve(session, "another")
        result = await session.result("m")
    assert paid == []
    assert "left the recorded path" in result.error and "(denied)" in result.error


@pytest.mark.parametrize("first_answer", ["approve", "deny"])
async def test_a_changed_preview_asks_again_and_the_new_answer_holds(replaying, first_answer):
    def code(preview):
        async def agent(turn):
            granted = await turn.approve("refund", preview=preview)
            await turn.approve("ready", preview="ready")
            if granted:
                await turn.effect("refund", paid.append, preview)

        return agent

    paid, agent = [], Deploys(code(100))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await getattr(session, first_answer)((await asked(session, 100)).id)
        await asked(session, "ready")
        await agent.deploy(runtime, code(200))
        await approve(session, "ready", 200)
        await output(session, "m")
    assert paid == [200]


async def test_a_new_effect_waits_for_those_on_record(replaying):
    paid, amounts = [], count(1)

    async def agent(turn):
        await turn.effect("pay", paid.append, next(amounts))
        await turn.approve("go on")

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await approve(session)
        result = await session.result("m")
    assert paid == [1]
    assert "'pay' with [2]" in result.error and "'pay' with [1]" in result.error


async def test_an_added_question_comes_before_the_results_on_record(replaying):
    def code(with_question):
        async def agent(turn):
            if with_question:
                await turn.approve("first", preview="first")
            await turn.effect("pay", paid.append, "paid")
            await turn.approve("last", preview="last")

        return agent

    paid, agent = [], Deploys(code(False))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await suspended(session)
        await agent.deploy(runtime, code(True))
        await approve(session, "last", "first")
        await output(session, "m")
    assert paid == ["paid"]


FACTORIES = {"none": None, "plain": lambda loop, coro, **kw: asyncio.Task(coro, loop=loop, **kw)}
FACTORIES |= {name: getattr(asyncio, name) for name in dir(asyncio) if name == "eager_task_factory"}


@pytest.mark.parametrize("factory", FACTORIES.values(), ids=FACTORIES)
async def test_what_wait_returns_has_one_order_under_any_task_factory(replaying, factory):
    paid = []

    async def agent(turn):
        done, _ = await asyncio.wait([asyncio.gather(turn.step("load", int, n)) for n in range(8)])
        for at, future in enumerate(done):
            await turn.effect("pay", lambda future=future: paid.extend(future.result()))
            if at == 3:
                await turn.approve("more")

    asyncio.get_running_loop().set_task_factory(factory)
    async with replaying(agent) as runtime:
        await approved(runtime)
    assert paid == list(range(8))


async def test_a_closed_runtime_leaves_the_loop_and_asyncio_as_they_were(replaying):
    loop = asyncio.get_running_loop()
    async with replaying(lambda turn: turn.approve("go on")) as runtime:
        await approved(runtime)
        assert "create_task" in vars(loop)
    assert not {"create_task", "call_at", "call_later", "call_soon"} & vars(loop).keys()


async def test_the_earlier_code_finds_its_order_again_after_a_bad_deploy(replaying):
    bought, x_is_in = [], asyncio.Event()

    def code(shops):
        async def quote(shop):
            await (x_is_in.wait() if shop == "y" else asyncio.sleep(0))

        async def agent(turn):
            async def one(shop):
                await turn.step("quote", quote, shop)
                order.append(shop)
                x_is_in.set()

            order = []
            await asyncio.gather(*map(one, shops))
            await turn.effect("buy", bought.append, order[0])
            await turn.approve("ship")

        return agent

    agent = Deploys(code("yx"))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        await agent.deploy(runtime, code("y"))
        await approve(session)
        assert "left the recorded path" in (await session.result("m")).error
        await agent.deploy(runtime, code("yx"))
        await output(session, (await session.retry()).input_id)
    assert bought == ["x"]


@pytest.mark.parametrize("answer", ["approve", "deny"])
async def test_the_answer_to_another_question_lets_no_denied_action_through(replaying, answer):
    def code(amounts, limit):
        async def agent(turn):
            for amount in amounts:
                if amount < limit or await turn.approve("pay", preview=amount):
                    await turn.effect("pay", paid.append, amount)
            await turn.sleep(3600)

        return agent

    paid, agent = [], Deploys(code([10], 0))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await session.deny((await asked(session, 10)).id)
        await logged(session, "item.started")
        await agent.deploy(runtime, code([900, 10], 100))
        await runtime.advance(3600)
        again = await asked(session, 900)
        await getattr(session, answer)(again.id)
        assert "denied" in (await asked(session, [10])).reason
    assert "asked again" in again.reason and 10 not in paid


async def test_a_late_write_stays_behind_the_calls_that_were_made_before_it(replaying, patient):
    seen, entered, may_end = [], asyncio.Event(), asyncio.Event()

    async def agent(turn):
        async def pay():
            entered.set()
            await may_end.wait()
            turn.state["paid"] = True

        paying = asyncio.create_task(turn.effect("pay", pay))
        await turn.approve("give up", preview="give up")
        paying.cancel()
        await asyncio.sleep(0.05)  # Real I/O.
        seen.append("paid" in turn.state)
        await turn.approve("go on", preview="go on")
        return turn.state["paid"]

    async def open_question(preview):
        pending = (await session.snapshot()).pending
        return next((each for each in pending if each.preview == preview), None)

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await entered.wait()
        await session.approve((await eventually(lambda: open_question("give up"))).id)
        await eventually(lambda: open_question("go on"))
        may_end.set()
        await approve(session, "go on")
        assert await output(session, "m") is True
    assert len(seen) > 1 and not any(seen)


async def test_answers_keep_the_logs_order_behind_a_step_that_a_deploy_has_removed(replaying):
    async def old(turn):
        await turn.step("removed", int)
        await asyncio.Event().wait()

    async def new(turn):
        order = []

        async def one(name):
            await turn.approve(name, preview=name)
            order.append(name)

        await asyncio.gather(one("asked first"), one("answered first"))
        return order

    agent = Deploys(old)
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await logged(session, "item.completed")
        await agent.deploy(runtime, new)
        questions = [await asked(session, name) for name in ("answered first", "asked first")]
        await session.pause()
        await runtime.restart()
        for question in questions:
            await session.approve(question.id)
        await session.resume()
        assert await output(session, "m") == ["answered first", "asked first"]


async def test_a_new_answer_waits_for_older_ones_inside_a_step_behind_a_removed_one(replaying):
    may_go_on = asyncio.Event()

    async def new(turn):
        order = []

        async def ask(*names):
            for name in names:
                await turn.approve(name, preview=name)
                order.append(name)

        async def both():
            await may_go_on.wait()
            await asyncio.gather(ask("first", "second"), ask("third"))
            return order

        return await turn.step("both", both)

    async def old(turn):
        await turn.step("removed", int)
        return await new(turn)

    agent = Deploys(old)
    may_go_on.set()
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await approve(session, "first")
        second, third = await asked(session, "second"), await asked(session, "third")
        may_go_on.clear()
        await agent.deploy(runtime, new)
        await session.approve(second.id)
        await session.approve(third.id)
        may_go_on.set()
        assert await output(session, "m") == ["first", "second", "third"]


async def test_a_result_that_comes_as_a_timeout_fires_is_not_seen_before_it(replaying, monkeypatch):
    changed, fire, held, seen = Attempt.changed, Timeouts._fire, [], []

    def hold_until_both_are_in(attempt, call):
        if seen or not call.finished:
            return changed(attempt, call)
        held.append(partial(changed, attempt, call))
        return held.pop(0)() if len(held) == 2 else None

    def fire_and_tell(timeouts, timer):
        while held:
            asyncio.get_running_loop().call_soon(held.pop(), context=Context())
        fire(timeouts, timer)

    monkeypatch.setattr(Attempt, "changed", hold_until_both_are_in)
    monkeypatch.setattr(Timeouts, "_fire", fire_and_tell)

    async def agent(turn):
        async def work():
            await logged(runtime.session(turn.session_id), "item.completed")
            turn.state["done"] = True

        try:
            async with asyncio.timeout(0.05):
                await turn.step("work", work)
        except TimeoutError:
            seen.append(turn.state.get("done"))
        await turn.approve("end")

    async with replaying(agent) as runtime:
        await approved(runtime)
    assert set(seen) == {None} and len(seen) > 1


async def test_a_joined_result_whose_place_was_lost_comes_after_those_on_record(
    replaying, monkeypatch, patient
):
    """A crash can come between the commit of a join and that of its result's place."""
    note_move, seen = AttemptChannel.note_move, []
    has_begun, may_end, has_read = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def lose_the_place(channel, id, fact):
        if len(seen) > 1 or not fact.get("place"):
            note_move(channel, id, fact)

    monkeypatch.setattr(AttemptChannel, "note_move", lose_the_place)

    async def pay():
        has_begun.set()
        await may_end.wait()

    async def agent(turn):
        seen.append(order := [])

        async def pay_again():
            first = asyncio.create_task(turn.effect("pay", pay))
            await asyncio.sleep(0)
            await has_begun.wait()
            first.cancel()
            await asyncio.wait([first])
            may_end.set()
            await has_read.wait()
            await turn.effect("pay", pay)
            order.append("paid")

        async def read():
            await logged(runtime.session(turn.session_id), "item.completed")
            await asyncio.sleep(0.2 * (len(seen) > 1))
            await turn.step("read", int)
            order.append("read")
            has_read.set()

        await asyncio.gather(pay_again(), read())
        await turn.approve("end")

    async with replaying(agent) as runtime:
        await approved(runtime)
    assert seen[0] == seen[-1] == ["read", "paid"] and len(seen) > 1
