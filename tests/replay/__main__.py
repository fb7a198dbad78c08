"""Runs a range of random programs, or with --seed shows one, and shrinks it if it fails."""

import argparse
import gc
import re
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle

from tenure.testing import programs
from tests.replay import running
from tests.replay.printing import show

_SEEDS_A_JOB = 5000
_NOT_SHOWN = ("content", "traceback", "returns", "same", "idempotent", "reconcilable", "run")


def report(seed, loop, verdict):
    command = f"python -m tests.replay --seed {seed} --loop {loop}"
    return "\n  ".join([f"Seed {seed} fails. Repeat it with: {command}", *map(str, verdict.faults)])


def story(verdict):
    """The program, then what the recorder saw and what the store took, in the order of time."""
    runs = {note["run"]: None for note in verdict.notes if "run" in note}
    lines = [
        (each.time, f"{'':24}log {_short(each.session_id)}{_logged(each)}") for each in verdict.log
    ]
    for note in verdict.notes:
        run = f"run {list(runs).index(note['run']) + 1} " if "run" in note else ""
        hidden = ("saw", "session", "program", "run", "at", "what")
        fields = " ".join(f"{k}={v}" for k, v in note.items() if k not in hidden and v)
        lines.append((note["at"], f"{_short(note['session'])}{run}{note['saw']} {fields}"))
    lines.sort(key=lambda line: line[0])
    history = [f"{at - lines[0][0]:7.3f} {text}" for at, text in lines]
    faults = map(str, verdict.faults or ["No rule was broken."])
    return "\n".join([show(verdict.tree), "", str(verdict.limits), *history, "", *faults])


def _short(session):
    return f"child {session[-4:]} " if "/" in session else ""


def _logged(event):
    shown = {k: v for k, v in event.payload.items() if k not in _NOT_SHOWN and v not in ("", None)}
    causes = [line for line in event.payload.get("traceback", "").splitlines() if _raises(line)]
    return "\n".join([f"{event.seq} {event.type} {shown!s:.400}", *causes])


def _raises(line):
    return re.match(r"[ |]*[\w.]+: ", line)


def examine(seed, loop, times):
    tree = programs.generate(seed)
    failed = running.failures(loop, [tree], 10 * times)
    if not failed:
        running.run(loop, [(str(seed), tree)], lambda name, verdict: print(story(verdict)))
        return 0
    smallest = min(failed, key=lambda verdict: len(verdict.notes))
    print(f"It failed {len(failed)} of {10 * times} tries.\n\n{story(smallest)}", flush=True)
    for smallest in running.shrink(loop, smallest, times):  # noqa: B020
        print(f"Shrunk to {len(list(smallest.tree.walk()))} nodes.", flush=True)
    print(f"\n{story(smallest)}")
    return 1


def run_range(loop, seeds):
    faults = Counter()

    def heard(seed, verdict):
        if verdict.faults:
            faults.update(
                ["failed programs", *{f"broke {each.invariant!r}" for each in verdict.faults}]
            )
            print(report(seed, loop, verdict), story(verdict), sep="\n", flush=True)

    gc.freeze()
    gc.set_threshold(50_000)
    began = time.process_time()
    counts = running.run(loop, running.seeded(seeds), heard)
    cost = {"programs": len(seeds), "seconds of CPU": round(time.process_time() - began)}
    return Counter(cost) + faults + counts


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.replay", description=__doc__)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--tries", type=int, default=10, help="of each candidate, when shrinking")
    parser.add_argument("--seeds", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--loop", choices=running.LOOPS, help="by default, each in turn")
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    if options.seed is not None:
        return examine(options.seed, options.loop or "asyncio", options.tries)
    seeds = range(options.first, options.first + options.seeds)
    size = min(_SEEDS_A_JOB, -(-len(seeds) // options.processes))
    jobs = [seeds[at : at + size] for at in range(0, len(seeds), size)]
    totals = Counter()
    with ProcessPoolExecutor(options.processes) as pool:
        for counts in pool.map(
            run_range, cycle([options.loop] if options.loop else running.LOOPS), jobs
        ):
            totals += counts
            print(
                f"{totals['programs']:,} programs, {totals['failed programs']} failed", flush=True
            )
    print(", ".join(f"{name} {count:,}" for name, count in sorted(totals.items())))
    return 1 if totals["failed programs"] else 0


if __name__ == "__main__":
    sys.exit(main())
