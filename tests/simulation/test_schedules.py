"""Schedules under the simulator's faults: kills, takeovers, lost commits and clocks that step."""

from collections import Counter

from tenure.kernel.rules import schedules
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


def test_a_tick_that_gives_a_second_input_is_caught(monkeypatch):
    take = schedules._take_tick

    def twice(tx, name, row):
        due = dict(row)
        take(tx, name, due)
        take(tx, name, due)

    monkeypatch.setattr(schedules, "_take_tick", twice)
    violations = (each for seed in range(SEEDS) for each in ScheduledWorld(seed).run())
    assert any(each.invariant == "a tick is one input" for each in violations)
