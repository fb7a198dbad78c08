"""The garbage collector's settings, for a host that has its process to itself."""

from __future__ import annotations

import asyncio
import gc
import sys

_YOUNG_OBJECTS = 50_000
_FULL_COLLECTION_SECONDS = 30.0
_BLOCKS_MAX = 500_000
"""A heap that has grown by more blocks is left to Python, since collecting it is a long pause."""


def tune_gc() -> None:
    """Makes garbage collection rarer under load, and regular without it.

    Turns keep many objects alive for a few milliseconds, and at Python's own threshold most of
    the collector's time goes on those. At the higher one, a quiet process would keep its old
    garbage for hours, so the event loop also makes full collections by the clock.

    Call it on the event loop, after the imports, whose objects it exempts.
    """
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    loop, limit = asyncio.get_running_loop(), sys.getallocatedblocks() + _BLOCKS_MAX

    def collect() -> None:
        loop.call_later(_FULL_COLLECTION_SECONDS, collect)
        if gc.isenabled() and sys.getallocatedblocks() < limit:
            gc.collect()

    loop.call_later(_FULL_COLLECTION_SECONDS, collect)
