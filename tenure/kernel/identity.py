"""Digests and ids that are the same on every replay. They are part of the stored format."""

from __future__ import annotations

from hashlib import blake2b
from json import JSONEncoder, encoder

from tenure.kernel.events import Json

_quoted = encoder.encode_basestring_ascii
_canonical = encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, JSONEncoder().default, _quoted, None, ":", ",", True, False, True
)
"""`json.dumps` with sorted keys and no spaces, which would make this anew for each value."""
_EMPTY_HASH = blake2b(digest_size=12)


def digest(value: Json) -> str:
    """A fingerprint of a value that ignores the order of its objects' keys."""
    text = _quoted(value) if type(value) is str else "".join(_canonical(value, 0))
    hash = _EMPTY_HASH.copy()
    hash.update(text.encode())
    return hash.hexdigest()


def call_family(parent: str, kind: str, name: str, identity: Json) -> str:
    """What the occurrences of one call share. A call's id is this, a dot and its occurrence."""
    return digest([parent, kind, name, identity])


def signal_row_id(name: str, id: str) -> str:
    """A signal's id in the table of signals. Two signals with different names may share an id."""
    return digest([name, id])


def action_id(call_id: str) -> str:
    """An effect's idempotency key, in the UUID shape that remote services accept."""
    h = blake2b(call_id.encode(), digest_size=16).hexdigest()
    return f"{h[:8]}-{h[8:12]}-4{h[13:16]}-8{h[17:20]}-{h[20:]}"
