"""Schedules under the simulator's faults: kills, takeovers, lost commits and clocks that step."""

from collections import Counter
from contextlib import suppress
from itertools import pairwise

from tenure import TenureError
from tenure.api.service import DEFAULT_TENANT
from tenure.kernel.events import SessionKey
from tenure.testing.invariants import log_of
from tests.simulation.__main__ import report
from tests.simulation.world import World

SEEDS = 100
CONTENT = {"id": "tick", "script": ["step"]}


class ScheduledWorld(World):
    """Its hosts keep setting one schedule, as start-up code does, until the faults are spent."""

    def __init__(self, seed):
        super().__init__(seed, hosts=1 + seed % 2)
        self.missed = self.random.choice(["latest", "all", "skip"])
        self.timing = self.random.choice([{"every": 0.4}, {"every": 0.4}, {"cron": "* * * * *"}])

    def _look(self):
        if host := self._ready_host():
            if self._calm_since is None:
                host.call(self._set)
            elif self.reader.schedules(DEFAULT_TENANT, ("", ""), 1, None):
                host.call(self._remove)
        super()._look()

    async def _set(self, runtime):
        with suppress(TenureError):
            await runtime.schedule("n", CONTENT, session="s0", missed=self.missed, **self.timing)

    async def _remove(self, runtime):
        with suppress(TenureError):
            await runtime.unschedule("n")


def test_each_tick_is_one_input_whatever_happens_to_the_hosts():
    seen = Counter()
    for seed in range(SEEDS):
        world = ScheduledWorld(seed)
        violations = world.run()
        assert not violations, report(seed, violations)

        log = log_of(world.reader, SessionKey(DEFAULT_TENANT, "s0"))
        inputs = [event.payload["input_id"] for event in log if event.payload.get("schedule")]
        story = [event for event in log if event.type.startswith("schedule.")]
        ticks = [event.payload for event in story if event.type == "schedule.ticked"]
        assert inputs == [tick["input_id"] for tick in ticks if "input_id" in tick], seed
        assert all(earlier["at"] < later["at"] for earlier, later in pairwise(ticks)), seed
        for before, event in pairwise(story):
            if event.type == "schedule.set":
                assert before.type == "schedule.removed", seed
            elif event.type == "schedule.ticked":
                tick = event.payload
                assert tick.get("missed_from", tick["at"]) == before.payload["next_at"], seed
                assert tick["at"] <= event.time, seed
                assert world.missed != "all" or not tick.keys() & {"missed_from", "outcome"}, seed
        seen.update(key for tick in ticks for key in tick)
    assert seen["input_id"] > SEEDS and seen["missed_from"] and seen["outcome"]
