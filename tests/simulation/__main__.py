"""Runs a range of seeds, or with --seed tells the whole story of one."""

import argparse
import gc
import sys
from collections import Counter

from tenure.journal import codec
from tenure.ports.store import Append
from tests.simulation.variants import DeployedWorld, LimitedWorld, ScheduledWorld, world_of
from tests.simulation.world import World
from tests.support import seeds

_WORLDS = {kind.__name__: kind for kind in (World, DeployedWorld, LimitedWorld, ScheduledWorld)}
_COUNTED = {"session.signal.admitted": "signals", "schedule.ticked": "ticks"}


def report(seed, violations, kind=World):
    command = f"python -m tests.simulation --seed {seed} --world {kind.__name__}"
    lines = [f"Seed {seed} fails. Repeat it with: {command}"]
    return "\n  ".join([*lines, *dict.fromkeys(map(str, violations))])


def tell_story(world):
    print(world.rules, world.limits, f"hosts={len(world.skew)} spread={world.spread}", sep="\n")
    for when, what in world.trace:
        if isinstance(what, Append):
            print(f"{when:9.4f} commit {what.key.id} epoch {what.head.epoch} by {what.head.owner}")
            for sealed in what.events:
                event = codec.read(what.key, sealed, world.blobs)
                print(f"{'':12}{event.seq} {event.type} {event.payload!s:.240}")
        else:
            print(f"{when:9.4f} {what}")


def run_seed(seed, totals):
    world = world_of(seed)
    if violations := world.run():
        totals[seeds.FAILED] += 1
        print(report(seed, violations, type(world)), flush=True)
    commits = (what for _, what in world.trace if isinstance(what, Append))
    totals.update(_COUNTED[v.type] for c in commits for v in c.events if v.type in _COUNTED)
    totals.update(world.faults)
    totals.update(world.counts)
    totals.update(note["saw"] for note in world.recorder.notes)
    totals["runs on several hosts"] += world.clustered


def run_range(part, job):
    totals = Counter()
    for seed in part:
        run_seed(seed, totals)
        gc.collect(0)  # The run's garbage is still in the processor's cache.
    return totals


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--world", choices=_WORLDS, help="by default, the seed picks it")
    seeds.add_options(parser)
    options = parser.parse_args()
    if options.seed is None:
        return seeds.run_all(run_range, options)
    world = _WORLDS.get(options.world, world_of)(options.seed)
    violations = world.run()
    tell_story(world)
    if violations:
        print(report(options.seed, violations, type(world)))
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
