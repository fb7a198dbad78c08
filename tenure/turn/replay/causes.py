"""Which calls and timers an exception came from, so that a retry knows what to run again."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping
from types import FrameType

_TAG = "__tenure_call__"


def tag(error: BaseException, call: str) -> None:
    vars(error)[_TAG] = call


def causes_of(error: BaseException, fired_in: Mapping[FrameType, str]) -> list[str]:
    """`fired_in` gives the timer that last fired around each Python frame."""
    found: dict[str, None] = {}
    for each in _related(error):
        if _TAG in vars(each):
            found[vars(each)[_TAG]] = None
        elif isinstance(each, TimeoutError):
            frames = [frame for frame, _ in traceback.walk_tb(each.__traceback__)]
            timers = [fired_in[frame] for frame in frames if frame in fired_in]
            found |= dict.fromkeys(timers[-1:])
    return list(found)


def _related(error: BaseException) -> Iterator[BaseException]:
    """The exception, with all in its cause, its context and its group."""
    left, seen = [error], {id(error)}
    while left:
        yield (each := left.pop())
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for other in (each.__cause__, each.__context__, *members):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                left.append(other)
