"""Keeps sessions' conversations in memory between turns, in the process that runs the agents.

An entry holds its turns as bytes. Those that were used last hold their messages as objects, which
no turn may change, and the others as bytes too. Each use begins by having the host check the
entry's bookmark against the log, so nothing has to tell the cache of a rewind, a prune or a turn
that ran elsewhere.
"""

from __future__ import annotations

import pickle
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from tenure.integrations.changes.seals import Seals
from tenure.kernel.events import Json, Payload, SessionKey
from tenure.turn.attempt import Attempt
from tenure.turn.environment import Environment

BYTES_MAX = 128 * 1024 * 1024
"""Up to half of this is for messages as objects."""

_ENTRY_BYTES, _PART_BYTES = 2048, 128
"""About what Python adds to an entry, and to each turn or id in it."""
_TEXT_COPIES, _DICT_BYTES = 2, 1400
"""A message is held as JSON, and as a framework's object with a seal."""

_Key: TypeAlias = tuple[SessionKey, str]


@dataclass(eq=False)
class Entry:
    """A conversation as it stood when the bookmark's turn started."""

    bookmark: Payload
    turns: tuple[tuple[int, bytes], ...]
    """Those from the turn `first` on, which the latest cut has left, each with its number."""
    rewrites: dict[int, bytes]
    """What rewound turns changed in place, by the number of the turn that they follow."""
    first: int
    summary: str | None
    preface: str
    made_for: Callable[[], object]
    """A weak reference to the options of the agent whose dialect the `messages` are in."""
    messages: tuple[list[Json], list[Json]] | bytes
    """The preface, and the messages that begin with it."""
    weight: int
    """About how many bytes the messages take as objects."""
    seals: Seals | None = None
    """The framework's messages, if a turn has ended well and no other has taken them."""

    @property
    def size(self) -> int:
        parts = len(self.turns) + len(self.rewrites) + len(self.bookmark["unsettled"])
        held = len(self.messages) if isinstance(self.messages, bytes) else self.weight
        held += sum(len(turn) for _, turn in self.turns) + sum(map(len, self.rewrites.values()))
        return held + 2 * len(self.preface.encode()) + _ENTRY_BYTES + _PART_BYTES * parts

    def read(self) -> tuple[list[Json], list[Json]]:
        held = self.messages
        return pickle.loads(held) if isinstance(held, bytes) else held

    def keep(self, seals: Seals) -> None:
        if not isinstance(self.messages, bytes):
            seals.forget_dumped()
            self.seals = seals


def weight_of(messages: list[Json]) -> int:
    text = to_json(messages)
    return _TEXT_COPIES * len(text) + _DICT_BYTES * text.count(b"{")


class _Cache:
    """The entries of one event loop's agents. The one that was put longest ago goes first."""

    def __init__(self) -> None:
        self.entries: OrderedDict[_Key, tuple[Entry, int]] = OrderedDict()
        self.size = 0
        self._as_objects: dict[_Key, Entry] = {}
        self._weight = 0

    def put(self, key: _Key, entry: Entry) -> None:
        self._remove(key)
        if entry.weight > BYTES_MAX // 2:
            entry.messages = pickle.dumps(entry.messages)
        if (size := entry.size) > BYTES_MAX:
            return
        self.entries[key] = entry, size
        self.size += size
        if not isinstance(entry.messages, bytes):
            self._as_objects[key] = entry
            self._weight += entry.weight
        while self._weight > BYTES_MAX // 2:
            self._pickle(next(iter(self._as_objects)))
        while self.size > BYTES_MAX:
            self._remove(next(iter(self.entries)))

    def _pickle(self, key: _Key) -> None:
        entry = self._as_objects.pop(key)
        entry.messages, entry.seals = pickle.dumps(entry.messages), None
        self._weight -= entry.weight
        self.size += (size := entry.size) - self.entries[key][1]
        self.entries[key] = entry, size

    def _remove(self, key: _Key) -> None:
        self.size -= self.entries.pop(key, (None, 0))[1]
        if entry := self._as_objects.pop(key, None):
            self._weight -= entry.weight


_caches: WeakKeyDictionary[Environment, _Cache] = WeakKeyDictionary()


def get(attempt: Attempt) -> Entry | None:
    cache = _caches.get(attempt.env)
    found = cache.entries.get(_key(attempt)) if cache else None
    return found[0] if found else None


def put(attempt: Attempt, entry: Entry) -> None:
    """Replaces the session's entry. One that would not fit alone pushes no other out."""
    _caches.setdefault(attempt.env, _Cache()).put(_key(attempt), entry)


def _key(attempt: Attempt) -> _Key:
    """The session with its nonce, which sets it apart from a deleted one with the same id."""
    return attempt.spec.key, attempt.spec.root.partition(":")[0]
