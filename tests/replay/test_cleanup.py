"""`turn.cleanup()` runs after an interrupt or a close, and at no other time that a turn is cut."""

import asyncio
import time
from contextlib import suppress

import pytest

import tenure
from tenure.kernel.model import CLEARED
from tenure.kernel.rules.effects import Instruction
from tenure.turn.calls import effects
from tests.replay.people import Deploys, approve, asked, started
from tests.replay.test_order import with_a_task_group, with_anyio, with_gather, with_wait
from tests.support.sessions import logged, output, payloads, question, reaches
from tests.support.waiting import eventually


def saga(world, middle=lambda turn: turn.approve("ship"), seat="a"):
    async def agent(turn):
        await turn.effect("hold", world.append, f"hold {seat}")
        try:
            await middle(turn)
        finally:
            async with turn.cleanup():
                await turn.step("look up", str, seat)
                await turn.effect("release", world.append, f"release {seat}")

    return agent


async def ending(session):
    assert (await session.result("m")).outcome == "cancelled"
    return (await payloads(session, "turn.ended"))[0]


@pytest.mark.parametrize("how", ["interrupt", "close", "pause, then interrupt"])
async def test_a_waiting_turn_cleans_up(opened, how):
    world = []
    async with opened(saga(world)) as runtime:
        session = await started(runtime)
        await asked(session)
        for verb in how.split(", then "):
            await getattr(session, verb)()
        assert not {"cleanup", "refused"} & (await ending(session)).keys()
    assert world == ["hold a", "release a"]


@pytest.mark.parametrize("run_all", [with_gather, with_a_task_group, with_anyio, with_wait])
async def test_each_task_cleans_up(opened, run_all):
    world = []

    async def agent(turn):
        await run_all(lambda seat: saga(world, seat=seat)(turn), "abc")

    async with opened(agent) as runtime:
        session = await started(runtime)
        await logged(session, "approval.requested", times=3)
        await asked(session)
        await session.interrupt()
        assert "cleanup" not in await ending(session)
    assert sorted(world) == [f"{verb} {seat}" for verb in ("hold", "release") for seat in "abc"]


async def test_clean_up_inside_a_step_is_reached(opened):
    world = []
    async with opened(lambda turn: turn.step("book", saga(world), turn)) as runtime:
        session = await started(runtime)
        await asked(session)
        await session.interrupt()
        assert "cleanup" not in await ending(session)
    assert world == ["hold a", "release a"]


async def test_parking_and_restarting_run_no_clean_up(replaying):
    world = []
    async with replaying(saga(world)) as runtime:
        session = await started(runtime)
        await asked(session)
        await runtime.restart()
        await runtime.crash()
        assert world == ["hold a"]
        await approve(session)
        await output(session, "m")
    assert world == ["hold a", "release a"]


async def test_a_release_waits_for_its_hold(replaying):
    world, may_land = [], asyncio.Event()

    async def hold():
        world.append("holding")
        await may_land.wait()
        world.append("held")

    async def agent(turn):
        try:
            await turn.effect("hold", hold)
        finally:
            asyncio.get_running_loop().call_later(0.1, may_land.set)
            async with turn.cleanup():
                await turn.effect("release", world.append, "released")

    async with replaying(agent) as runtime:
        session = await started(runtime)
        await eventually(lambda: world)
        await session.interrupt()
        await ending(session)
    assert world == ["holding", "held", "released"]


async def test_clean_up_goes_on_after_its_host_has_died(replaying):
    world, steps, back = [], [], asyncio.Event()

    async def slow(name):
        steps.append(name)
        await back.wait()

    async def agent(turn):
        try:
            await turn.step("work", slow, "work")
        finally:
            async with turn.cleanup():
                await turn.effect("first", world.append, "first")
                await turn.step("slow", slow, "clean-up")
                await turn.effect("second", world.append, "second")

    async with replaying(agent, cancel_timeout=600) as runtime:
        session = await started(runtime)
        await eventually(lambda: steps)
        await session.interrupt()
        await eventually(lambda: "clean-up" in steps)
        await runtime.crash()
        back.set()
        assert "cleanup" not in await ending(session)
    assert (world, steps) == (["first", "second"], ["work", "clean-up", "clean-up"])


