"""Turns what a session decided into an append, and commits many of them at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, overload

from pydantic_core import to_json

from tenure.journal import codec
from tenure.journal.loading import EVENT_WEIGHT, stored_events
from tenure.kernel.events import Event, Payload, SessionKey
from tenure.kernel.model import ITEMS, RowKey
from tenure.kernel.views import Summary
from tenure.ports.blobs import Blobs
from tenure.ports.store import Append, EventLog, Head, Row

CHECKPOINT_BYTES_MAX = 256 * 1024 * 1024
SMALL_WRITE_MAX = 1024 * 1024


@dataclass(slots=True)
class Write:
    """An `Append` before it is encoded, which is done off the mailbox."""

    key: SessionKey
    batch: str
    after: Head
    head: Head
    events: Sequence[Event] = ()
    rows: Mapping[RowKey, Payload] | None = None
    summary: Summary | None = None
    checkpoint: Payload | None = None
    clear: Literal["derived", "all"] | None = None
    set_aside: tuple[int, int] | None = None
    new_inputs: Sequence[str] = ()
    for_callers: bool = False
    """Callers are waiting for it, so it is given up rather than kept if the store refuses it."""
    maybe_written: bool = False
    failures: int = 0
    """How often the store has turned it down when it went alone."""
    stalled_at: float = 0.0
    """When its session's callers stop waiting, if that goes on."""
    weight: int = 0
    checkpoint_size: int = 0
    encoded: Append | None = None


def commit(store: EventLog, blobs: Blobs, writes: Sequence[Write]) -> list[bool]:
    """If the store raises, each write keeps its encoding, so that a resend is the same bytes."""
    written = store.append([write.encoded or _encode(write, blobs) for write in writes])
    for write in writes:
        write.encoded = None
    return written


def commit_small(store: EventLog, blobs: Blobs, writes: Sequence[Write]) -> list[bool | None]:
    """As `commit`, but it leaves out each write that may take long, and gives None for it.

    Those are the writes that are large, that need a blob, or that delete.
    """
    small = [write for write in writes if _encode_if_small(write)]
    if len(small) == len(writes):
        return [*commit(store, blobs, writes)]
    written = dict(zip(map(id, small), commit(store, blobs, small), strict=True)) if small else {}
    return [written.get(id(write)) for write in writes]


def erase_blobs(store: EventLog, blobs: Blobs, key: SessionKey) -> None:
    """Deletes the blobs that no event refers to, and that no commit under way can refer to."""
    head = store.head(key)
    names = [name for name in blobs.names(key) if int(name.partition("-")[0]) < head.epoch]
    if names:
        used = set(map(codec.blob_name, stored_events(store, key, 0, head.last_seq)))
        blobs.delete(key, [name for name in names if name not in used])


def encode_rows(rows: Mapping[RowKey, Payload]) -> list[Row]:
    return [
        Row(table, id, to_json(body), table == ITEMS and "answer" not in body)
        for (table, id), body in rows.items()
    ]


def _encode_if_small(write: Write) -> bool:
    if write.clear or not (write.encoded or _encode(write, None)):
        return False
    return write.weight + write.checkpoint_size <= SMALL_WRITE_MAX


@overload
def _encode(write: Write, blobs: Blobs) -> Append: ...
@overload
def _encode(write: Write, blobs: None) -> Append | None: ...
def _encode(write: Write, blobs: Blobs | None) -> Append | None:
    """Without `blobs`, it gives None for a write that needs one."""
    key, epoch = write.key, write.head.epoch
    events, weight = [], 0
    for event in write.events:
        body = codec.encode(event)
        weight += len(body) + EVENT_WEIGHT
        if len(body) > codec.INLINE_MAX:
            if blobs is None:
                return None
            body = codec.spill_to_blob(key, body, blobs, epoch)
        events.append(codec.seal(event.seq, event.type, body))
    checkpoint, write.weight = None, weight
    if write.checkpoint is not None:
        checkpoint = codec.encode_checkpoint(write.checkpoint)
        write.checkpoint_size = len(checkpoint.body)
    write.encoded = Append(
        key,
        write.batch,
        write.after,
        write.head,
        events,
        encode_rows(write.rows) if write.rows else (),
        write.summary,
        checkpoint if write.checkpoint_size <= CHECKPOINT_BYTES_MAX else None,
        write.clear,
        write.set_aside,
        write.new_inputs,
    )
    return write.encoded
