"""Runs a range of seeds, or with --seed tells the whole story of one."""

import argparse
import gc
import sys
import time
from collections import Counter

from tenure.journal import codec
from tenure.ports.store import Append
from tests.simulation.world import World


def report(seed, violations):
    lines = [f"Seed {seed} fails. Repeat it with: python -m tests.simulation --seed {seed}"]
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


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--seeds", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    alone = options.seed is not None
    seeds = [options.seed] if alone else range(options.first, options.first + options.seeds)
    gc.freeze()
    gc.set_threshold(50_000)  # A run's garbage is all of one age, and is best collected at once.
    failed, totals = 0, Counter()
    for count, seed in enumerate(seeds, 1):
        world = World(seed)
        violations = world.run()
        totals += world.faults + Counter(note["saw"] for note in world.recorder.notes)
        totals["runs on several hosts"] += world.clustered
        if alone:
            tell_story(world)
        if violations:
            failed += 1
            print(report(seed, violations), flush=True)
        if count % 5000 == 0 or count == len(seeds):
            print(
                f"{count:,} seeds, {failed} failed, {time.process_time():.0f} s of CPU", flush=True
            )
    print(", ".join(f"{name} {count:,}" for name, count in sorted(totals.items())))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
