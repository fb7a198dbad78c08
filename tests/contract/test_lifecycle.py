"""A session's states, its own state and history, retry, cancel, and its place in the tree."""

import asyncio
import os

import psutil
import pytest

import tenure
from tests.contract.cast import agent, echo, gated
from tests.support.sessions import (
    leaves_memory,
    logged,
    node_of,
    outcome_of,
    output,
    output_of,
    payloads,
    reaches,
    replay,
    states,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_session_is_made_by_its_first_input_and_keeps_its_agent(runtime, start):
    session = start(echo)
    with pytest.raises(tenure.NotFound):
        await session.snapshot()
    await output_of(session)
    assert await states(session) == ["RUNNING", "IDLE"]
    assert await output_of(runtime.session(session.id), "again") == "again"
    assert (await runtime.session(session.id, agent="gated").send("hi")).code == "CONFLICT"


async def test_a_failed_turn_never_leaves_its_session_stuck(start, world):
    session = start(gated)
    await session.send("boom", input_id="boom")
    await session.send("waiting", input_id="waiting")
    world.open()
    failure = await session.result("boom")
    assert (failure.outcome, failure.error) == ("failed", "ValueError: It went boom.")
    assert await output(session, "waiting") == ["waiting"]
    await outcome_of(session, "boom")
    assert (await session.snapshot()).state == "FAILED"
    assert await output_of(session, "new") == ["new"]
    assert await states(session) == ["RUNNING", "FAILED", "IDLE", "RUNNING", "IDLE"] * 2


@agent
async def two_steps(turn, world):
    await turn.step("one", world.wait)
    return await turn.step("two", world.write, turn.text)


async def test_a_paused_session_takes_inputs_and_starts_nothing(runtime, start, world):
    session = start(two_steps)
    await session.send("a")
    await world.reached()
    await session.pause()
    assert (await session.send("b", input_id="b")).status == "queued"
    world.open()
    await leaves_memory(runtime, session)
    snapshot = await session.snapshot()
    assert (snapshot.state, snapshot.queue, world.lines()) == ("PAUSED", ["b"], [])
    await session.resume()
    await session.result("b")
    assert world.lines() == ["a", "b"]


async def test_closing_drops_what_waits_and_starts_no_new_call(start, world):
    session = start(two_steps)
    await session.send("a", input_id="a")
    await session.send("b", input_id="b")
    await world.reached()
    await session.close()
    assert (await session.send("c")).code == "CONFLICT"
    world.open()
    assert [(await session.result(id)).outcome for id in "ab"] == ["cancelled", "dropped"]
    assert await states(session) == ["RUNNING", "DRAINING", "COMPLETED"]
    assert world.lines() == []
    with pytest.raises(tenure.Conflict, match=r"COMPLETED.*PAUSED"):
        await session.pause()


async def test_archiving_hides_a_completed_session_from_listings(runtime, start):
    session = start(echo)

    async def listed():
        return [each.state for each in await runtime.sessions() if each.id == session.id]

    await output_of(session, "kept", input_id="m")
    with pytest.raises(tenure.Conflict):
        await session.archive()
    await session.close()
    await reaches(session, "COMPLETED")
    assert await listed() == ["COMPLETED"]
    await session.archive()
    assert await listed() == []
    assert await output(session, "m") == "kept"


@agent
async def remembers(turn, world):
    turn.state.setdefault("heard", []).append(turn.text)
    if turn.text == "boom":
        raise ValueError("boom")
    if turn.text == "hang":
        await world.wait()
    return turn.state["heard"], [(past.text, past.outcome) for past in await turn.history()]


async def test_state_is_saved_only_with_success_and_history_has_every_turn(runtime, start, world):
    session = start(remembers)
    await output_of(session, "a")
    await outcome_of(session, "boom")
    await session.send("hang")
    await world.reached()
    await session.interrupt()
    await leaves_memory(runtime, session)
    state, history = await output_of(session, "b")
    assert state == ["a", "b"]
    assert history == [["a", "succeeded"], ["boom", "failed"], ["hang", "cancelled"]]


@agent
async def edited(turn, world):
    await turn.spend(tokens=2)
    if turn.text == "pay":
        await turn.effect("pay", world.write, "paid")
    turn.state.setdefault("heard", []).append(turn.text)
    past = [(each.text, [call.name for call in each.kept_effects]) for each in await turn.history()]
    return turn.state["heard"], past, [call.arguments for call in turn.kept_effects]


async def test_a_conversation_is_read_edited_and_found(runtime, start):
    session = start(edited)
    await output_of(session, "a")
    await output_of(session, "b")
    await session.rewind(1)
    await output_of(session, "pay")
    with pytest.raises(tenure.Conflict, match="'pay'"):
        await session.rewind(1)
    await session.rewind(1, effects="keep")
    assert await output_of(session, "退款") == [["a", "pay", "退款"], [["a", []]], [["paid"]]]
    result = await outcome_of(session, "c")
    assert (result.output[1], result.spent) == ([["a", []], ["退款", ["pay"]]], {"tokens": 2})
    (past,) = await session.history(1, before=5, calls=True)
    assert (past.number, past.text, past.kept_effects[0].status) == (4, "退款", "done")
    await session.update(title="Refunds")
    (found,) = await runtime.sessions(prefix=session.id, text="退款 REFUNDS", order="recent")
    assert (found.title, (await session.snapshot()).spent) == ("Refunds", {"tokens": 10})


@agent
async def fails_at_first(turn, world):
    def flaky():
        if world.count("flaky") == 1:
            raise ConnectionError("down")

    await turn.step("read", world.write, "read")
    action_id = await turn.effect("pay", lambda: world.write(tenure.action_id()))
    await turn.step("flaky", flaky)
    return turn.text, action_id


async def test_a_retry_inherits_the_record_less_the_steps_that_failed(start, world):
    session = start(fails_at_first)
    assert (await outcome_of(session, "order 7", input_id="m")).outcome == "failed"
    receipt = await session.retry()
    text, action_id = await output(session, receipt.input_id)
    assert (text, world.lines()) == ("order 7", ["read", action_id])
    assert (await session.result("m")).outcome == "failed"


async def test_a_retry_is_refused_once_a_later_turn_has_started(start):
    session = start(fails_at_first)
    assert (await outcome_of(session)).outcome == "failed"
    await output_of(session)
    with pytest.raises(tenure.Conflict):
        await session.retry()


@agent
async def stubborn(turn, world):
    def ignore_cancellation():
        world.write(os.getpid(), "processes")
        world.block(turn.text)
        return world.write(turn.text)

    turn.state[turn.text] = await turn.step("work", ignore_cancellation)
    return turn.state


async def test_a_step_that_ignores_cancellation_is_fenced_and_its_result_unseen(start, world):
    session = start(stubborn)
    await session.send("old", input_id="old")
    await world.reached("old")
    assert await session.interrupt()
    assert (await session.snapshot()).session_id == session.id
    await session.send("new", input_id="new")
    await world.reached("new")
    [ended] = await payloads(session, "turn.ended")
    assert (ended["outcome"], ended["cleanup"]) == ("cancelled", "incomplete")
    world.open("old")
    # The thread ends by itself, unless it was in a worker, which has been killed for it.
    await eventually(lambda: world.lines() or not psutil.pid_exists(world.lines("processes")[0]))
    world.open("new")
    assert await output(session, "new") == {"new": "new"}
    assert [item["value"] for item in await payloads(session, "item.completed")] == ["new"]


@agent
async def branches(turn, world):
    async def branch(name):
        try:
            await world.wait()
        finally:
            world.write(name)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(branch("task"))
        tasks.create_task(turn.step("step", branch, "step"))


async def test_an_interrupt_cancels_the_steps_and_tasks_of_the_turn(start, world):
    session = start(branches)
    await session.send("go", input_id="m")
    await world.reached(times=2)
    await session.interrupt()
    assert (await session.result("m")).outcome == "cancelled"
    await world.reached("ledger", times=2)
    assert await session.interrupt() is False


async def test_an_idle_session_leaves_memory_and_comes_back_with_a_new_epoch(runtime, start):
    session = start(echo)
    await output_of(session, "one", input_id="m")
    before = await session.snapshot()
    await leaves_memory(runtime, session)
    assert (await session.send("one", input_id="m")).duplicate
    assert await output_of(session, "two") == "two"
    assert (await session.snapshot()).epoch > before.epoch


async def test_a_killed_session_is_restarted_and_recovers_its_turn(runtime, start, world):
    session = start(two_steps, suffix="/with a slash")
    await session.send("a", input_id="a")
    await world.reached()
    assert (await node_of(runtime, session)).restarts == 0
    await replay(runtime, session, world)
    assert await output(session, "a") == "a"
    assert world.lines() == ["a"]
    for type in ("orphan.detected", "recovery.scanned", "recovery.completed"):
        assert len(await logged(session, f"session.{type}")) == 1
    with pytest.raises(tenure.NotFound):
        await runtime.kill("/sessions/default/no such session")
