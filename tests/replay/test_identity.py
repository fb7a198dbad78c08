"""A call never gets another's result or action id, and trying again repeats no finished effect."""

import asyncio
import threading
from contextlib import suppress
from dataclasses import InitVar, dataclass
from functools import partial
from itertools import count

import pydantic
import pytest

import tenure
from tenure.testing import crash_at_every_call
from tenure.turn import environment
from tenure.turn.replay import replay, unblocking
from tests.replay.people import Deploys, approve, approved, asked, started
from tests.support.sessions import log, logged, outcome_of, output, output_of, payloads, question


class Mail:
    def __init__(self, send, to):
        self._send, self.to, self.secret = send, to, "hunter2"

    async def send(self):
        return await self._send(self.to)


FORMS = {
    "lambda": lambda turn, send, to, **how: turn.effect("mail", lambda: send(to), **how),
    "method": lambda turn, send, to, **how: turn.effect("mail", Mail(send, to).send, **how),
    "object": lambda turn, send, to, **how: turn.effect("mail", Mail.send, Mail(send, to), **how),
    "partial": lambda turn, send, to, **how: turn.effect(
        "mail", partial(Mail.send, Mail(send, to)), **how
    ),
}
each_form = pytest.mark.parametrize("mail", FORMS.values(), ids=FORMS)


def failing(*errors):
    left = list(errors)

    def fail():
        if left:
            raise left.pop(0)

    return fail


@each_form
async def test_lookalikes_keep_their_results_when_real_io_reorders_them(replaying, mail):
    sent, runs = [], count()

    async def send(to):
        sent.append(to)
        return f"sent to {to}"

    async def agent(turn):
        async def one(to, pause):
            await asyncio.sleep(pause)
            return await mail(turn, send, to)

        pauses = (0.05, 0) if next(runs) else (0, 0.05)
        results = await asyncio.gather(*map(one, "ab", pauses))
        await turn.approve("go on")
        return results

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await approve(session)
        assert await output(session, "m") == ["sent to a", "sent to b"]
        assert "hunter2" not in repr(await log(session))
    assert sorted(sent) == ["a", "b"]


@pytest.mark.parametrize("change", ["renamed", "reordered", "wrapped"])
async def test_a_task_that_has_moved_is_known_by_its_calls(replaying, change):
    sent = []

    async def send(to):
        sent.append(to)
        return to

    async def one(turn, to):
        await turn.approve("mail", preview=to)
        return await turn.effect("mail", lambda: send(to))

    async def renamed(turn, to):
        return await one(turn, to)

    async def wrapped(turn, to):
        return await asyncio.create_task(one(turn, to))

    def code(branch, order):
        async def agent(turn):
            results = await asyncio.gather(*(branch(turn, to) for to in order))
            return dict(zip(order, results, strict=True))

        return agent

    agent = Deploys(code(one, "abc"))
    changed = {"renamed": (renamed, "abc"), "reordered": (one, "cab"), "wrapped": (wrapped, "abc")}
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await approve(session, "b")
        await logged(session, "item.completed")
        await agent.deploy(runtime, code(*changed[change]))
        await approve(session, "c", "a")
        assert await output(session, "m") == {to: to for to in "abc"}
    assert sent == ["b", "c", "a"]


@pytest.mark.parametrize("keyed", [False, True])
async def test_lookalikes_from_tasks_with_no_place_need_a_key(replaying, keyed):
    sent = []

    async def agent(turn):
        def in_a_thread():
            for to in "ab":
                mail = turn.effect("mail", lambda to=to: sent.append(to), key=to if keyed else None)
                asyncio.run_coroutine_threadsafe(mail, loop).result()

        loop = asyncio.get_running_loop()
        await asyncio.to_thread(in_a_thread)

    async with replaying(agent) as runtime:
        result = await outcome_of(runtime.session())
    assert sent == (["a", "b"] if keyed else ["a"])
    assert result.error is None if keyed else "key=" in result.error


