"""Turns what a session decided into an append, and commits many of them at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, cast, overload

from msgspec import Struct
from pydantic_core import to_json

from tenure.journal import codec
from tenure.journal.loading import EVENT_WEIGHT, stored_events
from tenure.kernel.events import Event, Payload, SessionKey
from tenure.kernel.model import ITEMS, SCHEDULES, RowKey
from tenure.kernel.views import Summary
from tenure.ports.blobs import Blobs
from tenure.ports.store import Append, EventLog, Head, Row

CHECKPOINT_BYTES_MAX = 256 * 1024 * 1024
SMALL_WRITE_MAX = 1024 * 1024


class Write(Struct, eq=False):
    """An `Append` before it is encoded, which is done on the writer's thread and holds up no actor.

    The fields from `then` on say what becomes of it on its way to the store.
    """

    key: SessionKey
    batch: str
    """Empty until `Journal.submit` gives it an id."""
    after: Head
    head: Head
    events: Sequence[Event] = ()
    rows: Mapping[RowKey, Payload] | None = None
    summary: Summary | None = None
    checkpoint: Payload | None = None
    clear: Literal["derived", "all"] | None = None
    set_aside: tuple[int, int] | None = None
    new_inputs: Sequence[str] = ()
    then: Callable[[Write, bool, BaseException | None], None] | None = None
    """Is told True if the write is in the log, and otherwise False and perhaps an error."""
    for_callers: bool = False
    """Callers are waiting for it, so it is given up rather than kept if the store refuses it."""
    maybe_written: bool = False
    failures: int = 0
    """How often the store has turned it down when it went alone."""
    stalled_at: float = 0.0
    """When its session's callers stop waiting, if that goes on."""
    weight: int = 0
    """The bytes of its events, and `EVENT_WEIGHT` more for each."""
    checkpoint_size: int = 0
    encoded: Append | None = None


def commit(store: EventLog, blobs: Blobs, writes: Sequence[Write]) -> list[bool]:
    """Stores the writes together. Each keeps its encoding, so a resend has the same bytes."""
    return store.append([write.encoded or _encode(write, blobs) for write in writes])


def commit_small(store: EventLog, writes: Sequence[Write]) -> list[bool | None]:
    """As `commit`, but it leaves out each write that may take long, and gives None for it.

    Those are the writes that are large, that need a blob, or that delete.
    """
    appends = list(map(_encode_if_small, writes))
    if all(appends):
        return [*store.append(cast(list[Append], appends))]
    written = iter(store.append([*filter(None, appends)]) if any(appends) else ())
    return [next(written) if append else None for append in appends]


def erase_blobs(store: EventLog, blobs: Blobs, key: SessionKey) -> None:
    """Deletes the blobs that no event refers to, and that no commit under way can refer to."""
    head = store.head(key)
    names = [name for name in blobs.names(key) if int(name.partition("-")[0]) < head.epoch]
    if names:
        used = set(map(codec.blob_name, stored_events(store, key, 0, head.last_seq)))
        blobs.delete(key, [name for name in names if name not in used])


def encode_rows(rows: Mapping[RowKey, Payload]) -> list[Row]:
    return [
        Row(
            table,
            id,
            to_json(body),
            "answer" not in body if table == ITEMS else table == SCHEDULES and bool(body),
        )
        for (table, id), body in rows.items()
    ]


def _encode_if_small(write: Write) -> Append | None:
    append = None if write.clear else write.encoded or _encode(write, None)
    return append if write.weight + write.checkpoint_size <= SMALL_WRITE_MAX else None


@overload
def _encode(write: Write, blobs: Blobs) -> Append: ...
@overload
def _encode(write: Write, blobs: None) -> Append | None: ...
def _encode(write: Write, blobs: Blobs | None) -> Append | None:
    """Without `blobs`, it gives None for a write that needs one."""
    events, weight, checkpoint = [], 0, None
    for event in write.events:
        stored = codec.encode(event)
        weight += (size := len(stored.body)) + EVENT_WEIGHT
        if size > codec.INLINE_MAX:
            if blobs is None:
                return None
            stored = codec.spill_to_blob(write.key, stored, blobs, write.head.epoch)
        events.append(stored)
    write.weight = weight
    if write.checkpoint is not None:
        checkpoint = codec.encode_checkpoint(write.checkpoint)
        write.checkpoint_size = len(checkpoint.body)
        checkpoint = checkpoint if write.checkpoint_size <= CHECKPOINT_BYTES_MAX else None
    write.encoded = append = Append(
        write.key,
        write.batch,
        write.after,
        write.head,
        events,
        encode_rows(write.rows) if write.rows else (),
        write.summary,
        checkpoint,
        write.clear,
        write.set_aside,
        write.new_inputs,
    )
    return append
