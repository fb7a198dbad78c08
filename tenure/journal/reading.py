"""Queries on what is committed. They need no actor, so any host can answer for any session."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from pydantic_core import from_json

from tenure.journal import codec, loading
from tenure.kernel import views
from tenure.kernel.errors import CannotStart, Conflict, MissingBlob, NotFound
from tenure.kernel.events import BrokerDecided, Event, Json, Payload, SessionKey
from tenure.kernel.model import INPUTS, ITEMS, RowKey
from tenure.kernel.results import (
    Answered,
    Outcome,
    Pending,
    Result,
    Schedule,
    SessionInfo,
    Snapshot,
)
from tenure.kernel.rules import questions, schedules
from tenure.kernel.rules.admission import unknown_input
from tenure.kernel.rules.lifecycle import unknown_session
from tenure.kernel.states import HELD, QUARANTINED, State
from tenure.ports.blobs import Blobs
from tenure.ports.store import FIRST_KEY, AuditQuery, ItemPlace, SessionQuery, SessionStore

if TYPE_CHECKING:
    from tenure.journal.history import HistoryReader

PAGE_BYTES = 256 * 1024
"""A reader that stalls holds a page, which ends with the event that passes this."""

_FIRST_READ = 32


class Reader:
    """Reads sessions, results, history and listings from the store, as the API's types."""

    def __init__(
        self, store: SessionStore, blobs: Blobs, on_load: Callable[[float], None] | None = None
    ) -> None:
        """`on_load` gets the seconds of each load by which a host takes ownership of a session."""
        self.store, self.blobs, self._on_load = store, blobs, on_load

    def load(self, key: SessionKey, for_host: str | None = None) -> loading.Loaded:
        start, loaded = monotonic(), loading.load(self.store, self.blobs, key, for_host)
        if for_host and self._on_load:
            self._on_load(monotonic() - start)
        return loaded

    def every_key(self) -> Iterator[SessionKey]:
        return loading.keys_after(self.store, FIRST_KEY)

    def rows(self, key: SessionKey, wanted: Iterable[RowKey]) -> dict[RowKey, Payload | None]:
        return {(table, id): self._row(key, table, id) for table, id in wanted}

    def snapshot(self, key: SessionKey) -> Snapshot:
        loaded = self.load(key)
        if loaded.damaged:
            raise codec.damaged(key, loaded.damaged[0], "is damaged or missing")
        if not loaded.session.exists:
            raise unknown_session(key.id)
        return views.snapshot(loaded.session, loaded.head.epoch)

    def events(self, key: SessionKey, after: int) -> list[Event]:
        """The next page of events. It is empty at the tail."""
        page = self.store.events(key, after, _FIRST_READ)
        if not page and after != (tail := self.store.head(key).last_seq):
            if after > tail:
                raise Conflict(
                    f"Session {key.id!r} ends at seq {tail}, before {after}.",
                    f"Resume from seq {tail} or earlier.",
                )
            # A commit may have landed between the two reads.
            if not (page := self.store.events(key, after, _FIRST_READ)):
                raise codec.damaged(key, after + 1, "is missing")
        if len(page) == _FIRST_READ:  # Their sizes say how many more are worth reading.
            fit = PAGE_BYTES * _FIRST_READ // (1 + sum(len(each.body) for each in page))
            if (more := min(fit, loading.PAGE) - _FIRST_READ) > 0:
                page = [*page, *self.store.events(key, page[-1].seq, more)]
        events, size = [], 0
        for stored in page:
            body = codec.body_of(key, stored, self.blobs)
            event = codec.decode(key, stored, body)
            if not loading.follows(event, after):
                raise codec.damaged(key, after + 1, "is missing")
            events.append(event)
            after, size = event.seq, size + len(body)
            if size > PAGE_BYTES:
                break
        return events

    def result(self, key: SessionKey, input_id: str) -> Result | None:
        """An input's result, or None while it is unfinished."""
        row = self._row(key, INPUTS, input_id)
        if row is None:
            raise unknown_input(input_id)
        if "ended" not in row:
            return None
        for event in self._events_at(key, [row["ended"]]).values():
            return views.result(event)
        if not self.store.events(key, row["ended"], 1):  # Pruning leaves a later event.
            raise codec.damaged(key, row["ended"], "is missing")
        return Result(Outcome(row["outcome"]), error="Its details are no longer kept.")

    def content(self, key: SessionKey, input_id: str) -> Json:
        """What an input was admitted with. None if it was not, or if that has been pruned."""
        row = self._row(key, INPUTS, input_id)
        events = self._events_at(key, [row["seq"]]) if row and "seq" in row else {}
        return next((event.payload.get("content") for event in events.values()), None)

    def history(self, key: SessionKey) -> HistoryReader:
        from tenure.journal.history import HistoryReader

        return HistoryReader(self.store, self.blobs, key)

    def sessions(self, tenant: str, query: SessionQuery, limit: int) -> list[SessionInfo]:
        if query.order == "recent" and query.after and query.after_updated_at is None:
            if not (last := self.store.summary(SessionKey(tenant, query.after))):
                raise NotFound(
                    f"There is no session {query.after!r} to go on after.",
                    "Pass the last SessionInfo of the page as `after`, and not only its id.",
                )
            query = query._replace(after_updated_at=last.updated_at)
        rows = self.store.sessions(tenant, query, limit, _terms_of(tenant, query))
        return [session_info(*row) for row in rows]

    def count_sessions(self, tenant: str, query: SessionQuery) -> int:
        return self.store.count_sessions(tenant, query, _terms_of(tenant, query))

    def audit(self, tenant: str, query: AuditQuery, limit: int) -> list[Event]:
        """The index only finds the decisions. What is shown of them is read from their logs."""
        from tenure.journal.search import terms

        query = query._replace(text=query.text and terms.searchable(query.text))
        found: list[Event] = []
        while places := self.store.decisions(tenant, query, limit - len(found)):
            seqs: dict[str, list[int]] = {}
            for _, id, seq in places:
                seqs.setdefault(id, []).append(seq)
            logs = {id: self._events_at(SessionKey(tenant, id), seqs[id]) for id in seqs}
            read = (logs[id].get(seq) for _, id, seq in places)  # Some may be pruned or deleted.
            found += (event for event in read if event and event.type == BrokerDecided.TYPE)
            query = query._replace(after=places[-1])
        return found

    def pending(self, tenant: str, after: ItemPlace, limit: int) -> list[Pending]:
        items = self.store.open_items(tenant, after, limit)
        found = [views.pending(session, row.id, from_json(row.body)) for session, row in items]
        # Whether an effect would run again follows from its turn, and so is not in its row.
        fuller: dict[str, Pending] = {}
        for id in {each.session_id for each in found if each.kind == "confirmation"}:
            with suppress(MissingBlob, CannotStart):
                session = self.load(SessionKey(tenant, id)).session
                fuller |= {each.id: each for each in views.open_questions(session)}
        return [fuller.get(each.id, each) for each in found]

    def item(self, key: SessionKey, id: str) -> Payload:
        """The row of an approval, a question or a confirmation."""
        if (row := self._row(key, ITEMS, id)) is None:
            raise NotFound(
                f"The session has no approval, question or confirmation {id!r}.",
                "`tenure pending` lists the open ones.",
            )
        return row

    def answer_to(self, key: SessionKey, id: str, request: str | None = None) -> Answered | None:
        """How an item was closed, if it was. It `counted` if that was done by this request."""
        if (seq := self.item(key, id).get("ended")) is None:
            return None
        if (event := self._events_at(key, [seq]).get(seq)) is None:
            raise NotFound(f"The answer to {id!r} is no longer kept.", "Its turn was pruned.")
        return questions.answered_by(event, counted=bool(request) and event.request == request)

    def schedules(
        self, tenant: str, after: tuple[str, str], limit: int, name: str | None
    ) -> list[Schedule]:
        rows = self.store.schedules(tenant, after, limit, name)
        return [schedules.listed(session, row.id, from_json(row.body)) for session, row in rows]

    def _events_at(self, key: SessionKey, seqs: list[int]) -> dict[int, Event]:
        return loading.events_at(self.store, self.blobs, key, seqs)

    def _row(self, key: SessionKey, table: str, id: str) -> Payload | None:
        body = self.store.row(key, table, id)
        return None if body is None else dict(from_json(body))


def _terms_of(tenant: str, query: SessionQuery) -> list[int]:
    from tenure.journal.search import terms

    return terms.of_query(tenant, query)


def session_info(id: str, row: views.Summary, title: str | None) -> SessionInfo:
    counts, times = (row.turns, row.queued, row.pending), (row.created_at, row.updated_at)
    held, quarantined = row.substate == HELD, row.substate == QUARANTINED
    return SessionInfo(
        id,
        State(row.state),
        row.agent,
        row.metadata,
        *counts,
        *times,
        row.app_version,
        title,
        held,
        quarantined,
    )


def place_of(item: Pending) -> ItemPlace:
    return item.requested_at, item.session_id, item.id