@each_form
@pytest.mark.parametrize("second", ["alice", "bob"])
async def test_only_the_same_call_joins_one_that_timed_out(replaying, mail, second):
    sent, timed_out = [], asyncio.Event()

    async def send(to):
        sent.append(to)
        await timed_out.wait()
        return f"sent to {to}"

    async def agent(turn):
        with suppress(TimeoutError):
            async with asyncio.timeout(0.05):
                await mail(turn, send, "alice")
        timed_out.set()
        result = await mail(turn, send, second)
        await turn.approve("go on")
        return result

    async with replaying(agent) as runtime:
        assert await approved(runtime) == f"sent to {second}"
    assert sent == sorted({"alice", second})


async def test_a_loop_variable_is_read_when_the_call_is_made(replaying):
    sent, timed_out = [], asyncio.Event()

    async def agent(turn):
        async def send():
            sent.append(to)
            await timed_out.wait()

        for to in ("alice", "bob"):  # noqa: B007
            with suppress(TimeoutError):
                await asyncio.wait_for(turn.effect("mail", send), 0.05)
        timed_out.set()

    async with replaying(agent) as runtime:
        await output_of(runtime.session())
    assert sent == ["alice", "bob"]


@pytest.mark.parametrize("inside", ["nothing", "a step", "a child"])
async def test_a_task_group_that_is_tried_again_pays_once(replaying, inside):
    paid, stock, paying, failed = [], failing(ConnectionError()), asyncio.Event(), asyncio.Event()

    async def pay():
        paid.append("paid")
        paying.set()
        await failed.wait()

    async def pays(turn):
        await turn.effect("pay", pay)

    async def check():
        await paying.wait()
        stock()

    async def agent(turn):
        ways = {"a step": partial(turn.step, "outer", pays, turn)}
        ways |= {"a child": partial(turn.child, "pays", ""), "nothing": partial(pays, turn)}
        for _ in range(2):
            with suppress(ExceptionGroup):
                async with asyncio.TaskGroup() as group:
                    group.create_task(ways[inside]())
                    group.create_task(turn.step("stock", check))
                break
            failed.set()
        await turn.approve("ship")

    async with replaying({"agent": agent, "pays": pays}) as runtime:
        await approved(runtime)
    assert paid == ["paid"]


@each_form
async def test_an_idempotent_effect_that_is_tried_again_keeps_its_action_id(replaying, mail):
    ids, lose_reply = [], failing(ConnectionError(), ConnectionError())

    async def send(to):
        ids.append((to, tenure.action_id()))
        lose_reply()

    async def agent(turn):
        for _ in range(4):
            with suppress(ConnectionError):
                await mail(turn, send, "alice", idempotent=True)
            await turn.sleep(0.05)

    async with replaying(agent) as runtime:
        await output_of(runtime.session())
    assert ids[0] == ids[1] == ids[2] != ids[3]


@pytest.mark.parametrize(("key", "asks"), [("order 7", True), ("order 8", False)])
async def test_the_key_says_what_is_the_same_after_a_lost_reply(replaying, key, asks):
    ids, lose_reply = [], failing(ConnectionError())

    def charge(sent_at):
        ids.append(tenure.action_id())
        lose_reply()

    async def agent(turn):
        with suppress(ConnectionError):
            await turn.effect("charge", charge, 1, key="order 7")
        await turn.effect("charge", charge, 2 if asks else 1, key=key)

    async with replaying(agent) as runtime:
        session = await started(runtime)
        if asks:
            doubt = await question(session)
            assert ids == [doubt.action_id]
            await session.resolve(doubt.id, "retry")
        await output(session, "m")
    assert len(ids) == 2 and (ids[0] == ids[1]) == asks


@pytest.mark.parametrize("idempotent", [False, True])
async def test_after_a_lost_reply_another_lookalike_asks_and_has_its_own_id(replaying, idempotent):
    ids, lose_reply = [], failing(ConnectionError())

    async def send(to):
        ids.append(tenure.action_id())
        lose_reply()

    async def agent(turn):
        for to in ("alice", "bob"):
            with suppress(ConnectionError):
                await FORMS["lambda"](turn, send, to, idempotent=idempotent)

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await session.resolve((await question(session)).id, "retry")
        await output(session, "m")
    assert len(set(ids)) == 2


