"""`turn.state` inside real turns: what a call writes is recorded with it."""

import asyncio
import time
from contextlib import suppress
from datetime import datetime
from itertools import count

import pytest

from tenure.turn.state import TurnState
from tests.replay.people import approved, started
from tests.support.sessions import logged, outcome_of, output, output_of, question


@pytest.mark.parametrize("kind", ["step", "effect"])
async def test_what_overlapping_calls_add_is_there_after_a_replay(opened, kind):
    both_are_in = asyncio.Barrier(2)

    async def agent(turn):
        async def add(name):
            turn.state["n"] = turn.state.get("n", 0) + 1
            await both_are_in.wait()
            turn.state.setdefault("by", []).append(name)

        await asyncio.gather(*(getattr(turn, kind)("add", add, name) for name in "ab"))
        await turn.approve("go on")
        return turn.state["n"], sorted(turn.state["by"])

    async with opened(agent) as runtime:
        assert await approved(runtime) == [2, ["a", "b"]]


async def test_a_try_that_is_retried_or_cut_off_leaves_nothing_twice(replaying):
    tries = count()

    async def agent(turn):
        def add():
            turn.state["n"] = turn.state.get("n", 0) + 1

        async def flaky():
            add()
            await turn.effect("inner", add)
            if not next(tries):
                raise ConnectionError

        async def endless():
            add()
            await asyncio.Event().wait()

        await turn.step("flaky", flaky, retries=1)
        with suppress(TimeoutError):
            await asyncio.wait_for(turn.step("endless", endless), 0.01)
        await turn.approve("go on")
        return turn.state["n"]

    async with replaying(agent) as runtime:
        assert await approved(runtime) == 2


async def test_an_effect_that_no_one_waits_for_still_counts(replaying):
    gave_up = asyncio.Event()

    async def agent(turn):
        async def pay():
            await gave_up.wait()
            turn.state["paid"] = True

        if turn.text == "pay":
            with suppress(TimeoutError):
                await asyncio.wait_for(turn.effect("pay", pay), 0.01)
            gave_up.set()
        return dict(turn.state)

    async with replaying(agent) as runtime:
        session = runtime.session()
        await output_of(session, "pay")
        assert await output_of(session, "look") == {"paid": True}


async def test_a_result_waits_for_the_slower_write_that_it_built_on(replaying, patient):
    runs, written = count(), asyncio.Event()

    async def agent(turn):
        def add():
            turn.state.setdefault("log", []).append("line")

        async def own_code():
            await asyncio.sleep(0.2 * next(runs))
            add()
            written.set()

        async def later():
            await written.wait()
            add()

        await asyncio.gather(own_code(), turn.effect("later", later))
        await turn.approve("go on")
        return turn.state["log"]

    async with replaying(agent) as runtime:
        assert await approved(runtime) == ["line", "line"]


async def test_a_late_write_waits_for_no_call_inside_a_finished_step(replaying, patient):
    paying, may_pay = asyncio.Event(), asyncio.Event()

    async def agent(turn):
        async def pay():
            paying.set()
            await may_pay.wait()
            turn.state["paid"] = True

        in_own_code = asyncio.create_task(asyncio.Event().wait())
        payment = asyncio.create_task(turn.effect("pay", pay))
        await turn.approve("give up")
        payment.cancel()
        await turn.step("review", lambda: turn.approve("review"))
        await turn.receive("go on")
        in_own_code.cancel()
        return dict(turn.state)

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await paying.wait()
        await session.approve((await question(session)).id)
        await logged(session, "approval.requested", times=2)
        may_pay.set()
        await logged(session, "item.completed")
        await session.approve((await question(session)).id)
        await logged(session, "item.completed", times=2)
        await runtime.restart()
        await session.signal("go on")
        assert await output(session, "m") == {"paid": True}


async def test_a_value_that_state_cannot_hold_is_refused_before_the_effect(replaying):
    sent = []

    async def agent(turn):
        turn.state["mail"] = {}
        turn.state["mail"]["at"] = datetime(2030, 1, 1)
        await turn.effect("mail", sent.append, "mail")

    async with replaying(agent) as runtime:
        assert "datetime" in (await outcome_of(runtime.session())).error
    assert sent == []


@pytest.mark.parametrize("annotation", [None, dict])
async def test_what_a_call_reads_from_the_state_can_be_its_result(replaying, annotation):
    async def agent(turn):
        def next_number():
            turn.state["n"] = turn.state.get("n", 0) + 1
            return {"n": turn.state["n"], "both": (turn.state["n"] + 0.5, turn.state["cart"])}

        next_number.__annotations__ = {"return": annotation} if annotation else {}
        turn.state["cart"] = [{"id": 1}]
        return repr(await turn.effect("number", next_number))

    async with replaying(agent) as runtime:
        assert await output_of(runtime.session()) == "{'n': 1, 'both': (1.5, [{'id': 1}])}"


async def test_two_threads_that_are_first_to_use_the_state_get_the_same_one(replaying, monkeypatch):
    make = TurnState.__init__

    def make_slowly(*arguments):
        time.sleep(0.05)
        make(*arguments)

    async def agent(turn):
        def write(key):
            turn.state[key] = True

        await asyncio.gather(turn.step("write", write, "a"), turn.step("write", write, "b"))
        return sorted(turn.state)

    monkeypatch.setattr(TurnState, "__init__", make_slowly)
    async with replaying(agent) as runtime:
        assert await output_of(runtime.session()) == ["a", "b"]
