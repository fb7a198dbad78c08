"""Brings the search index up to the logs. A commit only puts its session in the index's backlog."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from pydantic_core import from_json

from tenure.journal import codec, loading
from tenure.journal.history import range_of
from tenure.journal.search import terms
from tenure.kernel import events as e
from tenure.kernel.errors import Damaged, MissingBlob
from tenure.kernel.events import Event, Json, Payload, SessionKey
from tenure.kernel.model import ABOUT, REWOUND, SENDERS, TITLE, SessionState, restore
from tenure.kernel.rules.children import parent_by_id
from tenure.kernel.rules.turns import unpromoted
from tenure.ports.blobs import Blobs
from tenure.ports.store import FIRST_KEY, IndexEntry, SessionStore, StoredEvent

TERMS_MAX = 200_000
"""A session's later words are left out once it has this many terms."""

_SESSIONS_A_WRITE, _TERMS_A_WRITE = 200, 20_000
_TRIES = 3
_TAKE_AWAY = frozenset(
    {e.SessionConfigured.TYPE, e.SessionUpdated.TYPE, e.SessionRewound.TYPE, e.SessionSnapshot.TYPE}
)
"""After one of these a session may have lost terms, and so is read from its start."""
_READ = _TAKE_AWAY | {
    e.SessionCreated.TYPE,
    e.InputAdmitted.TYPE,
    e.InputPromoted.TYPE,
    e.TurnEnded.TYPE,
    e.TurnInherited.TYPE,
    e.BrokerDecided.TYPE,
}
_OF_A_DECISION = "subject", "operation", "command", "reason", "action_id", "resource"


def index_some(
    store: SessionStore, blobs: Blobs, start: SessionKey, end: SessionKey | None
) -> SessionKey | None:
    """Indexes some of the backlog from `start` up to `end`. Returns where to go on, if at all."""
    keys = [key for key in store.backlog(start, _SESSIONS_A_WRITE) if end is None or key < end]
    entries, size, done = list[IndexEntry](), 0, 0
    for key in keys:
        done += 1
        if entry := entry_of(store, blobs, key, store.index_entry(key)):
            entries.append(entry)
            if (size := size + len(entry.terms) + len(entry.decisions)) > _TERMS_A_WRITE:
                break
    for _ in range(_TRIES):
        taken = store.index(entries) if entries else []
        refused = (entry.key for entry, ok in zip(entries, taken, strict=True) if not ok)
        again = (entry_of(store, blobs, key, store.index_entry(key)) for key in refused)
        entries = list(filter(None, again))
    if done == len(keys) < _SESSIONS_A_WRITE:
        return None
    return keys[done - 1]._replace(id=keys[done - 1].id + "\0")


def index_all(store: SessionStore, blobs: Blobs) -> None:
    start: SessionKey | None = FIRST_KEY
    while start:
        start = index_some(store, blobs, start, None)


def is_sound(store: SessionStore, blobs: Blobs, key: SessionKey) -> bool:
    """Whether the index has what the log says of a session, as far as it has read that log."""
    stored = store.index_entry(key)
    if stored is None or key in store.backlog(key, 1) or len(stored[1]) >= TERMS_MAX:
        return True
    fresh = entry_of(store, blobs, key, None)
    return fresh is None or fresh.terms == stored[1]


def entry_of(
    store: SessionStore, blobs: Blobs, key: SessionKey, stored: tuple[int, set[int]] | None
) -> IndexEntry | None:
    """A session's entry as of now, from its `stored` one and the events since, unless gone."""
    # In this order, a prune or a commit that comes in between is noticed when the entry is stored.
    first, seq = store.events(key, 0, 1), store.head(key).last_seq
    if not first:
        return None
    after, known = stored or (0, set())
    reading = _Reading(store, blobs, key)
    if not (after and reading.follow(after, seq, known)):
        reading = _Reading(store, blobs, key)
        reading.follow(0, seq, set())
    endings = [(outcome, time) for at, outcome, time in reading.endings if at > after]
    decisions = [each for each in reading.decisions if each[0] > after]
    return IndexEntry(key, first[0], after, seq, reading.terms, endings, decisions)


class _Reading:
    """Gathers the terms of a part of a log. What is damaged is left out."""

    def __init__(self, store: SessionStore, blobs: Blobs, key: SessionKey) -> None:
        self._store, self._blobs, self._key = store, blobs, key
        self.terms: set[int] = set()
        self.endings: list[tuple[int, str, float]] = []
        self.decisions: list[tuple[int, float, str, str]] = []
        self._about: dict[tuple[str, str], Payload] = {}
        self._waiting: dict[str, set[int]] = {}
        """The terms of inputs that no turn has taken yet, which may be one that was rewound."""
        self._top_level = not parent_by_id(key.id)

    def follow(self, after: int, until: int, known: set[int]) -> bool:
        """Adds the events after a seq to the `known` terms. False if they may take some away."""
        store, key = self._store, self._key
        agent = metadata = None
        with suppress(ValueError, TypeError):
            self._about = {(ABOUT, row.id): from_json(row.body) for row in store.rows(key, ABOUT)}
            if not after and (summary := store.summary(key)):
                agent, metadata = summary.agent, summary.metadata
        self.terms = set(known)
        for event in self._events(loading.stored_events(store, key, after, until)):
            if after and event.type in _TAKE_AWAY:
                return False
            self._read(event)
        for waiting in self._waiting.values():
            self._add(waiting)
        senders = self._about.get(SENDERS, {}).get("subjects", ())
        top_level = self._top_level and not after
        self.terms |= terms.of_facts(key.tenant, agent, metadata, senders, top_level)
        self.terms |= self._of([key.id, self._about.get(TITLE, {}).get("title")])
        return True

    def _events(self, log: Iterator[StoredEvent]) -> Iterator[Event]:
        for stored in log:
            if stored.type in _READ:
                with suppress(Damaged, MissingBlob):
                    yield codec.read(self._key, stored, self._blobs)

    def _read(self, event: Event) -> None:
        about = event.payload
        is_kept = not range_of(self._about.get(REWOUND, {}).get("turns", []), about.get("turn", 0))
        if event.type == e.SessionCreated.TYPE:
            self._top_level = not about.get("parent")
        elif event.type == e.SessionSnapshot.TYPE:
            restore(then := SessionState(self._key), about["session"])
            self._top_level = not then.created.parent
            self._waiting |= {part.id: self._of(part.admitted.content) for part in unpromoted(then)}
        elif event.type == e.InputAdmitted.TYPE:
            self._waiting[about["input_id"]] = self._of(about["content"])
        elif event.type == e.InputPromoted.TYPE:
            taken = self._waiting.pop(about["input_id"], set())
            self._add(taken if is_kept else set())
        elif event.type in (e.TurnEnded.TYPE, e.TurnInherited.TYPE) and is_kept:
            for name in ("inputs", "output", "said"):
                self._add(self._of(about.get(name)))
        elif event.type == e.BrokerDecided.TYPE:
            words = terms.searchable([self._key.id, *map(about.get, _OF_A_DECISION)])
            self.decisions.append((event.seq, event.time, about["decision"], words))
        if event.type == e.TurnEnded.TYPE:
            self.endings.append((event.seq, about["outcome"], event.time))

    def _of(self, content: Json) -> set[int]:
        return terms.of_content(self._key.tenant, content) if content is not None else set()

    def _add(self, more: set[int]) -> None:
        self.terms.update(islice(more - self.terms, max(0, TERMS_MAX - len(self.terms))))