@pytest.mark.parametrize("through", ["step", "child"])
@pytest.mark.parametrize("again_by", ["retries", "retry"])
async def test_trying_again_repeats_no_effect_at_any_depth(opened, through, again_by):
    paid, flaky = [], failing(ConnectionError())

    async def work(turn):
        await turn.effect("pay", paid.append, "paid")
        await turn.step("flaky", flaky)

    async def agent(turn):
        inner = {"step": partial(turn.step, "inner", work, turn)}
        inner["child"] = partial(turn.child, "work", "")
        await turn.step("outer", inner[through], retries=int(again_by == "retries"))
        await turn.approve("go on")

    async with opened({"agent": agent, "work": work}) as runtime:
        session, input_id = await started(runtime), "m"
        if again_by == "retry":
            assert (await session.result("m")).outcome == "failed"
            input_id = (await session.retry()).input_id
        await approve(session)
        await output(session, input_id)
    assert paid == ["paid"]


async def test_a_steps_next_try_gives_no_lookalike_the_result_of_another(opened):
    fetch_a, fetch_b = failing(ConnectionError()), failing(ConnectionError())

    async def agent(turn):
        async def both():
            try:
                a = await turn.step("fetch", lambda: [fetch_a(), "a"])
            except ConnectionError:
                a = await turn.step("fetch", lambda: [fetch_a(), "a"])
            b = await turn.step("fetch", lambda: [fetch_b(), "b"])
            return a[1] + b[1]

        return await turn.step("both", both, retries=1)

    async with opened(agent) as runtime:
        assert await output_of(runtime.session()) == "ab"


async def test_a_retry_runs_again_what_ended_the_turn_and_not_what_was_handled(replaying):
    handled, fatal = failing(KeyError()), failing(ConnectionError())
    runs, first_try_is_over = [], asyncio.Event()

    async def sibling():
        runs.append("sibling")
        await first_try_is_over.wait()

    async def agent(turn):
        try:
            await turn.step("handled", handled)
            branch = "worked"
        except KeyError:
            branch = "fell back"
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(turn.step("sibling", sibling))
                group.create_task(turn.step("fatal", fatal))
        except ExceptionGroup as errors:
            raise RuntimeError("It went wrong.") from errors
        return branch

    async with replaying(agent) as runtime:
        session = runtime.session()
        assert "It went wrong." in (await outcome_of(session)).error
        first_try_is_over.set()
        assert await output(session, (await session.retry()).input_id) == "fell back"
    assert runs == ["sibling", "sibling"]


@pytest.mark.parametrize("limit", ["timeout", "wait_for"])
async def test_a_retry_starts_afresh_the_timeout_that_ended_the_turn(replaying, limit):
    async def agent(turn):
        with suppress(TimeoutError):
            await asyncio.wait_for(turn.approve("handled"), 0.01)
            return "asked again"
        if limit == "wait_for":
            return bool(await asyncio.wait_for(turn.approve("fatal", preview=1), 3600))
        async with asyncio.timeout(3600):
            return bool(await turn.approve("fatal", preview=1))

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await asked(session, 1)
        await runtime.advance(3600)
        assert "TimeoutError" in (await session.result("m")).error
        receipt = await session.retry()
        await approve(session, 1)
        assert await output(session, receipt.input_id) is True


class Stop(BaseException):
    pass


async def raises(error):
    raise error


ODD = [SystemExit(3), Stop(), asyncio.CancelledError(), BaseExceptionGroup("odd", [Stop()])]


@pytest.mark.parametrize("error", ODD, ids=lambda error: type(error).__name__)
async def test_an_odd_exception_fails_its_step_and_makes_its_effect_uncertain(replaying, error):
    async def agent(turn):
        [failure] = await asyncio.gather(turn.step("odd", raises, error), return_exceptions=True)
        return isinstance(failure, Exception), await turn.effect("odd", raises, error)

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await session.resolve((await asked(session)).id, "done", "settled")
        assert await output(session, "m") == [True, "settled"]


async def test_a_steps_next_try_waits_again_for_what_its_last_one_gave_up_on(opened):
    declined = failing(tenure.NotDone())

    async def agent(turn):
        async def both():
            async with asyncio.TaskGroup() as group:
                group.create_task(turn.sleep(0.5))
                group.create_task(turn.effect("pay", declined))

        await turn.step("both", both, retries=1)

    async with opened(agent) as runtime:
        await output_of(runtime.session())


