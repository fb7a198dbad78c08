"""Recognises pydantic-ai's own tasks when they only wait for each other, on events and streams.

A turn cannot see what those wait for, and would keep its slot in case they are at work.
"""

from __future__ import annotations

import gc
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from tenure.turn.internals import Task, waiter_of

_WAITS = frozenset({"Event.wait", "wait", "_wait", "MemoryObjectReceiveStream.receive"})
_LIBRARIES = ("asyncio.", "anyio.")
_FRAMEWORK = ("pydantic_ai.", "pydantic_graph.")


def is_idle(task: Task) -> bool:
    """Whether the framework itself, and no code of the user's, is blocked in one of those waits."""
    frames, waits = list(_frames(task.get_coro())), set()
    while frames and _is_in(frames[-1], _LIBRARIES):
        waits.add(frames.pop().f_code.co_qualname)
    is_frameworks = not frames or _is_in(frames[-1], _FRAMEWORK)
    return bool(waiter_of(task) and waits) and waits <= _WAITS and is_frameworks


def _is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(packages)


def _frames(awaited: Any) -> Iterator[FrameType]:
    """The frames of an await chain, outermost first. Only `gc` can find an async generator."""
    while awaited is not None:
        if frame := getattr(awaited, "cr_frame", None):
            yield frame
            awaited = awaited.cr_await
        elif inspect.isasyncgen(awaited) and awaited.ag_frame:
            yield awaited.ag_frame
            awaited = awaited.ag_await
        else:
            awaited = next(filter(inspect.isasyncgen, gc.get_referents(awaited)), None)
