"""Reads a session's finished turns, a page at a time, from its rows and events."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from operator import itemgetter

from msgspec import UNSET
from pydantic_core import from_json

from tenure.journal import codec, loading
from tenure.kernel import events as e
from tenure.kernel import views
from tenure.kernel.events import Event, Json, Payload, SessionKey
from tenure.kernel.evolve import turn_row_id
from tenure.kernel.model import (
    ACTING,
    ALL_TURNS,
    APPROVAL,
    CLEANUP,
    EFFECT,
    REWOUND,
    TIMER,
    TURNS,
    TurnRanges,
)
from tenure.kernel.results import PastCall, PastTurn
from tenure.kernel.rules.lifecycle import unknown_session
from tenure.kernel.rules.turns import unpromoted
from tenure.ports.blobs import Blobs
from tenure.ports.store import Head, SessionStore, StoredEvent

STATUS_AFTER = {
    e.ItemStarted.TYPE: "unknown",
    e.ItemUncertain.TYPE: "unknown",
    e.ItemNeedsConfirmation.TYPE: "unknown",
    e.ItemCompleted.TYPE: "done",
    e.ItemFailed.TYPE: "failed",
    e.ItemCleared.TYPE: "not_started",
    e.ApprovalRequested.TYPE: "unknown",
    e.ApprovalGranted.TYPE: "done",
    e.ApprovalDenied.TYPE: "done",
    e.ApprovalDeniedHeadless.TYPE: "done",
    e.ApprovalExpired.TYPE: "done",
    e.QuestionAsked.TYPE: "unknown",
    e.QuestionAnswered.TYPE: "done",
    e.QuestionExpired.TYPE: "failed",
}
"""The status that each of a call's events leaves its `PastCall` with."""


