"""The random programs find a break of each of the first six rules of replay."""

from itertools import takewhile

import pytest

from tenure.kernel import events
from tenure.kernel.rules import calls
from tenure.turn.attempt import Attempt
from tenure.turn.record import Record
from tenure.turn.replay import lookalikes, replay
from tests.replay import running

SEEDS = range(20_000)


def results_come_as_they_are_asked_for(patch):
    patch.setattr(Record, "place_of", lambda record, id, call: None)


def timers_fire_at_half_their_time(patch):
    def hasty(tx, spec):
        started = events.ItemStarted(*spec.values())
        started.due = tx.now + spec.seconds / 2
        tx.emit(started)

    patch.setattr(calls, "_start_clock", hasty)


def every_lookalike_counts_as_the_same(patch):
    patch.setattr(lookalikes, "same", lambda one, other: True)


def an_effect_that_is_tried_again_counts_as_new(patch):
    patch.setattr(lookalikes.Lookalikes, "repeats", lambda *args: (None, None))


def a_replay_leaves_out_a_calls_changes_to_the_state(patch):
    apply_edits = Attempt.apply_edits

    def only_the_first_time(attempt, frame, call):
        if call.id in frame.ids.writers:
            apply_edits(attempt, frame, call)

    patch.setattr(Attempt, "apply_edits", only_the_first_time)


def nothing_on_record_holds_a_new_effect_back(patch):
    patch.setattr(replay.Replay, "_binds", lambda self, call: False)


BREAKS = {
    results_come_as_they_are_asked_for: {"one path"},
    timers_fire_at_half_their_time: {"timers last"},
    every_lookalike_counts_as_the_same: {"own results", "own action ids"},
    an_effect_that_is_tried_again_counts_as_new: {"own action ids", "effects once"},
    a_replay_leaves_out_a_calls_changes_to_the_state: {"state"},
    nothing_on_record_holds_a_new_effect_back: {"denials hold"},
}


def stops_asking(tree):
    """Few programs have a deploy that removes an approval."""
    return any(node.options.get("how") == "unasked" for node in tree.walk())


@pytest.mark.parametrize("plant", BREAKS, ids=lambda plant: plant.__name__)
def test_a_planted_break_is_found(monkeypatch, plant):
    broken = set()

    def heard(seed, verdict):
        broken.update(fault.invariant for fault in verdict.faults)

    plant(monkeypatch)
    trees = running.seeded(takewhile(lambda seed: not broken & BREAKS[plant], SEEDS))
    if "denials hold" in BREAKS[plant]:
        trees = (named for named in trees if stops_asking(named[1]))
    running.run("asyncio", trees, heard)
    assert broken & BREAKS[plant]
