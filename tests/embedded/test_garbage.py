"""A session's actor is freed as it ends, with no help from the garbage collector."""

import gc
import weakref

import pytest

import tenure
from tenure.host.host import host_of
from tenure.kernel.events import SessionKey
from tests.support.sessions import output
from tests.support.waiting import eventually


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("killed", [False, True])
async def test_an_actor_is_freed_once_it_has_left_memory_or_been_killed(
    no_collector, world, killed
):
    async def agent(turn):
        if turn.text == "send":
            await turn.send("other", "hello")
            await world.wait()

    async with tenure.open(agent, idle_timeout=0) as runtime:
        session = runtime.session("s")
        await session.send("send", input_id="in")
        await world.reached()
        registry = host_of(runtime).system.registry
        actor = weakref.ref(registry.address(SessionKey("default", "s")).actor)
        if killed:
            await runtime.kill("/sessions/default/s")
        world.open()
        await output(session, "in")
        await eventually(lambda: actor() is None)