async def test_a_call_joins_one_whose_cancel_is_still_on_its_way(replaying):
    paid, cancelled = [], asyncio.Event()

    async def pay():
        paid.append("paid")
        await cancelled.wait()

    async def agent(turn):
        first = asyncio.gather(turn.effect("pay", pay))
        await asyncio.wait([first], timeout=0.01)
        first.cancel()
        cancelled.set()
        await turn.effect("pay", pay)
        await turn.approve("go on")

    async with replaying(agent) as runtime:
        await approved(runtime)
    assert paid == ["paid"]


class Private(pydantic.BaseModel):
    _number: int

    def __init__(self, number):
        super().__init__()
        self._number = number


class Extra(pydantic.BaseModel, extra="allow"):
    def __init__(self, number):
        super().__init__(number=number)


@dataclass
class Hidden:
    number: InitVar[int]

    def __post_init__(self, number):
        self.kept = number


class Lines(list):
    def __init__(self, number):
        self.number = number


class Slots:
    __slots__ = ("number",)

    def __init__(self, number):
        self.number = number


def gives_up_then_pays(paid, first, second):
    gave_up = asyncio.Event()

    async def pay(order):
        paid.append(order)
        await gave_up.wait()

    async def agent(turn):
        for order in (first, second):
            with suppress(TimeoutError):
                paying = turn.effect("pay", lambda order=order: pay(order))
                await asyncio.wait_for(paying, None if gave_up.is_set() else 0.01)
            gave_up.set()

    return agent


@pytest.mark.parametrize("make", [Private, Extra, Hidden, Lines, Slots, bytearray])
@pytest.mark.parametrize("second", [1, 2])
async def test_all_that_an_object_holds_says_whether_it_is_the_same(replaying, make, second):
    paid = []
    async with replaying(gives_up_then_pays(paid, make(1), make(second))) as runtime:
        await output_of(runtime.session())
    assert len(paid) == second


async def test_a_person_is_asked_when_only_closed_objects_differ(replaying):
    paid = []
    async with replaying(gives_up_then_pays(paid, threading.Lock(), threading.Lock())) as runtime:
        assert "cannot be told apart" in (await question(await started(runtime))).reason
    assert len(paid) == 1


async def test_a_steps_next_try_holds_up_no_other_task(replaying):
    done, flaky, trying_again = [], failing(ConnectionError()), asyncio.Event()

    async def agent(turn):
        async def body():
            if done:
                trying_again.set()
            async with lock:
                await turn.effect("a", done.append, "a")
            flaky()

        async def other():
            async with lock:
                await turn.step("slow", trying_again.wait)
                await turn.effect("b", done.append, "b")

        lock = asyncio.Lock()
        await asyncio.gather(turn.step("outer", body, retries=1), other())

    async with replaying(agent) as runtime:
        await output_of(runtime.session())
    assert done == ["a", "b"]


@pytest.mark.parametrize("told_by", ["key", "argument", "argument of a method"])
async def test_a_pool_of_workers_may_share_out_its_items_differently(
    replaying, told_by, monkeypatch
):
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 0.5)
    sent, runs = [], count()

    async def agent(turn):
        def mail(item):
            if told_by == "key":
                return turn.effect("mail", lambda: sent.append(item) or item, key=item)
            return turn.effect("mail", int if told_by == "argument" else sent.append, item)

        async def worker(pause):
            while items:
                await mail(items.pop(0))
                await asyncio.sleep(pause)

        items, pauses = [*range(6)], (0.15, 0.01) if next(runs) else (0.01, 0.15)
        await asyncio.gather(*map(worker, pauses))
        await turn.approve("go on")

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await approve(session)
        await output(session, "m")
        assert len(await payloads(session, "item.completed")) == 6


async def test_a_fence_ends_an_effect_that_waits_for_the_commit_of_a_step_inside_it():
    async def agent(turn):
        await turn.effect("outer", lambda: turn.step("inner", str))

    assert len(await crash_at_every_call(agent, "go", timeout=20)) > 4


