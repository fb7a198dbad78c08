"""Real processes, ended by real signals, in every state that has work to lose."""

import signal

import pytest

import tenure
from tests.support.sessions import (
    leaves_memory,
    log,
    logged,
    output,
    payloads,
    question,
    reaches,
    states,
)
from tests.support.waiting import eventually


async def test_a_turn_killed_in_a_step_finishes_with_no_one_asking(launch, reopen, world):
    app = launch()
    app.send("worker")
    await world.reached()
    app.end()
    async with reopen() as runtime:
        await world.reached(times=2)
        world.open()
        session = runtime.session("worker")
        [ended] = await logged(session, "turn.ended")
        assert (ended["outcome"], ended["output"]) == ("succeeded", "go")
        snapshot, [listed] = await session.snapshot(), await runtime.sessions()
        assert snapshot.state == listed.state == (await states(session))[-1] == "IDLE"
        assert snapshot.last_seq == len(await log(session))
        [scanned] = await payloads(session, "session.recovery.scanned")
        assert (scanned["reused"], scanned["orphan"], scanned["needs_confirmation"]) == (2, 1, 0)
    assert world.lines("reads") == world.lines() == ["go"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
async def test_every_acknowledged_input_ends_once_and_in_order(launch, reopen, world, how):
    app, ids = launch(), [f"m{number}" for number in range(11)]
    for id in ids:
        app.send("worker", id, id)
    await world.reached()
    assert app.end(how) == {signal.SIGTERM: 0, signal.SIGKILL: -how}[how]
    world.open()
    async with reopen() as runtime:
        session = runtime.session("worker")
        assert (await session.send("m5", input_id="m5")) == tenure.Receipt("queued", "m5", True, 5)
        assert [await output(session, id) for id in ids] == ids
        ends = await payloads(session, "turn.ended")
        assert [end["input_ids"] for end in ends] == [[id] for id in ids]
    assert world.lines() == ids


@pytest.mark.parametrize("parked", [False, True], ids=["still in memory", "parked"])
async def test_an_approval_outlives_a_kill(launch, reopen, world, parked):
    app = launch(idle_timeout=0 if parked else 30)
    app.send("asker", "order 7")
    await eventually(lambda: "WAITING_APPROVAL" in app.call("asker", "snapshot"))
    if parked:
        await eventually(lambda: app.call("asker", "stack") == "[]")
    before = app.call("asker", "snapshot")
    app.end()
    async with reopen(idle_timeout=0) as runtime:
        session = runtime.session("asker")
        [asked] = await runtime.pending()
        assert repr(asked) in before and asked.preview == {"order": "order 7"}
        with pytest.raises(tenure.NotFound):
            await session.approve("made up")
        await leaves_memory(runtime, session)
        assert world.lines() == []
        await session.approve(asked.id)
        assert await output(session, "m") is True
    assert world.lines() == ["order 7"]


async def test_a_session_killed_while_draining_completes(launch, reopen, world):
    app = launch(cancel_timeout=600)
    app.send("payer")
    app.send("payer", input_id="waiting")
    await world.reached()
    app.call("payer", "close")
    assert "DRAINING" in app.call("payer", "snapshot")
    app.end()
    async with reopen() as runtime:
        session = runtime.session("payer")
        await reaches(session, "COMPLETED")
        outcomes = [(await session.result(id)).outcome for id in ("m", "waiting")]
        assert outcomes == ["cancelled", "dropped"]
        await session.resolve((await question(session)).id, "done")
        assert await runtime.pending() == []
    assert len(world.lines()) == 1


@pytest.mark.parametrize(
    ("declared", "result", "lines"),
    [("idempotent", "paid", 2), ("reconcile", "found", 1), ("reconcile, unsent", "paid", 1)],
)
async def test_an_effect_cut_off_by_a_kill_is_settled_as_it_was_declared(
    launch, reopen, world, declared, result, lines
):
    app = launch()
    app.send("payer", declared)
    await world.reached()
    app.end()
    world.open()
    async with reopen() as runtime:
        assert await output(runtime.session("payer"), "m") == result
        intent = (await payloads(runtime.session("payer"), "item.started"))[0]
    assert world.lines() == [intent["action_id"]] * lines


async def test_an_effect_that_kills_its_process_runs_once_in_five_starts(launch, reopen, world):
    app = launch()
    app.call("killer", "send", content="go")
    assert app.process.wait() == -signal.SIGKILL
    for start in "12345":
        app = launch()
        app.send("echo", start, start)
        assert f"output='{start}'" in app.call("echo", "result", input_id=start)
        app.end()
    async with reopen() as runtime:
        doubt = await question(runtime.session("killer"))
        assert (doubt.kind, await runtime.pending()) == ("confirmation", [doubt])
        assert len(await payloads(runtime.session("killer"), "item.needs_confirmation")) == 1
    assert world.lines() == ["paid"]
