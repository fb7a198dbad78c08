"""The runtime's own tree: kills, crash loops and poison turns."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

import tenure
from tenure.host.host import host_of
from tenure.kernel.events import SessionKey
from tests.support.sessions import (
    logged,
    nodes,
    outcome_of,
    output,
    output_of,
    path_of,
    payloads,
    question,
)
from tests.support.waiting import DEADLINE, eventually

PARTS = ["/", "/journal", "/sessions", "/sessions/default", "/timers", "/recovery"]


def crash(runtime, session_id):
    """Ends a session's actor as a bug in it would."""
    system = host_of(runtime).system
    actor = system.registry.address(SessionKey("default", session_id)).actor
    system.ports.scheduler.soon(actor.tell, lambda: 1 / 0)


@pytest.mark.parametrize("path", [*PARTS, "/sessions/default/s"])
async def test_any_actor_can_be_killed_under_calls_and_a_running_effect(home, world, path):
    async def pay(what):
        await world.wait()
        return world.write(what)

    async def agent(turn):
        paid = await turn.effect("pay", pay, turn.text)
        await turn.sleep(0.01)
        return paid

    async with tenure.open(agent, home=home) as runtime:
        session, texts = runtime.session("s"), [str(number) for number in range(8)]
        await session.send("first")
        await world.reached()
        sends = asyncio.gather(*(session.send(text, input_id=text) for text in texts))
        await asyncio.sleep(0)
        await runtime.kill(path)
        assert not any(receipt.duplicate or receipt.code for receipt in await sends)
        world.open()
        assert [await output(session, text) for text in texts] == texts
        [node] = [node for node in nodes(await runtime.tree()) if node.path == path]
        assert (node.status, node.restarts) == ("running", 1)
    assert world.lines() == ["first", *texts]


async def test_a_session_in_a_crash_loop_leaves_a_hundred_others_working(home):
    async def agent(turn):
        if turn.session_id == "bad":
            crash(runtime, "bad")
            await asyncio.Event().wait()
        return await turn.step("echo", str, turn.text)

    async def poison():
        bad = runtime.session("bad")
        for _ in range(2):
            assert (await outcome_of(bad)).outcome == "failed"

    async def work(session):
        turns = 0
        while turns < 3 or not looping.done():
            assert await output_of(session, str(turns)) == str(turns)
            turns += 1
            await asyncio.wait([looping], timeout=1)

    async with tenure.open(agent, home=home, idle_timeout=600) as runtime:
        looping = asyncio.ensure_future(poison())
        await asyncio.gather(*(work(runtime.session(f"good {n}")) for n in range(100)))
        await looping
        restarted = {n.path: n.restarts for n in nodes(await runtime.tree()) if n.restarts}
        assert restarted == {"/sessions/default/bad": 10}


async def test_any_number_of_bad_sessions_take_down_no_supervisor(home):
    async def agent(turn):
        crash(runtime, turn.session_id)
        await asyncio.Event().wait()

    async with tenure.open(agent, home=home) as runtime:
        results = await asyncio.gather(*(outcome_of(runtime.session(str(n))) for n in range(12)))
        assert {result.outcome for result in results} == {"failed"}
        assert not any(node.restarts for node in nodes(await runtime.tree()) if node.path in PARTS)


async def test_a_poison_turn_fails_after_five_deaths_and_its_session_goes_on(home, world):
    async def agent(turn):
        if turn.text == "poison":
            world.count("attempts")
            crash(runtime, "s")
            await asyncio.Event().wait()
        return "fine"

    async with tenure.open(agent, home=home) as runtime:
        session = runtime.session("s")
        await session.send("poison", input_id="poison")
        assert await output_of(session, "next") == "fine"
        result = await session.result("poison")
        assert result.outcome == "failed" and "5 times" in result.error
        assert len(world.lines("attempts")) == 5


async def test_deaths_with_new_results_between_them_never_fail_a_turn(home, world):
    async def agent(turn):
        deaths = world.count("attempts")
        await turn.step("further", int, deaths)
        if deaths < 8:
            crash(runtime, "s")
            await asyncio.Event().wait()
        return deaths

    async with tenure.open(agent, home=home) as runtime:
        assert await output_of(runtime.session("s")) == 8


