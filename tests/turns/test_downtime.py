"""Time passes while the host is dead, by a real kill -9."""

import time
from pathlib import Path

import pytest

import tenure
from tests.protocol.hosts import sidecar
from tests.support.fixtures import world as world
from tests.support.sessions import log, logged, output
from tests.support.waiting import eventually
from tests.support.world import World

SOON = 3
_world = World(".")


async def reminder(turn):
    await turn.sleep(turn.inputs[0])
    await eventually(Path("killed").exists)  # The kill, however late, must cut off no effect.
    return await turn.effect("remind", _world.write, turn.session_id)


async def parent(turn):
    return await turn.child(asker, "refund")


async def asker(turn):
    return (await turn.approve("refund", timeout=SOON)).by


AGENTS = {"reminder": reminder, "parent": parent, "asker": asker}


async def test_sleeps_delays_and_a_childs_approval_each_end_once_after_downtime(home, world):
    async with sidecar(f"{__name__}:AGENTS", home) as host, tenure.connect(home=home) as runtime:
        await runtime.session("sleep").send(SOON, input_id="m")
        await runtime.session("delay").send(0, input_id="m", delay=SOON)
        await runtime.session("parent", agent="parent").send("go", input_id="m")
        await logged(runtime.session("sleep"), "item.started")
        [started] = await logged(runtime.session("parent"), "item.started")
        [asked] = await logged(runtime.session(started["session"]), "approval.requested")
        host.kill()
    Path("killed").touch()
    await eventually(lambda: time.time() > asked["expires_at"])

    for _ in range(2):
        async with tenure.open(AGENTS, home=home) as runtime:
            child = runtime.session(started["session"])
            with pytest.raises(tenure.Conflict, match="expired"):
                await child.approve(asked["id"])
            assert await output(runtime.session("parent"), "m") == "timeout"
            assert [event.type for event in await log(child)].count("approval.expired") == 1
            for id in ("sleep", "delay"):
                assert await output(runtime.session(id), "m") == id
    assert sorted(world.lines()) == ["delay", "sleep"]
