"""Where agent code runs, and what becomes of it when its turn is cancelled or over."""

import asyncio
import contextvars
import io
import threading
from urllib.error import HTTPError

import pytest

import tenure
from tests.support.sessions import (
    logged,
    node_of,
    outcome_of,
    output,
    output_of,
    payloads,
    question,
    questions,
    reaches,
)
from tests.support.waiting import eventually


async def test_async_code_runs_on_the_callers_loop_and_sync_code_in_a_thread():
    user = contextvars.ContextVar("user")
    user.set("ada")

    def place():
        return user.get(), threading.current_thread() is threading.main_thread()

    async def agent(turn):
        return place(), await turn.step("sync", place), await turn.effect("sync", place)

    async with tenure.open({"async": agent, "sync": lambda turn: place()}) as runtime:
        seen = await output_of(runtime.session(agent="async"))
        assert seen == [["ada", True], ["ada", False], ["ada", False]]
        assert await output_of(runtime.session(agent="sync")) == ["ada", False]


async def test_a_blocked_handler_delays_no_receipt_interrupt_or_tree(world):
    async def agent(turn):
        if turn.text == "block":
            world.block()
            await turn.effect("pay", world.write, "paid")

    async def from_another_thread(runtime, session):
        try:
            async with asyncio.timeout(60):
                await world.reached()
                assert (await session.send("next", input_id="next")).status == "queued"
                assert await session.interrupt()
                assert (await node_of(runtime, session)).status == "running"
                assert (await session.snapshot()).queue == ["next"]
        finally:
            world.open()

    async with tenure.open(agent, cancel_timeout=600) as runtime:
        session = runtime.session("s")
        caller = from_another_thread(runtime, session)
        calling = asyncio.get_running_loop().run_in_executor(None, asyncio.run, caller)
        await session.send("block", input_id="block")
        await calling
        assert (await session.result("block")).outcome == "cancelled"
        await output(session, "next")
    assert world.lines() == []


async def with_gather(jobs):
    await asyncio.gather(*jobs)


async def with_a_task_group(jobs):
    async with asyncio.TaskGroup() as tasks:
        for job in jobs:
            tasks.create_task(job)


async def with_wait(jobs):
    await asyncio.wait(map(asyncio.create_task, jobs))


@pytest.mark.parametrize("await_all", [with_gather, with_a_task_group, with_wait])
async def test_a_cancel_leaves_no_task(world, await_all):
    async def agent(turn):
        await await_all([world.wait(), turn.step("step", world.wait), turn.approve("ask")])

    async with tenure.open(agent) as runtime:
        before, session = asyncio.all_tasks(), runtime.session("s")
        await session.send("go", input_id="m")
        await world.reached(times=2)
        await session.interrupt()
        assert (await session.result("m")).outcome == "cancelled"
        await eventually(lambda: asyncio.all_tasks() <= before, deadline=10)
        assert "cleanup" not in (await payloads(session, "turn.ended"))[0]


async def test_a_cancelled_turn_waits_for_its_running_effect_and_keeps_the_first_reason(world):
    async def pay():
        await world.wait()
        return world.write("paid")

    async def agent(turn):
        if turn.text == "pay":
            await turn.effect("pay", pay)
        world.write(turn.text)

    async with tenure.open(agent, cancel_timeout=600) as runtime:
        session = runtime.session("s")
        await session.send("pay", input_id="pay")
        await world.reached()
        await session.interrupt()
        await session.send("next", input_id="next", policy="interrupt")
        world.open()
        await output(session, "next")
        assert (await session.result("pay")).error == "The turn was interrupted."
        assert await payloads(session, "item.uncertain") == []
    assert world.lines() == ["paid", "next"]


async def test_interrupting_again_never_renews_the_deadline(world):
    async def agent(turn):
        await turn.effect("pay", world.block)

    async with tenure.open(agent, cancel_timeout=0.3) as runtime:
        session = runtime.session("s")
        await session.send("go", input_id="m")
        await world.reached()

        async def nothing_left_to_interrupt():
            return not await session.interrupt()

        await eventually(nothing_left_to_interrupt)
        assert (await question(session)).kind == "confirmation"
        world.open()
        await questions(session, 0)
        assert (await session.result("m")).outcome == "cancelled"


