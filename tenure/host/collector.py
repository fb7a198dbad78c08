"""The garbage collector's settings, for a host that has its process to itself."""

from __future__ import annotations

import gc

_YOUNG_OBJECTS = 50_000


def collect_less() -> None:
    """Call once the imports are done. What they made stays for good, and needs no more looks.

    Turns keep many objects alive for a few milliseconds, and at Python's own threshold most of
    the collector's time goes on those.
    """
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
