"""Drops a log's old events, and leaves a snapshot of what they added up to.

The snapshot takes the place of the last event that goes. So the log still folds from its first
event, the events after the cut stay as they are, and the session's owner need not know.

A replay reads its history again, so the turns that an open turn may have read stay until it ends.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from tenure.journal import codec, loading
from tenure.journal.history import turn_rows
from tenure.journal.maintenance import files
from tenure.kernel import events as e
from tenure.kernel.errors import Conflict
from tenure.kernel.events import Event, Payload, SessionKey
from tenure.kernel.evolve import apply, turn_row_id
from tenure.kernel.identity import digest
from tenure.kernel.model import (
    ABOUT,
    ALL_TURNS,
    APPROVAL,
    CHILD,
    EFFECT,
    INPUTS,
    SCHEDULES,
    SIGNALS,
    SLEEP,
    STEP,
    TURNS,
    RowKey,
    SessionState,
    dump,
)
from tenure.ports.blobs import Blobs
from tenure.ports.maintenance import Maintenance, Since
from tenure.ports.store import SessionStore, StoredEvent

SNAPSHOT_BYTES_MAX = 512 * 1024 * 1024
CUT_BYTES = 64 * 1024 * 1024
"""About how much one transaction prunes, and one archive file holds."""

_LAST_BEFORE_A_CUT = frozenset(
    {e.StateChanged.TYPE, e.SessionArchived.TYPE, e.LetterDelivered.TYPE}
)
"""No row refers to an event of these types, so none will find the snapshot in its place."""
_HAVE_A_TASK = frozenset({STEP, EFFECT, APPROVAL, SLEEP, CHILD})


class Pruner:
    """Prunes logs. A cut is one transaction, which ends between two turns."""

    def __init__(
        self, store: SessionStore, blobs: Blobs, maintenance: Maintenance, archives: Path | None
    ) -> None:
        self._store, self._blobs, self._maintenance = store, blobs, maintenance
        self._archives = archives
        self.deferred = 0
        """How often old turns were left for later, because of a turn that reads them."""

    def prune(self, key: SessionKey, before: float, *, dry_run: bool = False) -> int:
        """Drops whole turns that ended before this time. Returns how many events went."""
        if not (first := loading.first_event(self._store, self._blobs, key)):
            return 0
        if first.type == e.SessionSnapshot.TYPE and not dry_run:
            self._delete_blobs(key, first.payload)  # The last prune may have ended before it could.
        if first.time >= before:
            return 0
        now = loading.load(self._store, self._blobs, key).session
        # What would make more of the log needed, if it were committed from here on.
        needing = [e.HistoryRead.TYPE]
        if now.history_depth and not now.turn:
            needing.append(e.TurnStarted.TYPE)
        pruned = 0
        for session, removed in self._cuts(key, before, self._prunable_until(now, before)):
            if not dry_run and not self._cut(session, removed, (now.seq, needing)):
                self.deferred += 1
                break
            pruned += sum(event.type != e.SessionSnapshot.TYPE for _, event in removed)
        return pruned

    def _prunable_until(self, session: SessionState, before: float) -> int:
        """The seq up to which neither a projection nor the open turn needs the log."""
        key, limits = session.key, [session.seq]
        if (read := self._maintenance.read_by_all(key)) is not None:
            limits.append(read)
        if depth := _depth_of_open_turn(session):
            turns = [*turn_rows(self._store, key, depth, None, session.rewound).values()]
            limits += (seq - 1 for turn in turns for seq in (*turn["heard"], turn["ended"]))
            # The first row may be that of a pruned turn.
            ends = self._store.events_at(key, [turn["ended"] for turn in turns[:2]])
            self.deferred += bool(ends) and codec.read(key, ends[0], self._blobs).time < before
        return min(limits)

    def _cuts(
        self, key: SessionKey, before: float, until: int
    ) -> Iterator[tuple[SessionState, list[tuple[StoredEvent, Event]]]]:
        """Yields the session as it stands at each cut, with the events since the last."""
        log = loading.scan(self._store, self._blobs, key, 0, until)
        session, between_turns = SessionState(key), True
        held: list[tuple[StoredEvent, Event]] = []
        size = prunable = 0

        def cut() -> tuple[SessionState, list[tuple[StoredEvent, Event]]]:
            removed, held[:prunable] = held[:prunable], []
            for _, each in removed:
                apply(session, each)
            return session, removed

        for stored, event in takewhile(lambda pair: pair[1].time < before, log):
            held.append((stored, event))
            size += codec.INLINE_MAX * 16 if codec.blob_name(stored) else len(stored.body)
            if event.type in (e.InputPromoted.TYPE, e.TurnEnded.TYPE):
                between_turns = event.type == e.TurnEnded.TYPE
            elif between_turns and event.type in _LAST_BEFORE_A_CUT:
                prunable = len(held)
                if size > CUT_BYTES:
                    yield cut()
                    size = prunable = 0
        if prunable:
            yield cut()

    def _cut(
        self, session: SessionState, removed: list[tuple[StoredEvent, Event]], unless: Since
    ) -> bool:
        """Replaces these events with a snapshot. False if a turn began to need them meanwhile."""
        key, (old, last) = session.key, removed[-1]
        dropped = [row for row in session.rows if not _survives_pruning(session, row)]
        for row in dropped:
            del session.rows[row]
        rows = [[*at, row] for at, row in session.rows.items()]
        blobs = [name for stored, _ in removed if (name := codec.blob_name(stored))]
        payload = e.SessionSnapshot(dump(session), rows, blobs).to_json()
        # It is never a blob: one that a deletion's clean-up took for unused would lose the session.
        snapshot = codec.encode(
            Event(key.id, last.seq, e.SessionSnapshot.TYPE, payload, last.time, e.RUNTIME.actor)
        )
        if len(snapshot.body) > SNAPSHOT_BYTES_MAX:
            raise Conflict(
                f"The state and input ids of session {key.id!r} are too large for a snapshot.",
                "Fork it to a new session, and delete this one.",
            )
        if self._archives:
            self._archive(self._archives, key, removed)
        if not self._maintenance.prune(key, old, snapshot, dropped, unless):
            return False
        self._delete_blobs(key, payload)
        return True

    def _delete_blobs(self, key: SessionKey, snapshot: Payload) -> None:
        if names := snapshot.get("blobs"):
            self._blobs.delete(key, names)

    def _archive(
        self, archives: Path, key: SessionKey, removed: list[tuple[StoredEvent, Event]]
    ) -> None:
        """Exports the events. The checksum in the name tells apart sessions that had one id."""
        first, last = removed[0][0], removed[-1][0]
        name = f"{digest(list(key))}-{first.seq:012d}-{last.seq:012d}-{last.checksum:08x}.jsonl.gz"
        copy = files.SessionCopy(key, self._store.head(key).epoch, [event for _, event in removed])
        files.write(archives / name, [copy])


def _depth_of_open_turn(session: SessionState) -> int:
    """How many turns it may have read. Stored format 1 does not say, so there it is all."""
    if not session.turn:
        return 0
    calls = (call for call in session.calls.values() if call.scope == session.turn.scope)
    is_old = any(call.kind in _HAVE_A_TASK and call.task is None for call in calls)
    return ALL_TURNS if is_old else session.history_depth


def _survives_pruning(session: SessionState, row: RowKey) -> bool:
    """Whether a row stays. Ids do, to know a resend, and of the turns only the latest."""
    table, id = row
    if table == SCHEDULES:  # Even a removed one's, since it may have been set again after the cut.
        return True
    if table == TURNS:
        return id == turn_row_id(session.turns)
    return table in (INPUTS, SIGNALS, ABOUT) or id in session.questions
