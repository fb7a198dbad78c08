"""The threads that were opened lately, so that a request folds only what is new in a log."""

from __future__ import annotations

import threading
import weakref
from contextlib import aclosing, suppress
from typing import NamedTuple

from pydantic_core import to_json

from tenure.api.runtime import Runtime
from tenure.api.session import Session
from tenure.integrations.front_ends.thread import Thread
from tenure.integrations.front_ends.view import View
from tenure.kernel.errors import Conflict, NotFound
from tenure.kernel.events import Event

THREADS_MAX, BYTES_MAX = 1024, 256 * 1024**2
"""How many threads a process keeps, and how large their logs may be together."""


class _Kept(NamedTuple):
    """A thread that nothing changes, and the marks of the first and last events that it has had."""

    thread: Thread
    first: object
    last: object
    size: int


_kept: dict[tuple[weakref.ref[Runtime], str, str], _Kept] = {}
"""By runtime, session and view. The one that was used last comes last."""
_lock = threading.Lock()


async def opened(runtime: Runtime, session: Session, view: View) -> Thread:
    """The session's thread up to now, for one request to have to itself."""
    key = weakref.ref(runtime), session.id, repr(view)
    kept = _kept.get(key)
    if not (kept and await _is_of_this_log(kept, session)):
        kept = _Kept(Thread(session, view), None, None, 0)
    thread, first, last, size = kept.thread.copy(session), kept.first, kept.last, kept.size
    with suppress(NotFound):
        async for event in session.events(thread.seq):
            thread.add(event)
            last, size = _mark(event), size + len(to_json(event.payload))
            first = first or last
    with _lock:
        _kept.pop(key, None)
        if first and size <= BYTES_MAX:
            _kept[key] = _Kept(thread.copy(session), first, last, size)
            _make_room()
    return thread


async def _is_of_this_log(kept: _Kept, session: Session) -> bool:
    """A log that was deleted, pruned, repaired or restored differs at one end or the other."""
    for after, mark in (kept.thread.seq - 1, kept.last), (0, kept.first):
        try:
            async with aclosing(session.events(after)) as events:
                event = await anext(events, None)
        except (Conflict, NotFound):
            return False
        if event is None or _mark(event) != mark:
            return False
    return True


def _mark(event: Event) -> object:
    return event.seq, event.type, event.time, event.request


def _make_room() -> None:
    for key in [key for key in _kept if key[0]() is None]:
        del _kept[key]
    size = sum(each.size for each in _kept.values())
    while size > BYTES_MAX or len(_kept) > THREADS_MAX:
        size -= _kept.pop(next(iter(_kept))).size