class HistoryReader:
    """Reads the finished turns of one session, as far as they are still kept."""

    def __init__(self, store: SessionStore, blobs: Blobs, key: SessionKey) -> None:
        self._store, self._blobs, self._key = store, blobs, key
        self._unsettled: list[str] = []
        """The ids of the calls that had no result in the last read."""

    def page(self, last: int | None, before: int | None, calls: bool) -> list[PastTurn]:
        """The history as it stands. It is read again if a rewind came in between."""
        rewound, before = self._rewound(), None if before and before > ALL_TURNS else before
        while True:
            turns = self.turns(last, before, calls, rewound)
            if rewound == (rewound := self._rewound()):
                break
        if not (turns or self._store.head(self._key).last_seq):
            raise unknown_session(self._key.id)
        return turns

    def turns(
        self, last: int | None, before: int | None, calls: bool, skip: TurnRanges, scope: int = 0
    ) -> list[PastTurn]:
        """The `last` so many turns before turn `before`, not counting those in `skip`.

        When that turn itself asks, it gives its `scope`, and gets their calls as they stood when it
        started.
        """
        rows = turn_rows(self._store, self._key, last, before, skip)
        if not rows:
            return []
        found = self._events_at([s for row in rows.values() for s in (*row["heard"], row["ended"])])
        contents = self._contents(found, rows.values())
        scopes = {number: row["heard"][0] for number, row in rows.items() if row["heard"]}
        asking, end = before if scope else None, rows[max(rows)]["ended"]
        made = self._calls(self._with_retried(scopes), end, asking) if calls and scopes else {}
        if before and not range_of(skip, before):
            scopes[before] = scope or self._scope_of(before)
        past = []
        for number, row in rows.items():
            if ended := found.get(row["ended"]):
                if number in scopes:
                    inputs = [contents[seq] for seq in row["heard"] if seq in contents]
                    retried = scopes[number] == scopes.get(number + 1)
                    own = [] if retried else made.get(scopes[number], [])
                else:
                    inherited = e.TurnInherited.from_json(ended.payload)
                    inputs = inherited.inputs
                    retried = inherited.retried and not range_of(skip, number + 1)
                    own = [PastCall(**c) for c in inherited.calls] if calls and not retried else []
                past.append(_past_turn(number, ended, inputs, retried, own))
        return past

    def since(
        self, bookmark: Payload, last: int | None, asking: int, skip: TurnRanges, scope: int
    ) -> tuple[list[PastTurn], Payload]:
        """The turns, with their calls, that a reader with this bookmark lacks, and its next one.

        If those that it has may no longer be what a full read gives, it gets all, or the `last` so
        many, and the new bookmark says `whole`. The log alone decides that, so it holds whoever has
        written to it.
        """
        start = self._identity(self._store.events(self._key, 0, 1))
        holds = bookmark.get("last", -1) == last and self._holds(bookmark, start, asking, skip)
        if holds and bookmark["turn"] == asking:
            return [], bookmark | {"whole": False}
        self._unsettled = []
        turns = self.turns(asking - bookmark["turn"] if holds else last, asking, True, skip, scope)
        if holds and [turn.number for turn in turns] != list(range(bookmark["turn"], asking)):
            return self.since({}, last, asking, skip, scope)
        if not turns:
            return [], {"whole": True}
        ended = self._row(turns[-1].number).get("ended", 0)
        return turns, {
            "whole": not holds,
            "turn": asking,
            "last": last,
            "skip": [list(each) for each in skip],
            "start": start,
            "started": self._identity(islice(self._starts_of(asking, ended), 1)),
            "ended": ended,
            "unsettled": [*(bookmark["unsettled"] if holds else ()), *self._unsettled],
        }

    def _holds(self, bookmark: Payload, start: list[int], asking: int, skip: TurnRanges) -> bool:
        """Whether the log is as it was up to the start of the bookmark's turn, with no late result.

        A prune or a new session changes its first event, and a repair or a restore takes its last.
        """
        if not (started := bookmark.get("started")) or bookmark["turn"] > asking:
            return False
        if bookmark["start"] != start or bookmark["skip"] != [list(each) for each in skip]:
            return False
        if started != self._identity(self._store.events_at(self._key, started[:1])):
            return False
        unsettled = set(bookmark["unsettled"])
        later = self._stored_after(bookmark["ended"]) if unsettled else ()
        return not any(
            codec.read(self._key, stored, self._blobs).payload["call"] in unsettled
            for stored in later
            if stored.type in STATUS_AFTER
        )

    @staticmethod
    def _identity(events: Iterable[StoredEvent]) -> list[int]:
        return [number for stored in events for number in (stored.seq, stored.checksum)]

    def _starts_of(self, number: int, after: int) -> Iterator[StoredEvent]:
        starts = (each for each in self._stored_after(after) if each.type == e.TurnStarted.TYPE)
        read = partial(codec.read, self._key, blobs=self._blobs)
        return (stored for stored in starts if read(stored).payload["turn"] == number)

    def _stored_after(self, seq: int) -> Iterator[StoredEvent]:
        return loading.stored_events(self._store, self._key, seq, sys.maxsize)

    def _rewound(self) -> TurnRanges:
        body = self._store.row(self._key, *REWOUND)
        return list(from_json(body)["turns"]) if body else []

    def _row(self, number: int) -> Payload:
        body = self._store.row(self._key, TURNS, turn_row_id(number))
        return dict(from_json(body)) if body else {}

    def _scope_of(self, number: int) -> int:
        return int(next(iter(self._row(number).get("heard", ())), 0))

    def _with_retried(self, scopes: Mapping[int, int]) -> dict[int, int]:
        """Adds the turns that the first is a retry of, since their calls are its own."""
        first, scope = min(scopes.items())
        retried = takewhile(lambda each: self._scope_of(each) == scope, range(first - 1, 0, -1))
        return dict.fromkeys(retried, scope) | dict(scopes)

    def _calls(
        self, scopes: Mapping[int, int], end: int, asking: int | None
    ) -> dict[int, list[PastCall]]:
        """What became of the calls of finished turns, by scope. The last of them ended at `end`.

        A result that came after its turn's end counts, so this reads on while one may come.
        """
        owners: dict[str, int] = {}
        calls: dict[str, PastCall] = {}
        undecided: set[str] = set()
        scope = None
        for stored in self._stored_after(min(scopes.values())):
            if stored.seq > end and not undecided:
                break
            if stored.type == e.TurnStarted.TYPE:
                number = codec.read(self._key, stored, self._blobs).payload["turn"]
                if number == asking:
                    break
                scope = scopes.get(number)
                undecided = {id for id in undecided if calls[id].kind == EFFECT}
            elif stored.type in STATUS_AFTER and (scope or undecided):
                event = codec.read(self._key, stored, self._blobs)
                id = event.payload["call"]
                if id in calls or (scope and event.payload.get("kind") not in (TIMER, CLEANUP)):
                    owners.setdefault(id, scope or 0)
                    call = calls[id] = call_after(calls.get(id), event)
                    is_open = call.kind in ACTING and call.status not in ("done", "failed")
                    (undecided.add if is_open else undecided.discard)(id)
        self._unsettled = [id for id in calls if calls[id].status not in ("done", "failed")]
        by_scope: dict[int, list[PastCall]] = {}
        for id, call in calls.items():
            by_scope.setdefault(owners[id], []).append(call)
        return by_scope

    def _contents(self, found: dict[int, Event], rows: Iterable[Payload]) -> dict[int, Json]:
        """The turns' inputs, by seq. An input that waited through a prune is in the snapshot."""
        inputs = {seq for row in rows if row["ended"] in found for seq in row["heard"]}
        contents = {seq: found[seq].payload["content"] for seq in inputs if seq in found}
        if len(contents) < len(inputs) and (first := self._store.events(self._key, 0, 1)):
            then = loading.replay(self._store, self._blobs, self._key, Head(), first[0].seq).session
            parts = [*unpromoted(then), *(then.failed.inputs if then.failed else ())]
            contents |= {part.seq: part.admitted.content for part in parts if part.seq in inputs}
        return contents

    def _events_at(self, seqs: list[int]) -> dict[int, Event]:
        return loading.events_at(self._store, self._blobs, self._key, seqs)


