"""Stopping a runtime, and opening its home again, perhaps with other code."""

import asyncio
from contextlib import suppress
from uuid import uuid4

import pytest

import tenure
from tests.support.sessions import (
    logged,
    output,
    output_of,
    payloads,
    question,
    states,
)
from tests.support.waiting import eventually


async def echo(turn):
    return turn.text


async def stopped_at_the_gate(agent, world, **settings):
    """Leaves input `m` of session `s` unfinished in the home."""
    async with tenure.open(agent, **settings) as runtime:
        await runtime.session("s").send("go", input_id="m")
        await world.reached()


async def test_a_stop_closes_no_session_and_its_turn_resumes_unasked(world):
    async def agent(turn):
        await turn.effect("pay", world.write, "paid")
        try:
            await world.wait()
        finally:
            await turn.effect("sign off", world.write, "signed off")

    await stopped_at_the_gate(agent, world)
    assert world.lines() == ["paid"]
    world.open()
    async with tenure.open(agent) as runtime:
        await world.reached("ledger", times=2)
        session = runtime.session("s")
        await output(session, "m")
        assert await states(session) == ["RUNNING", "IDLE"]
        assert await payloads(session, "session.orphan.detected") == []
    assert world.lines() == ["paid", "signed off"]


async def test_a_stop_refuses_input_and_lets_a_running_effect_finish(world):
    async def pay():
        await world.wait()
        return world.write("paid")

    async def agent(turn):
        return await turn.effect("pay", pay)

    async def open_the_gate_once_refused(session):
        async def refused():
            return (await session.send("go", input_id="m")).code == "DEPENDENCY_UNAVAILABLE"

        await eventually(refused)
        world.open()

    async with tenure.open(agent) as runtime:
        await runtime.session("s").send("go", input_id="m")
        await world.reached()
        opening = asyncio.create_task(open_the_gate_once_refused(runtime.session("s")))
    await opening
    assert world.lines() == ["paid"]
    async with tenure.open(agent) as runtime:
        assert await output(runtime.session("s"), "m") == "paid"
    assert world.lines() == ["paid"]


async def test_an_effect_that_outlasts_the_stop_needs_confirmation(world):
    async def agent(turn):
        await turn.effect("pay", world.wait)

    await stopped_at_the_gate(agent, world, shutdown_timeout=0.3)
    async with tenure.open(agent) as runtime:
        assert (await question(runtime.session("s"))).kind == "confirmation"
    assert len(world.lines("gate")) == 1


async def test_a_caller_who_waits_is_told_of_the_stop(world):
    async with tenure.open(lambda turn: world.wait()) as runtime:
        session = runtime.session("s")
        await session.send("go", input_id="m")
        waiting = asyncio.create_task(session.result("m"))
        await world.reached()
    with pytest.raises(tenure.DependencyUnavailable):
        await waiting


async def test_ids_state_and_history_outlive_a_restart():
    async def agent(turn):
        turn.state["count"] = turn.state.get("count", 0) + 1
        return turn.state["count"], [past.output[0] for past in await turn.history(last=1)]

    async with tenure.open(agent) as runtime:
        await output_of(runtime.session("s"), "one", input_id="m")
        await output_of(runtime.session("s"), "two")
    async with tenure.open(agent) as runtime:
        session = runtime.session("s")
        assert await session.send("one", input_id="m") == tenure.Receipt("admitted", "m", True)
        assert await output_of(session) == [3, [2]]


async def test_an_approval_that_expired_during_downtime_is_denied_unasked(world):
    async def agent(turn):
        world.write(bool(await turn.approve("pay", timeout=0.3)))

    async with tenure.open(agent) as runtime:
        await runtime.session("s").send("go")
        await logged(runtime.session("s"), "approval.requested")
    async with tenure.open(agent) as runtime:
        await logged(runtime.session("s"), "turn.ended")
    assert set(world.lines()) == {False}


async def test_a_session_waits_on_a_host_that_lacks_its_agent(world):
    async def gated(turn):
        await world.wait()
        return "done"

    await stopped_at_the_gate({"gated": gated}, world)
    world.open()
    async with tenure.open({"echo": echo}) as runtime:
        assert (await runtime.session("s").send("more", input_id="more")).status == "queued"
        assert "'gated'" in (await runtime.session("s").snapshot()).waiting_for
    async with tenure.open({"echo": echo, "gated": gated}) as runtime:
        assert [await output(runtime.session("s"), id) for id in ("m", "more")] == ["done"] * 2


async def test_steps_may_be_added_and_removed_between_deploys(world):
    async def before(turn):
        await turn.step("old", str)
        await turn.effect("pay", world.write, "paid")
        await world.wait()

    async def after(turn):
        await turn.step("new", str)
        await turn.effect("pay", world.write, "paid")
        await turn.effect("mail", world.write, "mailed")

    await stopped_at_the_gate(before, world)
    async with tenure.open(after) as runtime:
        await output(runtime.session("s"), "m")
    assert world.lines() == ["paid", "mailed"]


async def test_a_replay_that_leaves_the_recorded_path_fails_and_shows_both_effects(world):
    references = []

    async def agent(turn):
        references.append(uuid4().hex)
        with suppress(Exception):
            await turn.effect("pay", world.write, references[-1])
        await world.wait()

    await stopped_at_the_gate(agent, world)
    async with tenure.open(agent) as runtime:
        result = await runtime.session("s").result("m")
    assert result.outcome == "failed"
    assert references[0] in result.error and references[1] in result.error
    assert world.lines() == references[:1]


async def test_a_new_effect_waits_until_those_on_record_are_claimed(world):
    async def before(turn):
        await turn.effect("old", world.write, "old")
        await world.wait()

    async def after(turn):
        async def claim_late():
            await turn.step("slow", asyncio.sleep, 0.1)
            world.write("claiming")
            await turn.effect("old", world.write, "old")

        await asyncio.gather(turn.effect("new", world.write, "new"), claim_late())

    await stopped_at_the_gate(before, world)
    async with tenure.open(after) as runtime:
        await output(runtime.session("s"), "m")
    assert world.lines() == ["old", "claiming", "new"]


async def test_a_key_keeps_an_effects_identity_when_its_arguments_vary(world):
    async def agent(turn):
        reference = await turn.effect("pay", world.write, uuid4().hex, key="order 7")
        await world.wait()
        return reference

    await stopped_at_the_gate(agent, world)
    world.open()
    async with tenure.open(agent) as runtime:
        assert [await output(runtime.session("s"), "m")] == world.lines()
