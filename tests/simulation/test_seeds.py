import subprocess
import sys
from collections import Counter

import pytest

from tenure.kernel import events
from tenure.ports.store import Append
from tests.simulation.__main__ import report
from tests.simulation.variants import DeployedWorld
from tests.simulation.world import World

SEEDS, A_TEST = 2000, 200


@pytest.mark.parametrize("first", range(0, SEEDS, A_TEST))
def test_no_seed_breaks_an_invariant(first):
    for seed in range(first, first + A_TEST):
        violations = World(seed).run()
        assert not violations, report(seed, violations)


def test_no_turn_is_held_by_a_deploy_of_the_same_code():
    for seed in range(100):
        violations = DeployedWorld(seed).run()
        assert not violations, report(seed, violations, DeployedWorld)


def test_a_seed_tells_the_same_story_in_any_process(monkeypatch):
    tell = (
        "from tests.simulation.__main__ import World, tell_story\n"
        "for seed in {}:\n"
        "    world = World(seed); world.run()\n"
        "    if seed < 30: tell_story(world)\n"
    )
    stories = []
    for hash_seed, seeds in enumerate(["range(30)", "[77, 78, *range(30)]"]):
        monkeypatch.setenv("PYTHONHASHSEED", str(hash_seed))
        stories.append(subprocess.check_output([sys.executable, "-c", tell.format(seeds)]))
    assert stories[0].count(b"turn.ended") > 30
    assert stories[0] == stories[1]


def test_the_seeds_reach_every_fault_and_every_event_that_faults_can_cause():
    never_made = {"ARCHIVED", "SNAPSHOT", "TRUNCATED", "TURN_INHERITED", "APPROVAL_DENIED_HEADLESS"}
    unseen = {
        type
        for name, type in vars(events).items()
        if name.isupper() and isinstance(type, str) and name not in never_made
        if type.startswith(("session.", "turn.", "item.", "approval."))
    }
    faults = Counter()
    for seed in range(SEEDS):
        world = World(seed)
        world.run()
        faults += world.faults
        commits = (what for _, what in world.trace if isinstance(what, Append))
        unseen -= {event.type for commit in commits for event in commit.events}
        if not unseen and seed > 30:
            break
    assert not unseen
    assert set(faults) == {
        *("kill actor", "crash actor", "kill host", "stop host", "freeze host", "cut off host"),
        *("commit refused", "commit lost on the way", "commit answer lost", "commit late"),
        *("step clock", "lock session", "during recovery", "poison turn"),
    }
