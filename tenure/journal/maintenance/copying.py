"""Takes sessions from one store to another. Only logs travel, and the rest is derived anew."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from uuid import uuid4

from tenure.journal import access, codec, loading
from tenure.journal.maintenance import repair
from tenure.journal.maintenance.files import Item, SessionCopy
from tenure.journal.writing import Write, commit, encode_rows
from tenure.kernel import events as e
from tenure.kernel import views
from tenure.kernel.errors import CannotStart, Conflict, Damaged, InvalidArgument, TenureError
from tenure.kernel.events import SessionKey
from tenure.kernel.evolve import apply
from tenure.kernel.model import SessionState, dump
from tenure.ports.blobs import Blobs
from tenure.ports.maintenance import Tail
from tenure.ports.store import EventLog, Head, Store, StoreDown

_EVENTS_A_COMMIT = 4096
_TRIES = 3


def copy_out(store: EventLog, blobs: Blobs, key: SessionKey, tail: Tail) -> SessionCopy:
    """Reads a log up to that tail. If it was pruned or deleted since, reads it as it is now."""
    seq, checksum = tail
    failure: TenureError = codec.damaged(key, seq, "is missing")
    for _ in range(_TRIES):
        try:
            events = [event for _, event in loading.scan(store, blobs, key, 0, seq)]
            found = [stored.checksum for stored in store.events_at(key, [seq])]
            if not seq or (found == [checksum] and events and events[-1].seq == seq):
                return SessionCopy(key, store.head(key).epoch, events)
        except StoreDown:
            raise
        except TenureError as error:
            failure = error
        seq = store.head(key).last_seq
        checksum = next((stored.checksum for stored in store.events_at(key, [seq])), None)
    raise failure


def relatives(copy: SessionCopy) -> set[SessionKey]:
    """The session's sub-agents and its parent. One that it only sends to is no relative."""
    session = fold(copy)
    posted = (event.payload for event in copy.events if event.type == e.LetterPosted.TYPE)
    ids = {each["to"] for each in posted if each["kind"] not in ("send", "signal", "schedule")}
    ids |= {session.created.parent} if session.created.parent else set()
    return {SessionKey(copy.key.tenant, id) for id in ids}


def mark_in_doubt(copy: SessionCopy, now: float) -> SessionCopy:
    """Marks a copy whose original goes on, and may run the effects that the copy has not yet.

    To the copy, that is a lost tail: each effect of its unfinished inputs needs confirmation.
    """
    session = fold(copy)
    if not repair.has_unfinished_inputs(session):
        return copy
    mark = repair.lost_tail(copy.key, session.seq, "copied", now)
    return copy._replace(events=[*copy.events, mark])


def would_run_effects(copy: SessionCopy) -> bool:
    """Whether the session has unfinished inputs whose effects would run with no one asked."""
    is_marked = copy.events[-1].type == e.SessionTruncated.TYPE
    return not is_marked and repair.has_unfinished_inputs(fold(copy))


def copy_in(
    store: Store,
    blobs: Blobs,
    items: Iterable[Item],
    report: Callable[[SessionKey, bool | TenureError], None],
) -> None:
    """Stores copies. It reports True for each that it adds, and False if it is there already."""
    writes: list[Write] = []
    batched, access_entries = 0, []
    for item in items:
        if isinstance(item, bytes):
            access_entries.append(item)
        elif not isinstance(item, SessionCopy):
            store.set_token(*item)
        elif (head := store.head(item.key)).last_seq:
            report(item.key, False if _is_stored(store, blobs, item) else _id_in_use(item.key))
        else:
            writes.append(_as_write(item, head))
            batched += len(item.events)
        if batched >= _EVENTS_A_COMMIT or len(writes) >= loading.PAGE:
            _commit(store, blobs, writes, report)
            batched = 0
    _commit(store, blobs, writes, report)
    access.merge(store, access_entries)


def _commit(
    store: EventLog,
    blobs: Blobs,
    writes: list[Write],
    report: Callable[[SessionKey, bool | TenureError], None],
) -> None:
    for write, written in zip(writes, commit(store, blobs, writes), strict=True):
        report(write.key, written or _id_in_use(write.key))
    writes.clear()


def _as_write(copy: SessionCopy, after: Head) -> Write:
    session = fold(copy)
    head = Head(max(after.epoch, copy.epoch) + 1, session.seq)
    summary = views.summary(session) if session.exists else None
    rows, checkpoint = session.take_rows(), dump(session)
    return Write(copy.key, uuid4().hex, after, head, copy.events, rows, summary, checkpoint)


def fold(copy: SessionCopy) -> SessionState:
    """The session that a copy adds up to. It refuses a copy that could not be put into a store."""
    session = SessionState(copy.key)
    for event in copy.events:
        with _refusing(copy, event):
            data = e.data_of(event)
            if event.seq <= session.seq or not loading.follows(event, session.seq):
                raise InvalidArgument(
                    f"The copy of session {copy.key.id!r} lacks event {session.seq + 1}.",
                    "Export it again. An archive is for reading, and is no whole session.",
                )
            apply(session, event, data)
    return session


def check(copy: SessionCopy) -> None:
    """Refuses a copy that `copy_in` could not store, before anything is stored."""
    with _refusing(copy, copy.events[-1]):
        write = _as_write(copy, Head())
        encode_rows(write.rows or {})
        codec.encode_checkpoint(write.checkpoint or {})
        if row := write.summary:
            wake_at = row.wake_at or 0
            if not 0 <= row.turns < 2**31 or float(wake_at) != wake_at:
                raise OverflowError("a turn's number or a time is out of range")


@contextmanager
def _refusing(copy: SessionCopy, event: e.Event) -> Iterator[None]:
    """The folds trust a log, so one that no session could have written makes them raise."""
    try:
        yield
    except (InvalidArgument, CannotStart):
        raise
    except Exception as error:
        raise InvalidArgument(
            f"In the copy of session {copy.key.id!r}, event {event.seq} does not fit those before "
            f"it ({error!r:.200}).",
            "Export it again, and do not edit the file.",
        ) from None


def _is_stored(store: EventLog, blobs: Blobs, copy: SessionCopy) -> bool:
    """Whether the stored session is this one, perhaps further along."""
    last = copy.events[-1]
    try:
        found = loading.scan(store, blobs, copy.key, last.seq - 1, last.seq)
        return [event for _, event in found] == [last]
    except Damaged:
        return False


def _id_in_use(key: SessionKey) -> Conflict:
    return Conflict(
        f"Another session {key.id!r} is there already, and was left as it is.",
        "Delete it first, or import into an empty store.",
    )