async def test_a_retry_that_is_given_up_before_it_starts_leaves_the_action_id_to_the_next():
    ids, taken, free = [], asyncio.Event(), asyncio.Event()

    async def pay():
        ids.append(tenure.action_id())
        if len(ids) == 1:
            raise ConnectionError

    async def hold():
        taken.set()
        await free.wait()

    async def agent(turn):
        def try_to_pay():
            return turn.effect("pay", pay, idempotent=True, limit="bank")

        with pytest.raises(ConnectionError):
            await try_to_pay()
        holder = asyncio.create_task(turn.step("hold", hold, limit="bank"))
        await taken.wait()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(try_to_pay(), 0.05)
        free.set()
        await holder
        await try_to_pay()

    async with tenure.open(agent, limits={"bank": {"concurrency": 1}}) as runtime:
        await output_of(runtime.session())
    assert len(ids) == 2 and ids[0] == ids[1]


async def test_a_tasks_later_call_takes_no_earlier_id_that_was_left_unused(replaying):
    has_replayed = asyncio.Event()

    async def agent(turn):
        async def slow():
            await has_replayed.wait()
            return "slow"

        def fetch(page):
            return turn.step("fetch", lambda: slow() if page == "slow" else page)

        async def aside():
            if has_replayed.is_set():
                await turn.approve("aside", preview="aside")
            return await fetch("slow")

        beside = asyncio.create_task(aside())
        await asyncio.sleep(0)
        pages = [await fetch("first")]
        await turn.receive("go on")
        pages.append(await fetch("second"))
        return [*pages, await beside]

    async with replaying(agent, shutdown_timeout=0.05) as runtime:
        session = await started(runtime)
        await logged(session, "item.completed")
        await session.pause()
        await runtime.restart()
        has_replayed.set()
        await session.signal("go on")
        await session.resume()
        await logged(session, "item.completed", times=3)
        await approve(session, "aside")
        assert await output(session, "m") == ["first", "second", "slow"]


@pytest.mark.parametrize(
    ("is_slow", "pays_in", "amount"),
    [
        ("a task", "itself", [5]),
        ("a task", "a new task", []),
        ("a task that it awaits", "itself", [5]),
        ("the agent", "a new task", [5]),
    ],
)
async def test_a_task_with_slow_io_keeps_its_record(
    replaying, monkeypatch, is_slow, pays_in, amount
):
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 0.05)
    paid = []

    async def agent(turn):
        def pay(invoice):
            return turn.effect("pay", lambda *_: paid.append(invoice) or invoice, *amount)

        async def slow():
            io = asyncio.sleep(0.5 if paid else 0)
            await (asyncio.gather(io) if is_slow == "a task that it awaits" else io)
            return await (pay("a") if pays_in == "itself" else asyncio.create_task(pay("a")))

        async def approved_first():
            await turn.approve("b")
            return await pay("b")

        beside = asyncio.create_task(approved_first())
        first = slow() if is_slow == "the agent" else asyncio.create_task(slow())
        return [await first, await beside]

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await logged(session, "item.completed")
        await approve(session)
        receipts = await output(session, "m")
    assert (paid, receipts) == (["a", "b"], ["a", "b"])


@pytest.mark.parametrize("cancel", ["has arrived", "is on its way"])
async def test_a_call_joins_its_lookalike_although_the_first_id_was_left_unused(
    replaying, monkeypatch, cancel
):
    monkeypatch.setattr(environment, "ANNOUNCE_STEPS_AFTER", 600)
    paid, has_paid = [], asyncio.Event()

    async def agent(turn):
        async def order(item):
            if item == "slow":
                await has_paid.wait()
            else:
                await turn.effect("pay", paid.append, item)
                await turn.receive("shipped")

        def place(item):
            return turn.step("order", lambda: order(item))

        async def aside():
            if paid:
                await has_paid.wait()
            await place("slow")

        beside, first = asyncio.create_task(aside()), asyncio.create_task(place("book"))
        await turn.receive("try again")
        first.cancel()
        if cancel == "has arrived":
            await asyncio.wait([first])
        await place("book")
        has_paid.set()
        await beside

    async with replaying(agent, shutdown_timeout=0.05) as runtime:
        session = await started(runtime)
        await logged(session, "item.completed")
        await session.pause()
        await runtime.restart()
        for name in "try again", "shipped", "shipped":
            await session.signal(name)
        await session.resume()
        await output(session, "m")
    assert paid == ["book"]


