"""The one stored form of an event, `StoredEvent`, and the way there and back.

Its body is JSON, and its checksum covers its seq and type too. A large body is spilled to a blob,
and the event then holds the blob's name. A checkpoint is stored in the same form.
"""

from __future__ import annotations

from functools import partial
from hashlib import sha256
from zlib import crc32

from pydantic_core import from_json, to_json

from tenure.kernel.errors import Damaged, DependencyUnavailable, MissingBlob
from tenure.kernel.events import Event, Payload, SessionKey
from tenure.ports.blobs import Blobs
from tenure.ports.store import StoredEvent

INLINE_MAX = 64 * 1024
CHECKPOINT = "checkpoint.2"
"""The number goes up when the shape of a session changes. Other checkpoints are then ignored."""

_BLOB_MARK = b'{"blob":'
_stored = partial(tuple.__new__, StoredEvent)
"""Makes one from a tuple, in a third of the time that a named tuple's constructor takes."""


def seal(seq: int, type: str, body: bytes) -> StoredEvent:
    """Gives a body its checksum."""
    return _stored((seq, type, body, crc32(body, crc32(type.encode(), seq & 0xFFFFFFFF))))


def intact(stored: StoredEvent) -> bool:
    return seal(stored.seq, stored.type, stored.body).checksum == stored.checksum


def blob_name(stored: StoredEvent) -> str | None:
    return from_json(stored.body)["blob"] if stored.body.startswith(_BLOB_MARK) else None


def encode(event: Event) -> StoredEvent:
    envelope = {"v": event.version, "time": event.time, "actor": event.actor, "data": event.payload}
    if event.trace_id:
        envelope["trace"] = event.trace_id
    if event.request:
        envelope["request"] = event.request
    return seal(event.seq, event.type, to_json(envelope))


def spill_to_blob(key: SessionKey, stored: StoredEvent, blobs: Blobs, epoch: int) -> StoredEvent:
    """The event with its body in a blob, or as it is if blobs are down."""
    name = f"{epoch}-{sha256(stored.body).hexdigest()}"
    try:
        blobs.put(key, name, stored.body)
    except DependencyUnavailable:
        return stored
    return seal(stored.seq, stored.type, to_json({"blob": name}))


def read(key: SessionKey, stored: StoredEvent, blobs: Blobs) -> Event:
    """Checks and decodes an event, with its blob if it has one."""
    return decode(key, stored, body_of(key, stored, blobs))


def body_of(key: SessionKey, stored: StoredEvent, blobs: Blobs) -> bytes:
    """The event's JSON, wherever that is kept. It raises `Damaged` if a checksum fails."""
    if not intact(stored):
        raise damaged(key, stored.seq, "fails its checksum")
    name = blob_name(stored)
    if name is None:
        return stored.body
    body = blobs.get(key, name)
    if body is None:
        raise MissingBlob(
            f"The blob of event {stored.seq} of session {key.id!r} is missing.",
            "Check the blobs setting, or restore the blob from a backup.",
        )
    if sha256(body).hexdigest() != name.partition("-")[2]:
        raise damaged(key, stored.seq, "has a blob that fails its checksum")
    return body


def decode(key: SessionKey, stored: StoredEvent, body: bytes) -> Event:
    saved = from_json(body)
    return Event(
        key.id,
        stored.seq,
        stored.type,
        saved["data"],
        saved["time"],
        saved["actor"],
        saved.get("trace"),
        saved.get("request"),
        saved["v"],
    )


def encode_checkpoint(saved: Payload) -> StoredEvent:
    return seal(saved["seq"], CHECKPOINT, to_json(saved))


def decode_checkpoint(stored: StoredEvent | None) -> Payload | None:
    if stored and stored.type == CHECKPOINT and intact(stored):
        return dict(from_json(stored.body))
    return None


def damaged(key: SessionKey, seq: int, how: str) -> Damaged:
    return Damaged(
        f"Event {seq} of session {key.id!r} {how}.",
        "`tenure verify` shows the damage, and `tenure verify --repair` releases the session.",
    )
