"""Order and ownership rest on seqs and epochs, so no clock can upset them."""

import asyncio
import dataclasses

import tenure
from tenure.actors.wiring import Notice
from tenure.host.host import Host
from tests.support.sessions import log, logged, output, output_of, payloads, question


class FrozenClock:
    time = 2_000_000_000.0

    def now(self):
        return self.time


class HeldScan:
    """A store whose answer to the recovery scan is held back until it is out of date."""

    def __init__(self, store, world):
        self._store, self._world = store, world

    def __getattr__(self, name):
        return getattr(self._store, name)

    def unfinished(self, *args):
        keys = self._store.unfinished(*args)
        self._world.block("scan")
        return keys


async def test_an_input_sent_while_the_recovery_scan_is_held_runs_once(world):
    async def agent(turn):
        world.write(turn.text)
        await world.wait()

    def host(store):
        def adapt(ports):
            return dataclasses.replace(ports, clock=FrozenClock(), store=store(ports.store))

        return Host({"default": agent}, tenure.Settings(), adapt)

    async def send_during_the_scan():
        await world.reached("scan")
        await second.runtime().session("old").send("behind old", input_id="m")
        await second.runtime().session("new").send("new", input_id="m")
        await world.reached(times=3)
        world.open("scan")

    async with host(lambda store: store) as first:
        await first.runtime().session("old").send("old")
        await world.reached()
    second = host(lambda store: HeldScan(store, world))
    sending = asyncio.create_task(send_during_the_scan())
    async with second:
        await sending
        await second.runtime().kill("/recovery")
        world.open()
        for id in ("old", "new"):
            await output(second.runtime().session(id), "m")
    assert sorted(world.lines()) == ["behind old", "new", "old", "old"]


async def test_a_clock_that_steps_back_and_forth_repeats_no_turn_and_no_timer(world):
    clock = FrozenClock()

    async def agent(turn):
        if turn.text == "ask":
            await turn.approve("pay", timeout=60)
            await world.wait()
        await turn.effect("note", world.write, turn.text)

    def step(seconds):
        clock.time += seconds
        host.system.timers.tell(Notice.CLOCK_JUMPED)

    settings = tenure.Settings(idle_timeout=0)
    host = Host({"default": agent}, settings, lambda ports: dataclasses.replace(ports, clock=clock))
    async with host:
        session = host.runtime().session("s")
        await session.send("ask")
        await question(session)
        step(-3600)
        await session.send("sent an hour ago")
        assert await payloads(session, "approval.expired") == []
        step(+7200)
        await logged(session, "approval.expired")
        step(-3600)
        await session.send("sent at first")
        step(+3600)
        world.open()
        await output_of(session, "last")
        types = [event.type for event in await log(session)]
    assert (types.count("approval.expired"), types.count("turn.started")) == (1, 4)
    assert world.lines() == ["ask", "sent an hour ago", "sent at first", "last"]
