"""Workers and hosts that die, and what becomes of their turns, effects and processes."""

import os
import shutil
import signal
import threading
from contextlib import asynccontextmanager

import psutil

import tenure
from tenure.kernel.commands import Begin
from tenure.workers.attempts import RemoteAttempts
from tenure.workers.process import WorkerProcess
from tests.protocol.hosts import sidecar
from tests.support.sessions import output, output_of, payloads, question
from tests.support.waiting import eventually, freeze
from tests.workers.support import APP, gone, is_gone, pooled, serving, start, workers_of, written


async def test_only_a_dead_workers_turns_replay_and_each_effect_goes_by_its_class(world, patient):
    async with pooled(workers=2) as runtime:
        sessions, places = {}, {}
        for name in ("known", "spared", "unknown"):
            sessions[name] = start(runtime, world, "pays")
            await sessions[name].send(name, input_id="in")
            places[name] = await written(world, f"processes of {name}")
        worker = places["known"][0]
        assert places["unknown"][0] == worker != places["spared"][0]

        os.kill(worker, signal.SIGKILL)
        assert (await question(sessions["unknown"])).kind == "confirmation"
        assert is_gone(places["unknown"][1]), "It was reported before its processes were gone."
        await world.reached("processes of known", times=2)
        assert is_gone(places["known"][1]) and not is_gone(places["spared"][1])
        world.open_all()
        assert await output(sessions["known"], "in") != worker
        assert await output(sessions["spared"], "in") == places["spared"][0]
        assert sorted(world.lines()) == ["known", "spared"]
        assert [len(world.lines(f"steps of {name}")) for name in sessions] == [1, 1, 1]
        assert not await payloads(sessions["spared"], "session.orphan.detected")
        (restarted,) = [node for node in (await workers_of(runtime)).values() if node.restarts]
        assert "SIGKILL" in restarted.last_error


async def test_an_effect_may_still_land_if_a_process_of_its_worker_will_not_end(world, monkeypatch):
    wait = WorkerProcess.wait
    monkeypatch.setattr(WorkerProcess, "wait", lambda it: wait(it)._replace(all_gone=False))
    async with pooled() as runtime:
        session = start(runtime, world, "pays")
        await session.send("known")
        await world.reached("known")
        await runtime.kill("/workers/1")
        assert "may yet land" in (await question(session)).reason
        assert len(world.lines("known")) == 1


async def test_an_effect_that_had_not_passed_its_check_is_not_in_doubt(world, monkeypatch):
    reply, withheld = RemoteAttempts._reply, threading.Event()

    def withhold_the_first_intent(attempts, id, kind, *outcome):
        if kind is Begin and not withheld.is_set():
            return withheld.set()
        return reply(attempts, id, kind, *outcome)

    monkeypatch.setattr(RemoteAttempts, "_reply", withhold_the_first_intent)
    async with pooled() as runtime:
        session = start(runtime, world, "pays_at_once")
        await session.send("go", input_id="in")
        await eventually(withheld.is_set)
        assert await payloads(session, "item.started") and not world.lines()
        first = await written(world, "workers")
        await runtime.kill("/workers/1")
        assert await output(session, "in") == "paid"
        assert world.lines() == ["paid"] and is_gone(first)
        (orphaned,) = await payloads(session, "session.orphan.detected")
        assert orphaned["deaths"] == 0, "An operator's kill is not the turn's doing."


async def test_a_turn_that_keeps_killing_workers_runs_apart_and_fails(world, patient):
    async with pooled(workers=2) as runtime:
        guilty, innocent = start(runtime, world, "segfaults"), start(runtime, world, "pays")
        await guilty.send("go", input_id="in")
        await world.reached("crash")
        await innocent.send("slow", input_id="in")
        other, _ = await written(world, "processes of slow")
        world.open("crash")
        await world.reached("crashes", times=3)
        pids = {
            node.detail.get("pid")
            for name, node in (await workers_of(runtime)).items()
            if name.isdigit()
        }
        assert world.lines("crashes")[2] not in pids

        result = await guilty.result("in")
        assert result.outcome == "failed" and "down 5 times" in result.error
        world.open("slow")
        assert await output(innocent, "in") == other
        assert (await workers_of(runtime))["1"].restarts + (await workers_of(runtime))[
            "2"
        ].restarts == 2


@asynccontextmanager
async def killed_with_all_else_frozen(world, home, **settings):
    """Gives a session that was in an effect, and the processes that its host has left."""
    async with sidecar(APP, home, workers=1, **settings) as host:
        async with tenure.connect(home=home) as runtime:
            session = start(runtime, world, "pays")
            await session.send("known", input_id="in")
        worker, child = await written(world, "processes of known")
        left = [psutil.Process(worker).parent(), psutil.Process(worker), psutil.Process(child)]
        try:
            for process in left:
                await freeze(process.pid)
            host.kill()
            yield session.id, [process.pid for process in left]
        finally:
            for process in filter(psutil.Process.is_running, left):
                process.kill()


async def test_the_next_host_ends_what_is_left_before_an_effect_runs_again(world, home):
    async with killed_with_all_else_frozen(world, home) as (id, left), pooled(home=home) as runtime:
        assert all(map(is_gone, left))
        world.open_all()
        await output(runtime.session(id), "in")
    assert world.lines() == ["known"]


async def test_a_peer_does_not_take_a_host_for_dead_while_its_worker_is_there(
    world, home, postgres_url
):
    async with (
        killed_with_all_else_frozen(world, home, store=postgres_url) as (id, _),
        pooled(home="other", store=postgres_url) as runtime,
    ):
        session = runtime.session(id)
        asked = await question(session)
        assert "may yet land" in asked.reason
        world.open_all()
        await session.resolve(asked.id, "retry")
        assert await output(session, "in") in await serving(runtime, 1)
    assert world.lines() == ["known"]


async def test_even_a_frozen_worker_and_its_children_end_with_their_host(world, home):
    async with sidecar(APP, home, workers=1) as host:
        async with tenure.connect(home=home) as runtime:
            await serving(runtime, 1)
            await output_of(start(runtime, world, "where"))
            await start(runtime, world, "pays").send("one")
        worker, child = await written(world, "processes of one")
        await freeze(worker)
        host.kill()
        await gone(worker, child)


async def test_a_host_on_a_copy_of_a_home_leaves_the_originals_workers_alone(home, tmp_path):
    async with pooled(home=home) as runtime:
        (worker,) = await serving(runtime, 1)
        shutil.copytree(home / "processes", tmp_path / "copy/processes")
        async with tenure.open(lambda turn: None, home=tmp_path / "copy"):
            assert not is_gone(worker) and not any((tmp_path / "copy/processes").iterdir())