@pytest.mark.parametrize("is_slow", ["the agent", "a task that it awaits"])
async def test_a_new_effect_waits_for_slow_io_before_one_on_record(replaying, monkeypatch, is_slow):
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 0.05)
    paid = []

    async def agent(turn):
        async def approved_first():
            await turn.approve("b")
            await turn.effect("b", paid.append, "b")

        beside, io = asyncio.create_task(approved_first()), asyncio.sleep(0.5 if paid else 0)
        await (io if is_slow == "the agent" else asyncio.gather(io))
        await turn.effect("a", paid.append, "a")
        await beside

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await logged(session, "item.completed")
        await approve(session)
        await output(session, "m")
    assert paid == ["a", "b"]


@pytest.mark.parametrize("payees", ["ab", "aa"])
async def test_no_effect_is_repeated_because_a_lookalike_got_a_lock_first(
    replaying, monkeypatch, payees
):
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 0.05)
    paid = []

    async def agent(turn):
        lock, second_has_lock = asyncio.Lock(), asyncio.Event()

        def pay(payee):
            return turn.effect("pay", lambda amount: paid.append(payee), 5)

        async def first():
            if paid:
                await second_has_lock.wait()
            async with lock:
                await pay(payees[0])

        async def second():
            await turn.approve("second")
            async with lock:
                second_has_lock.set()
                await pay(payees[1])

        await asyncio.gather(first(), second())

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await logged(session, "item.completed")
        await approve(session)
        result = await session.result("m")
    if payees == "aa":
        assert (result.outcome, paid) == ("succeeded", ["a", "a"])
    else:
        assert "its own key=" in result.error and paid == ["a"]


async def test_a_worker_that_polls_does_not_keep_a_cancelled_turn_from_its_cleanup(
    replaying, monkeypatch
):
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 0.05)
    monkeypatch.setattr(unblocking, "OWN_CODE_TIMEOUT", 600)
    sent = []

    async def agent(turn):
        items, taker, has_sent = ["x"], 1 if sent else 0, asyncio.Event()

        async def worker(number):
            while number != taker:
                await asyncio.sleep(0.05)
            await turn.effect("send", lambda item: sent.append(item), items.pop())
            has_sent.set()

        workers = [asyncio.create_task(worker(number)) for number in (0, 1)]
        try:
            await has_sent.wait()
            await turn.approve("ok?")
        finally:
            async with turn.cleanup():
                await turn.effect("release", sent.append, "release")
            for each in workers:
                each.cancel()

    async with replaying(agent, cancel_timeout=600) as runtime:
        session = await started(runtime)
        await asked(session)
        await session.interrupt()
        assert (await session.result("m")).outcome == "cancelled"
    assert sent == ["x", "release"]


@pytest.mark.parametrize("permits", [1, 2])
@pytest.mark.parametrize("in_step", [False, True])
@pytest.mark.parametrize("has_keys", [True, False])
async def test_a_new_effect_with_a_key_may_take_a_lock_before_one_on_record(
    replaying, monkeypatch, has_keys, in_step, permits
):
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 0.05)
    monkeypatch.setattr(unblocking, "OWN_CODE_TIMEOUT", 0.05)
    paid = []

    async def agent(turn):
        semaphore, holders, is_full = asyncio.Semaphore(permits), [], asyncio.Event()

        def pay(invoice):
            return turn.effect("pay", paid.append, invoice, key=invoice if has_keys else None)

        async def settle(invoice):
            if invoice:
                await turn.receive("go")
            elif paid:
                await is_full.wait()
            async with semaphore:
                holders.append(invoice)
                if len(holders) == permits:
                    is_full.set()
                await (turn.step("settle", pay, invoice) if in_step else pay(invoice))

        await asyncio.gather(*map(settle, range(permits + 1)))

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await logged(session, "item.completed", times=1 + in_step)
        await session.pause()
        for _ in range(permits):
            await session.signal("go")
        await runtime.restart()
        await session.resume()
        result = await session.result("m")
    if has_keys:
        assert (result.outcome, sorted(paid)) == ("succeeded", [*range(permits + 1)])
    else:
        assert "give the effect a key" in result.error and paid == [0]