async def test_an_agent_that_swallows_its_cancel_is_cancelled_all_the_same(world):
    async def agent(turn):
        try:
            await world.wait()
        except asyncio.CancelledError:
            turn.state["survived"] = True
        return turn.state

    async with tenure.open(agent) as runtime:
        session = runtime.session("s")
        await session.send("go", input_id="m")
        await world.reached()
        await session.interrupt()
        assert (await session.result("m")).outcome == "cancelled"
        world.open()
        assert await output_of(session) == {}


async def test_an_effect_that_the_agent_stops_waiting_for_is_not_run_again(world):
    async def pay():
        world.write("paid")
        await world.wait()

    async def agent(turn):
        first = asyncio.create_task(turn.effect("pay", pay))
        await world.reached()
        first.cancel()
        await asyncio.wait([first])
        world.open()
        await turn.effect("pay", pay)

    async with tenure.open(agent) as runtime:
        await output_of(runtime.session("s"))
    assert world.lines() == ["paid"]


async def test_a_steps_retry_does_not_repeat_an_effect_inside_it(world):
    async def agent(turn):
        async def pay_then_fail_once():
            await turn.effect("pay", world.write, "paid")
            if world.count("tries") == 1:
                raise ConnectionError

        await turn.step("outer", pay_then_fail_once, retries=1)

    async with tenure.open(agent) as runtime:
        await output_of(runtime.session("s"))
    assert (world.lines(), len(world.lines("tries"))) == (["paid"], 2)


async def test_a_turn_that_has_ended_starts_nothing(world):
    turns = []
    async with tenure.open(turns.append) as runtime:
        await output_of(runtime.session("s"))
        with pytest.raises(tenure.Conflict, match="ended"):
            await turns[0].effect("pay", world.write, "paid")
    assert world.lines() == []


async def test_a_step_whose_service_is_down_pauses_the_session(world):
    def think():
        if world.count("tries") == 1:
            raise tenure.Unavailable("The model is down.")
        return "thought"

    async with tenure.open(lambda turn: turn.step("think", think)) as runtime:
        session = runtime.session("s")
        await session.send("go", input_id="m")
        await reaches(session, "PAUSED")
        await session.resume()
        assert await output(session, "m") == "thought"


async def test_with_no_one_to_ask_an_approval_is_denied_or_fails_the_turn():
    async def agent(turn):
        return bool(await turn.approve("refund"))

    async with tenure.open(agent, approvals="deny") as runtime:
        assert await output_of(runtime.session("s")) is False
        assert (await logged(runtime.session("s"), "approval.denied.headless"))[0]["hint"]
    async with tenure.open(agent, approvals="fail") as runtime:
        result = await outcome_of(runtime.session("s"))
        assert result.outcome == "failed" and "refund" in result.error


class Hostile(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


def throw(error):
    raise error


async def throw_here(error):
    raise error


async def keep_nan(turn):
    turn.state["rate"] = float("nan")


MISTAKES = {
    "The agent's output": lambda turn: object(),
    "turn.state": keep_nan,
    "The result of step 'think'": lambda turn: turn.step("think", object),
    "without calling it": lambda turn: turn.step("think", asyncio.sleep(0)),
    "name must be text": lambda turn: turn.effect(print, print),
    "only inside an effect": lambda turn: tenure.action_id(),
    "A delta is text": lambda turn: turn.emit(7),
    "SystemExit": lambda turn: throw_here(SystemExit(1)),
    "CancelledError": lambda turn: throw_here(asyncio.CancelledError()),
    "Hostile": lambda turn: throw_here(Hostile()),
    "HTTP Error 404": lambda turn: turn.step(
        "get", throw, HTTPError("/orders", 404, "Not Found", {}, io.BytesIO())
    ),
}


@pytest.mark.parametrize("told", MISTAKES)
async def test_an_agents_mistake_fails_its_turn_clearly_and_no_more(told):
    async with tenure.open({"wrong": MISTAKES[told], "right": lambda turn: "fine"}) as runtime:
        wrong, right = runtime.session(agent="wrong"), runtime.session(agent="right")
        async with asyncio.timeout(30):
            failure, fine = await asyncio.gather(outcome_of(wrong), output_of(right))
    assert failure.outcome == "failed" and told in failure.error
    assert fine == "fine"
