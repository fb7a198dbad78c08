"""Calls that arrive after the world has moved on."""

import asyncio
from contextlib import suppress
from queue import Queue

import pytest

import tenure
from tenure.actors.registry import Ask, ignore
from tenure.bridge import Reply, on_scheduler
from tenure.cluster import wire
from tenure.host.host import Host
from tenure.host.settings import load_settings
from tenure.kernel import commands as c
from tenure.kernel.command_table import COMMANDS
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import Origin, SessionKey, TurnEnded
from tests.support.servers import Postgres
from tests.support.sessions import leaves_memory, output, output_of, payloads
from tests.support.waiting import DEADLINE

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
            system.ports.scheduler.soon(system.ingress.call, KEY, wire.unpack_ask(packed), reply)
            await reply.future
            await output(runtime.session("s"), "r")
            await leaves_memory(runtime, runtime.session("s"))
        assert len(await payloads(runtime.session("s"), "session.input.admitted")) == 1


async def test_a_deleted_sessions_turn_does_not_end_the_first_turn_of_its_successor():
    async def agent(turn):
        if turn.text == "old":
            running.set_result(turn._attempt.channel.sender)
            await asyncio.Event().wait()
        return turn.text

    running = asyncio.Future()
    async with Host({"default": agent}, load_settings({})) as host:
        system, session, admitted = host.system, host.runtime().session("s"), Reply()
        await session.send("old")
        old = await running

        def all_at_once():
            system.ingress.call(KEY, Ask(COMMANDS["delete"](), Origin("caller", "d")), ignore)
            system.ingress.call(KEY, Ask(c.Send("new", "m"), Origin("caller", "r")), admitted)
            system.turn_host.send(
                old, [c.End(old.attempt, TurnEnded(outcome="succeeded", output="old"))]
            )

        await on_scheduler(system.ports.scheduler, all_at_once)
        await admitted.future
        assert await output(session, "m") == "new"


async def test_a_host_that_only_relays_refuses_its_callers_while_postgres_is_down():
    async def agent(turn):
        return turn.text

    with Postgres() as server:
        settings = {"store": server.url, "lease_ttl": 3, "shutdown_timeout": 1}
        async with (
            tenure.open(agent, home="a", **settings),
            tenure.open({}, home="b", **settings) as gateway,
        ):
            await output_of(gateway.session("s"))
            await asyncio.to_thread(server.stop)
            with suppress(DependencyUnavailable):
                receipt = await asyncio.wait_for(gateway.session("s").send("late"), DEADLINE)
                assert receipt.code == "DEPENDENCY_UNAVAILABLE"


async def test_a_deletion_whose_answer_is_lost_is_not_sent_again(postgres_url):
    async def agent(turn):
        return turn.text

    async with (
        tenure.open(agent, home="a", store=postgres_url) as owner,
        Host({}, load_settings({"home": "b", "store": postgres_url})) as gateway,
    ):
        await output_of(owner.session("s"), "old")
        rpc, lost = gateway.system.peers._rpc, Queue()

        def lose_the_answer(call, then):
            del rpc.call
            rpc.call(call, lambda answer, error: lost.put(then))

        rpc.call = lose_the_answer
        deleting = asyncio.create_task(gateway.runtime().session("s").delete())
        then = await asyncio.to_thread(lost.get, timeout=DEADLINE)
        await output_of(owner.session("s"), "new", input_id="m")
        gateway.system.ports.scheduler.soon(then, None, None)
        with pytest.raises(DependencyUnavailable, match="not known whether"):
            await deleting
        assert await output(owner.session("s"), "m") == "new"
