"""Schedules under the simulator's faults: kills, takeovers, lost commits and clocks that step."""

from collections import Counter

from tests.simulation.__main__ import report
from tests.simulation.variants import ScheduledWorld

SEEDS = 100


def test_each_tick_is_one_input_whatever_happens_to_the_hosts():
    seen = Counter()
    for seed in range(SEEDS):
        world = ScheduledWorld(seed)
        violations = world.run()
        assert not violations, report(seed, violations, ScheduledWorld)
        seen.update(key for tick in world.ticks for key in tick)
    assert seen["input_id"] > SEEDS and seen["missed_from"] and seen["outcome"]
