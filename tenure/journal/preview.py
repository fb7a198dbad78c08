"""Shows the sessions of a stopped store as its next start will find them, and commits nothing.

After a crash, the log says that effects are running which are not. Recovery turns those into
questions for a person. The kernel is pure, so a reader can decide that recovery in memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import inf
from typing import NamedTuple

from tenure.journal.loading import PAGE
from tenure.journal.reading import Reader, place_of, session_info
from tenure.kernel import views
from tenure.kernel.commands import Recover
from tenure.kernel.decide import decide
from tenure.kernel.events import SessionKey
from tenure.kernel.results import Pending, SessionInfo, Snapshot
from tenure.kernel.states import HELD
from tenure.kernel.transaction import Rules, Transaction
from tenure.ports.blobs import Blobs
from tenure.ports.store import FIRST_KEY, ItemPlace, SessionQuery, Store

_NO_AGENTS = Rules(agents=())
"""A host that had agents, but not the session's, would end a cancelled turn with no clean-up."""


class _Recovered(NamedTuple):
    snapshot: Snapshot
    """Its `last_seq` is the stored one, since no one may hear of an event before its commit."""
    summary: views.Summary
    stored_questions: int


class RecoveryPreview(Reader):
    """Gives snapshots and listings as of after recovery, until the session's log moves on."""

    def __init__(self, store: Store, blobs: Blobs) -> None:
        super().__init__(store, blobs)
        self._schedule = store
        self._recovered: dict[SessionKey, _Recovered] = {}

    def recover(self, now: float) -> None:
        """Right only if no host holds the store, since it takes every running effect for lost."""
        for key in self._needing_attention(now):
            loaded = self.load(key)
            session = loaded.session
            if loaded.damaged or not session.exists:
                continue
            seq, questions = session.seq, len(session.questions)
            decide(Transaction(session, _NO_AGENTS, now, {}), Recover(frozenset(), True, False))
            if session.seq > seq:
                session.seq = seq
                snapshot = views.snapshot(session, loaded.head.epoch)
                self._recovered[key] = _Recovered(snapshot, views.summary(session), questions)

    def snapshot(self, key: SessionKey) -> Snapshot:
        return self._recovered[key].snapshot if self._is_current(key) else super().snapshot(key)

    def sessions(self, tenant: str, query: SessionQuery, limit: int) -> list[SessionInfo]:
        recovered = self._of(tenant)
        stored = super().sessions(tenant, query, limit + len(recovered))
        found = [each for each in stored if each.id not in recovered]
        found += (now for _, now in self._changed(tenant, query) if _is_in(now, query.state))
        if query.order == "recent":
            return sorted(found, key=lambda each: (each.updated_at, each.id), reverse=True)[:limit]
        return sorted(found, key=lambda each: each.id)[:limit]

    def count_sessions(self, tenant: str, query: SessionQuery) -> int:
        changed = self._changed(tenant, query)
        gained = sum(_is_in(now, query.state) - _is_in(was, query.state) for was, now in changed)
        return super().count_sessions(tenant, query) + gained

    def pending(self, tenant: str, after: ItemPlace, limit: int) -> list[Pending]:
        recovered = self._of(tenant)
        replaced = sum(each.stored_questions for each in recovered.values())
        stored = super().pending(tenant, after, limit + replaced)
        found = [each for each in stored if each.session_id not in recovered]
        for snapshot, _, _ in recovered.values():
            found += (each for each in snapshot.pending if place_of(each) > after)
        return sorted(found, key=place_of)[:limit]

    def _changed(
        self, tenant: str, query: SessionQuery
    ) -> Iterator[tuple[SessionInfo, SessionInfo]]:
        """The recovered sessions that match in all but their state: as stored, and as recovered."""
        for id, (_, summary, _) in self._of(tenant).items():
            alike = query._replace(state=None, prefix=id)
            for was in super().sessions(tenant, alike, PAGE) if id.startswith(query.prefix) else ():
                if was.id == id:
                    now = session_info(id, summary, was.title)
                    yield was, replace(now, updated_at=was.updated_at)

    def _is_current(self, key: SessionKey) -> bool:
        found = self._recovered.get(key)
        return found is not None and found.snapshot.last_seq == self.store.head(key).last_seq

    def _of(self, tenant: str) -> dict[str, _Recovered]:
        return {
            key.id: found
            for key, found in self._recovered.items()
            if key.tenant == tenant and self._is_current(key)
        }

    def _needing_attention(self, now: float) -> Iterator[SessionKey]:
        """The sessions that a start would wake: those with unfinished work, or a timer due."""
        key = FIRST_KEY
        while keys := self._schedule.unfinished("", key, PAGE):
            yield from keys
            key = keys[-1]
        timer = -inf, FIRST_KEY
        while due := [each for each in self._schedule.timers(timer, PAGE) if each[0] <= now]:
            yield from (key for _, key in due)
            timer = due[-1]


def _is_in(session: SessionInfo, state: str | None) -> bool:
    return session.held if state == HELD else state in (None, session.state)
