"""Keeps sessions' conversations in memory between turns, in the process that runs the agents.

An entry never changes, and holds its turns and messages as bytes. So no turn shares an object with
another, and an entry's size is known. Each use begins by having the host check its bookmark against
the log, so nothing has to tell the cache of a rewind, a prune or a turn that ran elsewhere.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from tenure.kernel.events import Payload, SessionKey
from tenure.turn.attempt import Attempt
from tenure.turn.environment import Environment

BYTES_MAX = 128 * 1024 * 1024

_ENTRY_BYTES, _PART_BYTES = 2048, 128
"""About what Python adds to an entry, and to each turn or id in it."""


class Entry(NamedTuple):
    """A conversation as it stood when the bookmark's turn started."""

    bookmark: Payload
    turns: tuple[tuple[int, bytes], ...]
    """Those from the turn `first` on, which the latest cut has left, each with its number."""
    first: int
    summary: str | None
    preface: str
    made_for: Callable[[], object]
    """A weak reference to the options of the agent whose dialect the `messages` are in."""
    messages: bytes

    @property
    def size(self) -> int:
        parts = len(self.turns) + len(self.bookmark["unsettled"])
        held = len(self.messages) + sum(len(turn) for _, turn in self.turns)
        return held + 2 * len(self.preface.encode()) + _ENTRY_BYTES + _PART_BYTES * parts


class _Cache:
    """The entries of one event loop's agents. The one that was put longest ago goes first."""

    def __init__(self) -> None:
        self.entries: OrderedDict[tuple[SessionKey, str], tuple[Entry, int]] = OrderedDict()
        self.size = 0


_caches: WeakKeyDictionary[Environment, _Cache] = WeakKeyDictionary()


def get(attempt: Attempt) -> Entry | None:
    cache = _caches.get(attempt.env)
    found = cache.entries.get(_key(attempt)) if cache else None
    return found[0] if found else None


def put(attempt: Attempt, entry: Entry) -> None:
    """Replaces the session's entry. One that would not fit alone pushes no other out."""
    cache, key = _caches.setdefault(attempt.env, _Cache()), _key(attempt)
    cache.size -= cache.entries.pop(key, (None, 0))[1]
    if (size := entry.size) <= BYTES_MAX:
        cache.entries[key] = entry, size
        cache.size += size
    while cache.size > BYTES_MAX:
        cache.size -= cache.entries.popitem(last=False)[1][1]


def _key(attempt: Attempt) -> tuple[SessionKey, str]:
    """The session with its nonce, which sets it apart from a deleted one with the same id."""
    return attempt.spec.key, attempt.spec.root.partition(":")[0]
