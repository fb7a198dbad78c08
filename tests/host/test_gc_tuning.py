"""A tuned process collects its old garbage by the clock, unless that would be a long pause."""

import subprocess
import sys

SCRIPT = """
import asyncio, gc, weakref
from tenure.host import gc_tuning

class Cycle:
    pass

async def old_garbage_goes():
    cycle = Cycle()
    cycle.itself, found = cycle, weakref.ref(cycle)
    gc.collect()  # It survives into the oldest generation.
    del cycle
    for _ in range(3):
        await asyncio.sleep(0.002)  # The loop runs its timers in order, however late it is.
    return found() is None

async def main():
    gc_tuning._FULL_COLLECTION_SECONDS = 0.001
    gc_tuning.tune_gc()
    print(await old_garbage_goes())
    ballast = [float(number) for number in range(gc_tuning._BLOCKS_MAX + 10_000)]
    print(await old_garbage_goes())
    del ballast
    print(await old_garbage_goes())
    gc.disable()
    print(await old_garbage_goes())

asyncio.run(main())
"""


def test_old_garbage_is_collected_unless_the_heap_is_large_or_the_collector_is_off():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, timeout=120)
    assert printed.split() == ["True", "False", "True", "False"]