def range_of(ranges: TurnRanges, number: int) -> list[int] | None:
    """The range that a turn is in, if any."""
    at = bisect_left(ranges, number, key=itemgetter(1))
    return ranges[at] if at < len(ranges) and ranges[at][0] < number else None


def turn_rows(
    store: SessionStore, key: SessionKey, last: int | None, before: int | None, skip: TurnRanges
) -> dict[int, Payload]:
    """The rows of the `last` so many turns before turn `before`, in order, less those in `skip`."""

    def backwards(before: int | None) -> Iterator[tuple[int, bytes]]:
        size = None if last is None else last + min(len(skip), last + 16)
        while True:
            if before and (passed := range_of(skip, before - 1)):
                before = passed[0] + 1
            page = store.rows(key, TURNS, size, None if before is None else turn_row_id(before))
            yield from ((int(row.id), row.body) for row in reversed(page))
            if size is None or len(page) < size:
                return
            before = int(page[0].id)

    rows: dict[int, Payload] = {}
    for number, body in backwards(before) if last != 0 else ():
        if not range_of(skip, number):
            rows[number] = from_json(body)
            if len(rows) == last:
                break
    return dict(reversed(rows.items()))


def call_after(call: PastCall | None, event: Event) -> PastCall:
    """A call as one of its events leaves it. Before its first event, it is None."""
    is_parked = event.type == e.ItemCleared.TYPE and event.payload.get("parked")
    status = "unknown" if is_parked else STATUS_AFTER[event.type]
    data = e.CallOutcome.from_json(event.payload)
    value, error = _or_none(data.value), _cause(data.error) if data.error else data.reason
    if call:
        return replace(call, status=status, value=value, error=error)
    key, arguments = _or_none(data.key), _or_none(data.arguments)
    return PastCall(data.kind or APPROVAL, data.name, key, status, value, error, arguments)


def _past_turn(
    number: int, ended: Event, inputs: list[Json], retried: bool, calls: list[PastCall]
) -> PastTurn:
    result, about = views.result(ended), ended.payload
    return PastTurn(
        number,
        inputs,
        result.outcome,
        result.output,
        result.error,
        retried,
        calls,
        about.get("said") or "",
        about.get("input_ids", []),
        [PastCall(**call) for call in about.get("kept_effects", ())],
    )


def _or_none(value: Json) -> Json:
    return None if value is UNSET else value


def _cause(error: Payload) -> str:
    """A recorded exception's message, or the name of its class if it has none."""
    return str(error["message"] or error["types"][0].rpartition(":")[2])
