"""Sessions' keys as bytes, which hold any text and sort by code point."""

from __future__ import annotations

from tenure.kernel.events import SessionKey
from tenure.ports.store import require_tenant


def encode_key(key: tuple[str, str]) -> tuple[bytes, bytes]:
    require_tenant(key[0])
    return encode_cursor(key)


def encode_cursor(key: tuple[str, str]) -> tuple[bytes, bytes]:
    return key[0].encode(), key[1].encode()


def decode_key(tenant: bytes, id: bytes) -> SessionKey:
    return SessionKey(tenant.decode(), id.decode())