@pytest.mark.parametrize("by", ["interrupt", "timeout"])
async def test_no_cancel_breaks_into_the_block(replaying, by):
    world, inside, go_on = [], asyncio.Event(), asyncio.Event()

    async def agent(turn):
        async with asyncio.timeout(3600):
            async with turn.cleanup():
                inside.set()
                await go_on.wait()
                with suppress(TimeoutError):
                    await asyncio.wait_for(turn.sleep(60), 0.01)
                await turn.effect("release", world.append, "release")
            world.append("went on")

    async with replaying(agent, cancel_timeout=600) as runtime:
        session = await started(runtime)
        await inside.wait()
        await (session.interrupt() if by == "interrupt" else runtime.advance(3600))
        await logged(
            session, *(["turn.cancelling"] if by == "interrupt" else ["item.completed", 2])
        )
        go_on.set()
        result = await session.result("m")
    assert world == ["release"]
    assert result.outcome == ("cancelled" if by == "interrupt" else "failed")


async def test_the_turns_end_names_a_call_that_stood_outside_the_block(opened):
    world = []

    async def agent(turn):
        try:
            await turn.approve("ship")
        finally:
            await turn.effect("release", world.append, "release")

    async with opened(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        await session.interrupt()
        assert (await ending(session))["refused"] == ["effect 'release'"]
    assert world == []


async def test_clean_up_that_outlasts_its_time_is_incomplete(replaying):
    async def agent(turn):
        try:
            await turn.approve("ship")
        finally:
            async with turn.cleanup():
                await turn.sleep(3600)

    async with replaying(agent, cancel_timeout=0.2) as runtime:
        session = await started(runtime)
        await asked(session)
        await session.interrupt()
        assert (await ending(session))["cleanup"] == "incomplete"


async def test_clean_up_that_no_replay_reaches_is_incomplete(replaying):
    world = []
    agent = Deploys(saga(world))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        await agent.deploy(runtime, saga(world, seat="b"))
        await session.interrupt()
        assert (await ending(session))["cleanup"] == "incomplete"
    assert world == ["hold a"]


async def test_a_cancelled_turn_needs_no_slot(replaying):
    world = []
    agents = {"saga": saga(world), "hog": lambda turn: turn.step("hog", asyncio.Event().wait)}
    async with replaying(agents, max_active=1) as runtime:
        session, hog = await started(runtime), runtime.session(agent="hog")
        await asked(session)
        await hog.send("go")
        await reaches(hog, "RUNNING")
        await session.interrupt()
        await ending(session)
    assert world == ["hold a", "release a"]


@pytest.mark.parametrize("how", ["fails", "returns"])
async def test_a_task_that_the_agent_leaves_behind_cleans_up(replaying, how):
    world, held = [], asyncio.Event()

    async def waits(turn):
        held.set()
        await turn.approve("ship")

    async def agent(turn):
        left_behind = asyncio.create_task(saga(world, waits)(turn))
        await held.wait()
        assert how == "returns" and left_behind

    async with replaying(agent) as runtime:
        await (await started(runtime)).result("m")
    assert world == ["hold a", "release a"]


async def test_effects_that_each_clean_up_do_not_wait_for_each_other(replaying):
    world, both = [], asyncio.Barrier(2)

    async def agent(turn):
        bodies = (saga(world, lambda turn: both.wait(), seat) for seat in "ab")
        await asyncio.gather(*(turn.effect("book", body, turn) for body in bodies))

    async with replaying(agent) as runtime:
        await output(await started(runtime), "m")
    assert sorted(world) == ["hold a", "hold b", "release a", "release b"]


async def test_clean_up_that_raises_is_incomplete(opened):
    async def agent(turn):
        try:
            await turn.approve("ship")
        finally:
            async with turn.cleanup():
                await turn.effect("release", int, "not a number")

    async with opened(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        await session.interrupt()
        assert (await ending(session))["cleanup"] == "incomplete"


async def test_a_busy_loop_has_time_to_clean_up_while_anyio_spins_in_its_cancel(opened):
    world = []

    async def agent(turn):
        await with_anyio(lambda _: with_a_task_group(saga(world), [turn]), [1])

    async def other_work():
        while True:
            time.sleep(0.006)
            await asyncio.sleep(0)

    async with opened(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        busy = asyncio.create_task(other_work())
        await session.interrupt()
        await session.result("m")
        busy.cancel()
        assert "cleanup" not in (await payloads(session, "turn.ended"))[0]
    assert world == ["hold a", "release a"]


async def test_a_block_that_only_the_replay_gets_to_takes_no_other_blocks_record(replaying):
    world, runs = [], []

    async def guarded(turn, seat, work):
        try:
            await work
        finally:
            async with turn.cleanup():
                await turn.effect("release", lambda: world.append(seat))
                if seat == "outer" and len(runs) == 1:
                    await asyncio.Event().wait()

    async def agent(turn):
        async def late():
            if len(runs) == 1:
                await asyncio.Event().wait()  # Its I/O is slow, and ends only on the replay.
            await guarded(turn, "inner", turn.sleep(3600))

        async def both():
            async with asyncio.TaskGroup() as group:
                group.create_task(late())
                group.create_task(turn.approve("ship"))

        runs.append(turn)
        await guarded(turn, "outer", both())

    async with replaying(agent, max_waiting=1) as runtime:
        session = await started(runtime)
        await asked(session)
        await session.interrupt()
        await eventually(lambda: world)
        await runtime.restart()
        ended = await ending(session)
    assert world == ["outer"] and "cleanup" not in ended
    assert ended["refused"] == ["effect 'release'"]


async def test_an_effect_in_a_block_goes_on_after_the_pause_that_refused_it(opened):
    world = []

    async def agent(turn):
        async with turn.cleanup():
            await turn.effect("release", world.append, "release", cost={"usd": 2})

    async with opened(agent) as runtime:
        session = runtime.session(budget={"usd": 1})
        await session.send("go", input_id="m")
        await logged(session, "turn.suspended")
        await session.top_up(usd=1)
        await output(session, "m")
    assert world == ["release"]


@pytest.mark.parametrize("is_paused_first", [False, True])
async def test_a_top_up_pays_for_the_clean_up_of_a_cancelled_turn(opened, is_paused_first):
    world = []

    async def agent(turn):
        try:
            await (turn.spend(usd=2) if is_paused_first else turn.approve("go on"))
        finally:
            async with turn.cleanup():
                await turn.effect("release", world.append, "release", cost={"usd": 3})

    async with opened(agent, cancel_timeout=600) as runtime:
        session = runtime.session(budget={"usd": 1})
        await session.send("go", input_id="m")
        await logged(session, "turn.suspended")
        await session.interrupt()
        await reaches(session, "PAUSED")
        for _ in range(2):
            await session.top_up(usd=1)
        assert (await session.result("m")).outcome == "cancelled"
    assert world == ["release"]


async def test_clean_up_hears_of_a_verdict_that_comes_as_it_is_told_to_wait(opened, monkeypatch):
    tries, see_through = [], effects._EffectRun._see_through

    def release():
        tries.append("release")
        if len(tries) == 1:
            raise tenure.Uncertain("No reply.")

    async def agent(turn):
        try:
            await turn.approve("go on")
        finally:
            async with turn.cleanup():
                await turn.effect("release", release)

    async def slowly(run):
        instruction, record = await run._begun
        if instruction is Instruction.WAIT:
            await session.resolve((await question(session)).id, "retry")
            await eventually(lambda: run._attempt.record.calls[record.id].status == CLEARED)
        await see_through(run)

    monkeypatch.setattr(effects._EffectRun, "_see_through", slowly)
    async with opened(agent, cancel_timeout=30) as runtime:
        session = await started(runtime)
        await asked(session)
        await session.interrupt()
        assert "cleanup" not in await ending(session)
    assert tries == ["release"] * 2
