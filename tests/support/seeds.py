"""Runs a range of seeds in several processes, and keeps saying how far it has got."""

import gc
import linecache
import os
import time
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor
from math import inf

FAILED = "seeds that failed"
_SEEDS_A_JOB = 1000


def add_options(parser):
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=2000, help="how many")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--minutes", type=float, default=inf, help="to start no more seeds after")


def run_all(work, options):
    """`work(seeds, job)` gives counts, with the seeds that have `FAILED`. Returns the exit status.

    Each report is of all the seeds up to some point, so the last holds for a run that is cut short.
    """
    seeds, began = range(options.first, options.first + options.seeds), time.monotonic()
    size = min(_SEEDS_A_JOB, -(-len(seeds) // options.processes))
    jobs = deque(enumerate(seeds[at : at + size] for at in range(0, len(seeds), size)))
    running, totals, cpu = deque(), Counter(), 0.0
    with ProcessPoolExecutor(options.processes, initializer=_economize) as pool:
        while jobs or running:
            while jobs and len(running) <= options.processes:
                number, part = jobs.popleft()
                running.append((part, pool.submit(_timed, work, part, number)))
            part, job = running.popleft()
            counts, seconds = job.result()
            totals, cpu, spent = totals + counts, cpu + seconds, time.monotonic() - began
            listed = ", ".join(f"{name} {count:,}" for name, count in sorted(totals.items()))
            print(
                f"Seeds {seeds[0]:,} to {part[-1]:,}: {totals[FAILED]} failed, in {spent:.0f} s "
                f"and {cpu:.0f} s of CPU.\n  {listed}",
                flush=True,
            )
            if spent > 60 * options.minutes:
                jobs.clear()
    return 1 if totals[FAILED] else 0


def _economize():
    """A run's garbage is all of one age, and is best collected at once."""
    linecache.checkcache = lambda filename=None: None  # Each traceback would look at the disk.
    gc.freeze()
    gc.set_threshold(50_000)


def _timed(work, seeds, number):
    began = time.process_time()
    return work(seeds, number), time.process_time() - began
