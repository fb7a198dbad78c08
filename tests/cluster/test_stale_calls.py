"""Calls that arrive after the world has moved on."""

import asyncio

from tenure.actors.bridge import Reply, on_scheduler
from tenure.actors.cluster import wire
from tenure.actors.directory import Ask, ignore
from tenure.host.host import Host
from tenure.host.settings import load_settings
from tenure.kernel import commands as c
from tenure.kernel.events import Origin, SessionKey
from tests.support.sessions import leaves_memory, output, payloads

KEY = SessionKey("default", "s")


async def test_a_forwarded_input_that_its_resend_has_overtaken_runs_once():
    """As when its first recipient was frozen, and has the session again by the time it wakes."""

    async def agent(turn):
        return turn.text

    async with Host({"default": agent}, load_settings({"idle_timeout": 0.05})) as host:
        system, runtime = host.system, host.runtime()
        for resent in (True, False):
            packed = wire.pack_ask(Ask(c.Send("once"), Origin("caller", "r")), resent=resent)
            reply = Reply()
            system.ports.scheduler.soon(system.call, KEY, wire.unpack_ask(packed), reply)
            await reply.future
            await output(runtime.session("s"), "r")
            await leaves_memory(runtime, runtime.session("s"))
        assert len(await payloads(runtime.session("s"), "session.input.admitted")) == 1


async def test_a_deleted_sessions_turn_does_not_end_the_first_turn_of_its_successor():
    async def agent(turn):
        if turn.text == "old":
            running.set()
            await asyncio.Event().wait()
        return turn.text

    running = asyncio.Event()
    async with Host({"default": agent}, load_settings({})) as host:
        system, session, admitted = host.system, host.runtime().session("s"), Reply()
        await session.send("old")
        await running.wait()
        plan = system.runner.attempts[KEY].plan

        def all_at_once():
            system.call(KEY, Ask(c.Control("delete"), Origin("caller", "d")), ignore)
            system.call(KEY, Ask(c.Send("new", "m"), Origin("caller", "r")), admitted)
            system.runner.tell(plan, c.End(plan.attempt, "succeeded", {"output": "old"}))

        await on_scheduler(system.ports.scheduler, all_at_once)
        await admitted.future
        assert await output(session, "m") == "new"