@pytest.mark.parametrize("how", ["an operator's kill", "a clean stop"])
async def test_what_is_not_the_turns_doing_is_not_counted(home, world, how):
    async def agent(turn):
        await world.wait()

    async with tenure.open(agent, home=home) as runtime:
        await runtime.session("s").send("go", input_id="m")
        await world.reached()
        for attempt in range(2, 9) if how == "an operator's kill" else ():
            await runtime.kill(path_of(runtime.session("s")))
            await world.reached(times=attempt)
    for _ in range(7 if how == "a clean stop" else 0):
        attempts = len(world.lines("gate"))
        async with tenure.open(agent, home=home):
            await world.reached(times=attempts + 1)
    world.open()
    async with tenure.open(agent, home=home) as runtime:
        assert (await runtime.session("s").result("m")).outcome == "succeeded"


async def test_parking_is_not_counted(home):
    async def agent(turn):
        return bool(await turn.approve("go on"))

    async with tenure.open(agent, home=home, idle_timeout=0) as runtime:
        session = runtime.session("s")
        await session.send("go", input_id="m")
        await logged(session, "turn.suspended")
        await session.approve((await question(session)).id)
        assert await output(session, "m") is True
        assert not await payloads(session, "session.orphan.detected")


POISONED_APP = """
import asyncio, os, sys, tenure
from tests.support.waiting import eventually
from tests.support.world import World

world, running = World("."), set()
together = len(world.lines("deaths")) < 2

async def agent(turn):
    running.add(turn.session_id)
    if turn.session_id == "poison":
        await eventually(lambda: len(running) == 2 or not together)
        world.write(len(running), "deaths")
        os._exit(9)
    await asyncio.sleep(600 if together else 0.1)
    running.remove(turn.session_id)

async def main():
    async with tenure.open(agent, home=sys.argv[1]) as runtime:
        sessions = [runtime.session(name) for name in ("bystander", "poison")]
        for session in sessions:
            await session.send("go", input_id="m")
        for session in sessions:
            await session.result("m")

asyncio.run(main())
"""


async def test_a_turn_that_takes_its_process_down_is_failed_and_its_bystander_is_not(home, world):
    Path("app.py").write_text(POISONED_APP)
    starts = 0
    while await asyncio.to_thread(start_poisoned_app, home) == 9:
        starts += 1
        assert starts < 10
    assert world.lines("deaths") == [2, 2, 1, 1, 1]
    async with tenure.open({}, home=home) as runtime:
        assert "5 times" in (await runtime.session("poison").result("m")).error
        assert (await runtime.session("bystander").result("m")).outcome == "succeeded"


def start_poisoned_app(home):
    return subprocess.run([sys.executable, "app.py", home], timeout=DEADLINE).returncode


async def test_a_message_that_meets_its_session_leaving_memory_is_not_lost(home):
    async def talk(session):
        return [await output_of(session, str(number)) for number in range(50)]

    async with tenure.open(lambda turn: turn.text, home=home, idle_timeout=0) as runtime:
        talks = await asyncio.gather(*(talk(runtime.session(name)) for name in "abcd"))
        assert talks == [[str(number) for number in range(50)]] * 4

        async def all_gone():
            return not [node for node in nodes(await runtime.tree()) if node.path.count("/") > 2]

        await eventually(all_gone)


async def test_a_session_recovers_after_its_turn_left_a_ruled_on_effect_running(home, world):
    async def agent(turn):
        if turn.text == "pay":
            await turn.effect("pay", world.block, timeout=0.01)
        return turn.text

    async with tenure.open(agent, home=home) as runtime:
        session = runtime.session("s")
        await session.send("pay", input_id="m")
        await session.resolve((await question(session)).id, "retry")
        await session.interrupt()
        assert await output_of(session, "next") == "next"
        await runtime.kill(path_of(session))
        assert await output_of(session, "after a restart") == "after a restart"
        world.open()
