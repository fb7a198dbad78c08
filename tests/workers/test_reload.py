"""`tenure reload` and SIGHUP."""

import asyncio
import os
import py_compile
import signal
import subprocess
from pathlib import Path

import pytest

import tenure
from tests.protocol.hosts import TENURE, sidecar
from tests.support.sessions import logged, output, output_of, payloads, question, reaches
from tests.support.waiting import eventually
from tests.workers.support import gone, is_gone, pooled, serving, start, workers_of

SOURCE = """
from tests.support.world import World

async def agent(turn):
    world = World(turn.metadata["world"])

    async def work():
        await world.wait(turn.text)
        return world.write([turn.text, {mark!r}])

    if turn.text.startswith("step"):
        await turn.step("work", work)
    elif turn.text.startswith("effect"):
        await turn.effect("work", work)
    elif turn.text.startswith("ask"):
        await turn.step({step!r}, str, 1)
        await turn.approve("go on")
        await turn.effect("after", str, 2)
    return await turn.step("mark", lambda: {mark!r})

AGENTS = dict.fromkeys({names!r}, agent)
"""


def ship(mark, step="look up", names=("shop",)):
    Path("shop.py").write_text(SOURCE.format(mark=mark, step=step, names=names))


async def begin(runtime, world, text):
    session = start(runtime, world, "shop")
    await session.send(text, input_id="in")
    await (logged(session, "turn.suspended") if text.startswith("ask") else world.reached(text))
    return session


async def grant(session):
    await session.approve((await question(session)).id)


async def version_of(session):
    return (await payloads(session, "turn.started"))[-1]["app_version"]


async def test_running_turns_end_on_the_old_code_and_a_broken_reload_changes_nothing(world, home):
    ship("v1")
    async with (
        sidecar("shop.py:AGENTS", home, workers=1) as host,
        tenure.connect(home=home) as runtime,
    ):
        (old,) = await serving(runtime, 1)
        running, early, late = [
            await begin(runtime, world, text) for text in ("step", "ask", "ask")
        ]

        Path("shop.py").write_text("import missing_library")
        command = [*TENURE, "reload", "--home", home]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        assert done.returncode == 1 and "the old ones stay" in done.stderr
        assert "No module named 'missing_library'" in done.stderr
        assert await serving(runtime, 1) == [old]

        ship("v2", names=("shop", "added"))
        version = await runtime.reload()
        added = start(runtime, world, "added")
        assert await output_of(added) == "v2"
        assert await version_of(added) == version != await version_of(running)
        await grant(early)
        assert await output(early, "in") == "v1", "A worker still had its version."
        world.open_all()
        assert await output(running, "in") == "v1"
        assert await serving(runtime, 1) != [old] and is_gone(old)
        await grant(late)
        assert await output(late, "in") == "v2"

        ship("v3")
        host.process.send_signal(signal.SIGHUP)

        async def switched():
            return await output_of(running) == "v3"

        await eventually(switched)
        assert await host.stop() == 0


async def test_past_the_timeout_turns_move_and_running_effects_are_still_waited_for(world):
    ship("v1")
    async with pooled("shop.py:AGENTS", reload_timeout=0.1, shutdown_timeout=0.5) as runtime:
        (old,) = await serving(runtime, 1)
        stepping, paying = [await begin(runtime, world, text) for text in ("step", "effect")]
        ship("v2")
        await runtime.reload()
        await world.reached("step", times=2)
        world.open("step")
        assert await output(stepping, "in") == "v2"
        await asyncio.sleep(1)  # Longer than any time after which a worker is killed.
        assert not is_gone(old)
        world.open("effect")
        assert await output(paying, "in") == "v2"
        assert world.lines() == [["step", "v2"], ["effect", "v1"]]
        await gone(old)


async def test_a_held_turn_goes_on_when_a_reload_brings_a_version_that_fits(world):
    ship("v1")
    async with pooled("shop.py:AGENTS") as runtime:
        session = await begin(runtime, world, "ask")
        Path("shop.py").write_text(Path("shop.py").read_text().replace("go on", "proceed"))
        await runtime.reload()
        await grant(session)
        await reaches(session, "PAUSED")
        ship("v3")
        await runtime.reload()
        assert await output(session, "in") == "v3"


