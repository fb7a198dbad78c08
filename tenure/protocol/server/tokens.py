"""Bearer tokens. A host knows only their hashes, from its store or its settings."""

from __future__ import annotations

import json
import secrets
import time
from collections.abc import Iterable, Mapping
from functools import partial
from hashlib import sha256
from typing import Any
from urllib.parse import parse_qsl, urlencode

from tenure.api.end_users import for_end_user
from tenure.bridge import in_worker
from tenure.kernel.errors import CannotStart, InvalidArgument, Unauthenticated
from tenure.ports.runtime import Executor
from tenure.ports.store import StoreDown, TokenStore
from tenure.protocol.grants import Grant
from tenure.values.data import to_data

RECHECK_SECONDS = 2.0
"""How long a revoked token may still be honoured."""

_REMEMBERED_MAX = 100_000
_AS_JSON = ("staff", "allow", "metadata", "budget")


def new_token() -> str:
    return f"tnr_{secrets.token_urlsafe(32)}"


def digest_of(token: str) -> str:
    """The hash that a token is stored as. It is 256 random bits, so a fast hash will do."""
    return sha256(token.encode(errors="replace")).hexdigest()


def entry(digest: str, grant: Grant) -> str:
    """A token's hash and grant as one word, which is how both the store and settings hold it."""
    fields = {
        key: json.dumps(to_data(value, key)) if key in _AS_JSON else value
        for key, value in (vars(grant) | {"allow": list(grant.allow) or None}).items()
        if (value is not None if key in _AS_JSON else value)
    }
    return urlencode({"sha256": digest} | fields)


def read_entry(text: str) -> tuple[str, Grant]:
    pairs = parse_qsl(text, keep_blank_values=True, strict_parsing=True)
    fields: dict[str, Any] = dict(pairs)
    if len(fields) < len(pairs) or len(digest := bytes.fromhex(fields.pop("sha256"))) != 32:
        raise ValueError(text)
    if "expires_at" in fields:
        fields["expires_at"] = float(fields["expires_at"])
    fields["all_tenants"] = {"True": True, "False": False}[fields.get("all_tenants", "False")]
    fields |= {key: json.loads(fields[key]) for key in _AS_JSON if key in fields}
    grant = Grant(fields.pop("tenant"), fields.pop("role"), **fields)
    return digest.hex(), grant.staff_by_default(grant.session is None)


def configured(entries: Iterable[str]) -> dict[str, Grant]:
    found = []
    for number, text in enumerate(entries, 1):
        try:
            found.append(read_entry(text))
        except (ValueError, KeyError, TypeError, InvalidArgument):
            # It is not shown, since it may be a token that was put there by mistake.
            raise CannotStart(
                f"Entry {number} of the setting 'tokens' cannot be read.",
                "Use what `tenure token create --for-settings` prints, and not the token itself.",
            ) from None
    return dict(found)


class Tokens:
    """Finds a token's grant: among those of the settings, or in the store, through a cache."""

    def __init__(self, fixed: Mapping[str, Grant], store: TokenStore, readers: Executor) -> None:
        self._fixed, self._store, self._readers = fixed, store, readers
        self._remembered: dict[str, tuple[float, Grant]] = {}

    def has_seen(self, token: str | None) -> bool:
        digest = digest_of(token or "")
        return digest in self._fixed or digest in self._remembered

    async def grant(self, token: str | None) -> Grant:
        if not token:
            raise Unauthenticated(
                "The request has no token.",
                "Send `Authorization: Bearer TOKEN`, with the token in the home's endpoint.json "
                "or one from `tenure token create`.",
            )
        digest = digest_of(token)
        if grant := self._fixed.get(digest) or await self._stored(digest):
            return grant
        raise Unauthenticated(
            "The token is unknown or revoked.",
            "Make one with `tenure token create`. That in endpoint.json is new at each start.",
        )

    async def _stored(self, digest: str) -> Grant | None:
        """A stored grant. While the store is down none can be revoked, so the cached one stands."""
        now = time.monotonic()
        checked_at, grant = self._remembered.get(digest, (now, None))
        if grant and now - checked_at < RECHECK_SECONDS / 2:
            return grant
        if grant:  # Others go on with this while one asks.
            self._remembered[digest] = now, grant
        try:
            body = await in_worker(self._readers, partial(self._store.token, digest))
        except StoreDown as error:
            if grant:
                return grant
            raise for_end_user(error) from None  # The caller may be anyone.
        if body is None:
            self._remembered.pop(digest, None)
            return None
        if len(self._remembered) >= _REMEMBERED_MAX:
            self._remembered.clear()
        _, grant = read_entry(body.decode())
        self._remembered[digest] = now, grant
        return grant
