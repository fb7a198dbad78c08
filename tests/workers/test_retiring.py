"""Code that will not stop, and workers that must go while they have other turns."""

import os
import signal

from tests.support.sessions import outcome_of, output, output_of, payloads, question
from tests.support.waiting import eventually
from tests.workers.support import gone, is_gone, pooled, serving, start, workers_of, written


async def leaving(runtime):
    async def node():
        found = (await workers_of(runtime)).values()
        return next((each for each in found if each.detail.get("phase") == "leaving"), None)

    return await eventually(node)


async def test_a_hung_thread_is_stopped_once_the_other_turns_have_moved(world):
    async with pooled(cancel_timeout=0.2) as runtime:
        agents = "two_steps", "pays", "asks", "hangs"
        stepping, paying, asking, hung = (start(runtime, world, agent) for agent in agents)
        for session, text in zip(
            (stepping, paying, asking, hung), ("a", "b", "", "step"), strict=True
        ):
            await session.send(text, input_id="in")
        old = await written(world, "hung")
        await world.reached("a")
        await world.reached("b")
        approval = await question(asking)
        await hung.interrupt()
        assert (await hung.result("in")).outcome == "cancelled"
        await hung.send("next", input_id="next")

        assert (await leaving(runtime)).path == f"/workers/1.{old}"
        new = await output_of(start(runtime, world, "where"))
        assert new != old and not is_gone(old)
        assert (await hung.snapshot()).running == ["next"], "It must not run beside the thread."
        world.open_all()
        assert await output(stepping, "in") == [old, new]
        assert await output(paying, "in") == new
        assert await output(hung, "next") == new and is_gone(old)
        await asking.approve(approval.id)
        assert await output(asking, "in") == new
        assert world.lines() == ["b"] and len(world.lines("first of a")) == 1
        for session in (stepping, paying, asking):
            assert not await payloads(session, "session.orphan.detected")
        assert "outlived cancel_timeout" in (await workers_of(runtime))["1"].last_error


async def test_code_is_stopped_however_it_hangs(world):
    async with pooled(cancel_timeout=0.2) as runtime:
        for times, how in enumerate(("to_thread", "timeout", "effect", "loop"), 1):
            session = start(runtime, world, "hangs")
            await session.send(how, input_id="in")
            pid = await written(world, "hung", times)
            if how != "timeout":
                await session.interrupt()
            await gone(pid)
            assert (await session.result("in")).outcome in ("cancelled", "failed")
            pending = (await session.snapshot()).pending
            assert [each.kind for each in pending] == ["confirmation"] * (how == "effect")
        assert (await outcome_of(session, "next")).outcome == "succeeded"


async def test_an_effect_that_reaches_no_safe_point_in_time_becomes_uncertain(world):
    async with pooled(shutdown_timeout=0.3) as runtime:
        session = start(runtime, world, "pays")
        await session.send("slow")
        worker, child = await written(world, "processes of slow")
        os.kill(worker, signal.SIGTERM)
        assert (await question(session)).kind == "confirmation"
        assert is_gone(worker) and is_gone(child)


async def test_a_worker_that_holds_the_gil_shows_where_gets_no_turns_and_is_killed(world):
    async with pooled(workers=2, worker_block_timeout=5) as runtime:
        session = start(runtime, world, "holds_the_gil_once")
        await session.send("go", input_id="in")
        blocked = await written(world, "hung")

        async def shows_where():
            """A worker that is slow to dump its threads is only said to be frozen."""
            return "in hold_the_gil" in "\n".join(await session.stack())

        await eventually(shows_where)
        others = [await output_of(start(runtime, world, "where")) for _ in range(3)]
        assert blocked not in others
        assert await output(session, "in") != blocked and is_gone(blocked)


async def test_a_worker_over_its_memory_limit_is_replaced_gently(world):
    async with pooled(worker_memory_max="250MiB") as runtime:
        paying = start(runtime, world, "pays")
        await paying.send("slow", input_id="in")
        await world.reached("slow")
        old = await output_of(start(runtime, world, "leaks"))
        await leaving(runtime)
        world.open_all()
        new = await output(paying, "in")
        assert await serving(runtime, 1) == [new] != [old]
        assert world.lines() == ["slow"] and not await payloads(paying, "item.uncertain")
