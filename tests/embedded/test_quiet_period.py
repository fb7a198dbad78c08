import asyncio
import time
from dataclasses import replace

from tenure.host.host import Host
from tenure.host.settings import load_settings
from tests.support.waiting import DEADLINE, eventually


class Clock:
    offset = 0

    def now(self):
        return time.time() + self.offset


async def test_a_quiet_period_ends_again_if_the_clock_steps_back_while_it_waits_for_a_slot(home):
    clock, release = Clock(), asyncio.Event()

    async def agent(turn):
        await release.wait()

    settings = load_settings({"home": home, "max_active": 1, "coalesce_quiet": 0.05})
    async with Host(
        {"default": agent}, settings, lambda ports: replace(ports, clock=clock)
    ) as host:
        busy, quiet = map(host.runtime().session, ("busy", "quiet"))
        await busy.send("holds the slot", input_id="1")
        await quiet.send("waits", input_id="1", policy="coalesce")
        await eventually(lambda: host.system.limiter.contended)

        clock.offset = -3600
        release.set()
        await eventually(lambda: not host.system.limiter.active)
        clock.offset = 0

        assert (await asyncio.wait_for(quiet.result("1"), DEADLINE)).outcome == "succeeded"
