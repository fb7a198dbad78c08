"""Queries on what is committed. They need no actor, so any host can answer for any session."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from time import monotonic

from pydantic_core import from_json

from tenure.journal import codec, loading
from tenure.kernel import events as e
from tenure.kernel import views
from tenure.kernel.commands import Create, Fork
from tenure.kernel.errors import Conflict, NotFound
from tenure.kernel.events import Event, Json, Payload, SessionKey
from tenure.kernel.evolve import turn_row_id
from tenure.kernel.model import INPUTS, TURNS, RowKey
from tenure.kernel.results import (
    Outcome,
    PastCall,
    PastTurn,
    Pending,
    Result,
    SessionInfo,
    Snapshot,
)
from tenure.kernel.rules.admission import unknown_input
from tenure.kernel.rules.lifecycle import unknown_session
from tenure.kernel.rules.turns import unpromoted
from tenure.kernel.states import State
from tenure.ports.blobs import Blobs
from tenure.ports.store import FIRST_KEY, Head, SessionStore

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

    def history(
        self, key: SessionKey, before: int, last: int | None, scope: int = 0, calls: bool = False
    ) -> list[PastTurn]:
        """The turns before turn `before`, as far as they are still kept.

        When that turn itself asks, it gives its `scope`, and gets their calls as they stood when it
        started.
        """

        def is_earlier(event: Event) -> bool:
            starts = scope and event.type == e.TurnStarted.TYPE
            return not (starts and e.TurnStarted.from_json(event.payload).turn == before)

        rows = self.store.rows(key, TURNS, last)
        turns = {int(row.id): from_json(row.body) for row in rows if int(row.id) < before}
        seqs = [seq for row in turns.values() for seq in (*row["heard"], row["ended"])]
        found = self._events_at(key, seqs)
        contents = self._contents(key, found, turns.values())
        scopes = {number: row["heard"][0] for number, row in turns.items() if row["heard"]}
        log = self._events_from(key, min(scopes.values())) if calls and scopes else ()
        made = views.calls_by_scope(takewhile(is_earlier, log), scopes)
        scopes[before] = scope
        past = []
        for number, row in turns.items():
            if ended := found.get(row["ended"]):
                inputs = [contents[seq] for seq in row["heard"] if seq in contents]
                if number in scopes:
                    retried = scopes[number] == scopes.get(number + 1)
                    own = [] if retried else made.get(scopes[number], [])
                else:
                    inherited = e.TurnInherited.from_json(ended.payload)
                    inputs, retried = inherited.inputs, inherited.retried
                    own = [PastCall(**call) for call in inherited.calls] if calls else []
                end, text = views.result(ended), ended.payload.get("said", "")
                past.append(
                    PastTurn(number, inputs, end.outcome, end.output, end.error, retried, own, text)
                )
        return past

    def fork(self, key: SessionKey, after_turn: int | None) -> Fork:
        """What a fork starts with: the state and the history, and no call that it could replay."""
        session = self.load(key).session
        if not session.exists:
            raise unknown_session(key.id)
        latest = session.turns - (session.turn is not None)
        number = latest if after_turn is None else after_turn
        row = self._row(key, TURNS, turn_row_id(number)) if number <= latest else None
        if row is None:
            raise NotFound(
                f"Session {key.id!r} has no finished turn{f' {number}' if number else ''}.",
                f"It has finished {latest} turns.",
            )
        if number < latest:
            then = loading.replay(self.store, self.blobs, key, self.store.head(key), row["ended"])
            ended = self._events_at(key, [row["ended"]]).get(row["ended"])
            if not ended or ended.type != e.TurnEnded.TYPE or then.session.seq != row["ended"]:
                raise Conflict(
                    f"Session {key.id!r} does not keep the state that it had after turn {number}.",
                    "Fork from a later turn, or from the session that ran that turn.",
                )
            session = then.session
        turns = [_inherited(turn) for turn in self.history(key, number + 1, None, calls=True)]
        create = Create(session.agent, session.created.metadata, session.created.budget)
        return Fork(key.id, create, session.data, turns)

    def sessions(
        self, tenant: str, after: str, limit: int, state: str | None, archived: bool
    ) -> list[SessionInfo]:
        rows = self.store.sessions(tenant, after, limit, state, archived)
        return [session_info(id, row) for id, row in rows]

    def pending(self, tenant: str, after: tuple[str, str], limit: int) -> list[Pending]:
        items = self.store.open_items(tenant, after, limit)
        return [views.pending(session, row.id, from_json(row.body)) for session, row in items]

    def _row(self, key: SessionKey, table: str, id: str) -> Payload | None:
        body = self.store.row(key, table, id)
        return None if body is None else dict(from_json(body))

    def _contents(
        self, key: SessionKey, found: dict[int, Event], turns: Iterable[Payload]
    ) -> dict[int, Json]:
        """The turns' inputs, by seq. An input that waited through a prune is in the snapshot."""
        inputs = {seq for row in turns if row["ended"] in found for seq in row["heard"]}
        contents = {seq: found[seq].payload["content"] for seq in inputs if seq in found}
        if len(contents) < len(inputs) and (first := self.store.events(key, 0, 1)):
            then = loading.replay(self.store, self.blobs, key, Head(), first[0].seq).session
            parts = [*unpromoted(then), *(then.failed.inputs if then.failed else ())]
            contents |= {part.seq: part.admitted.content for part in parts if part.seq in inputs}
        return contents

    def _events_from(self, key: SessionKey, after: int) -> Iterator[Event]:
        """The events after a seq that tell of calls, or of the start of a turn."""
        for stored in loading.stored_events(self.store, key, after, sys.maxsize):
            if stored.type.startswith(("item.", "approval.", e.TurnStarted.TYPE)):
                yield codec.read(key, stored, self.blobs)

    def _events_at(self, key: SessionKey, seqs: list[int]) -> dict[int, Event]:
        return {
            stored.seq: codec.read(key, stored, self.blobs)
            for stored in self.store.events_at(key, seqs)
        }


def _inherited(past: PastTurn) -> Payload:
    calls, end = [vars(call) for call in past.calls], (past.outcome.value, past.output, past.error)
    return e.TurnInherited(past.number, past.inputs, *end, past.retried, calls, past.said).to_json()


def session_info(id: str, row: views.Summary) -> SessionInfo:
    counts, times = (row.turns, row.queued, row.pending), (row.created_at, row.updated_at)
    return SessionInfo(
        id, State(row.state), row.agent, row.metadata, *counts, *times, row.app_version
    )
