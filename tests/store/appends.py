"""Short ways to write down what a store is given."""

from uuid import uuid4

from tenure.kernel.events import SessionKey
from tenure.kernel.views import Summary
from tenure.ports.store import Append, Head, StoredEvent

A, B, C = (SessionKey("acme", id) for id in "abc")
OTHER_TENANTS_A = SessionKey("zenith", "a")

AWKWARD_NAMES = ["\0", "a\0b", "a\0c", "\\u0000", "😀", "'; --", "%_", "../x", "A", " a", "é" * 256]


def event(seq, body=b"{}"):
    return StoredEvent(seq, "test.event", body, seq)


def summary(**changes):
    return Summary("IDLE", "default", 0, 0, 0, 1.5, 2.5, False, False, None, None)._replace(
        **changes
    )


def append(key, after=(0, 0), count=1, epoch=1, **parts):
    """`count` events by the owner of `epoch`, on top of `after`, which is an epoch and a seq."""
    last = after[1]
    parts.setdefault("events", [event(seq) for seq in range(last + 1, last + count + 1)])
    return Append(key, uuid4().hex, Head(*after), Head(epoch, last + count, "host"), **parts)


def write(store, key, **parts):
    """Appends at the head, as its rightful owner would."""
    assert store.append([append(key, store.head(key)[:2], **parts)]) == [True]


def seqs(store, key):
    return [sealed.seq for sealed in store.events(key, 0, 10_000)]
