"""Many trials at once on one event loop, and the search for a smaller program that fails alike."""

import asyncio
import time
from collections import Counter
from itertools import islice

import uvloop

from tenure.testing import programs
from tests.replay.printing import show
from tests.replay.shrinking import simplifications
from tests.replay.trial import Trial, shared_threads

LOOPS = {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
PROGRAMS_A_TRIAL = 4

_TRIALS_MAX = 200
_PACE = 0.004


def run(loop, named_trees, report, alone=False):
    """Gives each verdict to `report(name, verdict)`, and returns counts of what happened."""
    with shared_threads() as threads, asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
        size = 1 if alone else PROGRAMS_A_TRIAL
        return runner.run(_run(iter(named_trees), size, report, threads))


async def _run(named_trees, size, report, threads):
    counts, room = Counter(), asyncio.Semaphore(_TRIALS_MAX)

    async def try_out(trees):
        trial = Trial(trees, min(trees), threads)
        for name, verdict in (await trial.run()).items():
            report(name, verdict)
        counts.update(trial.counts)
        room.release()

    async with asyncio.TaskGroup() as group:
        while trees := dict(islice(named_trees, size)):
            await room.acquire()
            await _until_the_loop_keeps_time()
            group.create_task(try_out(trees))
    return counts


async def _until_the_loop_keeps_time():
    """On a loop that lags, every short deadline would pass, and no race would be close."""
    while True:
        began = time.monotonic()
        await asyncio.sleep(_PACE)
        if time.monotonic() - began < 3 * _PACE:
            return


def seeded(seeds):
    return ((str(seed), programs.generate(seed)) for seed in seeds)


def failures(loop, trees, times):
    """Tries each tree `times` over, under other faults each time. Returns the failed verdicts."""
    failed = []
    copies = ((f"{at}-{n}", tree) for n in range(times) for at, tree in enumerate(trees))
    run(loop, copies, lambda name, verdict: verdict.faults and failed.append(verdict), alone=True)
    return failed


def shrink(loop, verdict, times):
    """Yields ever smaller programs that break the same rule."""
    rule = verdict.faults[0].invariant
    while True:
        failed = failures(loop, list(simplifications(verdict.tree)), times)
        alike = [each for each in failed if rule in (fault.invariant for fault in each.faults)]
        if not alike:
            return
        verdict = min(alike, key=lambda each: (len(show(each.tree)), len(each.notes)))
        yield verdict
