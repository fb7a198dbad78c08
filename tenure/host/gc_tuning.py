"""The garbage collector's settings, for a host that has its process to itself."""

from __future__ import annotations

import gc

_YOUNG_OBJECTS = 50_000


def tune_gc() -> None:
    """Makes garbage collection rarer. Call it after the imports, whose objects it exempts.

    Turns keep many objects alive for a few milliseconds, and at Python's own threshold most of
    the collector's time goes on those.
    """
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