async def test_a_worker_that_restarts_on_changed_code_brings_the_others_along(world):
    ship("v1")
    async with pooled("shop.py:AGENTS", workers=2) as runtime:
        old = await serving(runtime, 2)
        ship("v2")
        await runtime.kill("/workers/1")
        await gone(*old)
        assert [await output_of(start(runtime, world, "shop")) for _ in range(2)] == ["v2", "v2"]


async def test_a_host_is_not_ready_while_no_worker_can_start_and_loses_no_input(world):
    ship("v1")
    async with pooled("shop.py:AGENTS", probe_interval=0.05) as runtime:

        async def degraded():
            return (await runtime.diagnostics())["state"] == "Degraded"

        Path("shop.py").write_text("broken(")
        await runtime.kill("/workers/1")
        session = start(runtime, world, "shop")
        await session.send("go", input_id="in")
        await eventually(degraded)
        assert await session.stack() == ["It is waiting for a worker."]
        ship("v2")
        await runtime.reload()
        assert await output(session, "in") == "v2"


async def test_a_reload_follows_a_link_that_a_deploy_has_moved(world, tmp_path, monkeypatch):
    current = tmp_path / "current"
    for release in ("v2", "v1"):
        (tmp_path / release).mkdir()
        monkeypatch.chdir(tmp_path / release)
        ship(release)
    current.symlink_to("v1")
    monkeypatch.setenv("PWD", str(current))
    async with pooled("shop:AGENTS") as runtime:
        current.unlink()
        current.symlink_to("v2")
        await runtime.reload()
        assert await output_of(start(runtime, world, "shop")) == "v2"


async def test_a_reload_runs_the_text_of_files_whose_size_and_time_are_the_same(world):
    ship("v1")
    os.utime("shop.py", (1, 1))
    py_compile.compile("shop.py")
    async with pooled("shop:AGENTS") as runtime:
        ship("v2")
        os.utime("shop.py", (1, 1))
        await runtime.reload()
        assert await output_of(start(runtime, world, "shop")) == "v2"


async def test_a_reload_that_hangs_is_in_the_tree_and_gives_way_to_the_next(world):
    ship("v1")
    async with pooled("shop.py:AGENTS") as runtime:

        async def hanging():
            node = (await workers_of(runtime)).get("1.next")
            return node and Path("hung").exists() and node.detail["pid"]

        Path("shop.py").write_text("import time; open('hung', 'w'); time.sleep(600)")
        first = asyncio.create_task(runtime.reload())
        await eventually(hanging)
        await runtime.kill("/workers/1.next")
        with pytest.raises(tenure.TenureError, match="stopped"):
            await first

        Path("hung").unlink()
        second = asyncio.create_task(runtime.reload())
        hung = await eventually(hanging)
        ship("v2")
        assert await runtime.reload() == await second
        await gone(hung)
        await serving(runtime, 1)
        assert await output_of(start(runtime, world, "shop")) == "v2"


async def test_a_host_without_workers_refuses_and_names_the_way_out():
    async with tenure.open(asyncio.sleep, home="home") as runtime:
        with pytest.raises(tenure.UnsupportedCapability, match="--workers"):
            await runtime.reload()


async def test_a_held_turn_does_not_keep_trying_an_old_worker_that_lacks_its_agent(world):
    ship("v1")
    async with pooled("shop.py:AGENTS") as runtime:
        (old,) = await serving(runtime, 1)
        await begin(runtime, world, "step")
        ship("v2", names=("shop", "added"))
        await runtime.reload()
        session = start(runtime, world, "added")
        await session.send("ask")
        await logged(session, "turn.suspended")
        Path("shop.py").write_text(Path("shop.py").read_text().replace("go on", "proceed"))
        await runtime.reload()
        await grant(session)
        await logged(session, "turn.held")
        for _ in range(20):
            await output_of(start(runtime, world, "shop"))
        assert not is_gone(old) and len(await payloads(session, "turn.held")) <= 3
        world.open_all()


async def test_sighup_does_not_stop_a_service_that_has_no_workers(world, home):
    ship("v1")
    async with sidecar("shop.py:AGENTS", home) as host, tenure.connect(home=home) as runtime:
        host.process.send_signal(signal.SIGHUP)
        for _ in range(3):
            assert await output_of(start(runtime, world, "shop")) == "v1"
        assert (await runtime.diagnostics())["state"] == "Ready"
