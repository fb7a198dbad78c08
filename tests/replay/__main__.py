"""Runs a range of random programs, or with --seed shows one, and shrinks it if it fails."""

import argparse
import re
import sys
from collections import Counter
from functools import partial

from tenure.testing import programs
from tests.replay import running
from tests.replay.printing import show
from tests.support import seeds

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


def run_range(loop, part, job):
    faults, loop = Counter(), loop or list(running.LOOPS)[job % 2]

    def heard(seed, verdict):
        if verdict.faults:
            faults.update([seeds.FAILED, *{f"broke {each.invariant!r}" for each in verdict.faults}])
            print(report(seed, loop, verdict), story(verdict), sep="\n", flush=True)

    return running.run(loop, running.seeded(part), heard) + faults


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.replay", description=__doc__)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--tries", type=int, default=10, help="of each candidate, when shrinking")
    parser.add_argument("--loop", choices=running.LOOPS, help="by default, each in turn")
    seeds.add_options(parser)
    options = parser.parse_args()
    if options.seed is not None:
        return examine(options.seed, options.loop or "asyncio", options.tries)
    return seeds.run_all(partial(run_range, options.loop), options)


if __name__ == "__main__":
    sys.exit(main())
