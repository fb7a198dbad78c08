"""Removes what deleted sessions leave behind: blobs, uploads, tokens, pins, ids and old pages.

A deleted session's head bears its id until all else is gone. So those heads are the list of what
remains to be done, which survives a crash.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from tenure import logs
from tenure.actors.ingress import Ingress
from tenure.actors.registry import ignore
from tenure.adapters.home import remove_copies
from tenure.bridge import in_worker
from tenure.journal.writing import erase_blobs
from tenure.kernel.events import SessionKey
from tenure.ports.blobs import Blobs
from tenure.ports.runtime import Clock, Executor, Scheduler
from tenure.ports.store import ErasableStore, TokenStore

if TYPE_CHECKING:
    from tenure.protocol.grants import Grant

PAGE = 256
SCRUB_TIMEOUT = 1.0
"""How long a deletion or a start waits for SQLite's readers before erasure is called pending."""
RETRY_SECONDS = 5.0

_POLL_SECONDS = 0.03
_FIRST_EXPIRY_SECONDS, _EXPIRY_SECONDS = 60.0, 3600.0


@dataclass
class Eraser:
    """Erases deleted sessions, and tries again in the background while any erasure is pending."""

    store: ErasableStore
    blobs: Blobs
    home: Path
    scheduler: Scheduler
    worker: Executor
    """It must be a single thread."""
    ingress: Ingress
    _swept: bool = False
    """No deleted session has its id in the store, except those whose deletion is under way."""
    _pending: bool = False
    _retrying: bool = False

    async def erase(self, keys: list[SessionKey]) -> bool:
        """True if no erasure is left pending. The first call also finishes earlier hosts' work."""
        return await in_worker(self.worker, partial(self._erase, keys))

    async def erase_tenant(self, tenant: str) -> None:
        """Removes a tenant's tokens and uploads, and the data that extensions have kept for it."""
        await in_worker(self.worker, partial(self._erase_tenant, tenant))

    def expire_uploads(self, clock: Clock, after: float = _FIRST_EXPIRY_SECONDS) -> None:
        """Removes the uploads that have expired, soon after the start and then every hour."""

        def expire() -> None:
            from tenure.api import uploads

            self.expire_uploads(clock, _EXPIRY_SECONDS)
            uploads.discard_expired(self.blobs, clock.now())

        self.scheduler.later(after, self.worker.submit, expire, ignore)

    def _erase_tenant(self, tenant: str) -> None:
        from tenure.api import uploads
        from tenure.extensions.sandbox.data import erase_data

        _revoke_tokens(self.store, lambda grant: grant.tenant == tenant and not grant.all_tenants)
        uploads.discard_tenant(self.blobs, tenant)
        erase_data(self.home, tenant)

    def _erase(self, keys: list[SessionKey]) -> bool:
        try:
            done = self._try(keys, 0 if self._pending else SCRUB_TIMEOUT)
            reason = "Another program is reading the store."
        except Exception as error:
            done, reason = False, type(error).__name__  # Its message may name a session.
        if done == self._pending and not self.ingress.stopped:
            if done:
                logs.info("erasure.finished")
            else:
                logs.warning("erasure.pending", reason=reason)
        self._pending = not done
        if not (done or self._retrying or self.ingress.stopped):
            self._retrying = True
            self.scheduler.later(RETRY_SECONDS, self.worker.submit, self._retry, ignore)
        return done

    def _retry(self) -> None:
        self._retrying = False
        self._erase([])

    def _try(self, keys: list[SessionKey], timeout: float) -> bool:
        store, blobs = self.store, self.blobs
        swept, self._swept = self._swept, False
        erase(store, blobs, self.home, keys)
        if not swept:
            erase_all(store, blobs, self.home)
        self._swept = True
        give_up = time.monotonic() + timeout
        while not (scrubbed := store.scrub()) and time.monotonic() < give_up:
            time.sleep(_POLL_SECONDS)
        return remove_copies(self.home) and scrubbed


def erase_all(store: ErasableStore, blobs: Blobs, home: Path) -> None:
    """Erases every deleted session whose id is still in the store."""
    while keys := store.deleted(PAGE):
        erase(store, blobs, home, keys)


def erase(store: ErasableStore, blobs: Blobs, home: Path, keys: Collection[SessionKey]) -> None:
    """Erases these deleted sessions. One whose id is in use again loses only its old blobs."""
    for key in keys:
        erase_blobs(store, blobs, key)
    absent = {key: head for key in keys if not (head := store.head(key)).last_seq}
    for key in absent:  # An id may have uploads though it never had a session.
        from tenure.api import uploads

        uploads.discard(blobs, key)
    if gone := {key for key, head in absent.items() if head.epoch > 0}:
        ids = {key.id for key in gone}
        _revoke_tokens(store, lambda grant: (grant.tenant, grant.session) in gone, ids)
        _drop_pins(home, gone)
        store.anonymize(list(gone))


def _revoke_tokens(
    store: TokenStore, unwanted: Callable[[Grant], bool], sessions: Iterable[str] = ()
) -> None:
    """Removes unwanted tokens. With `sessions` it parses only theirs, as there may be many."""
    fields = {urlencode({"session": id}).encode() for id in sessions}
    for digest, body in store.tokens():
        if not fields or not fields.isdisjoint(body.split(b"&")):
            from tenure.protocol.server.tokens import read_entry

            if unwanted(read_entry(body.decode())[1]):
                store.set_token(digest, None)


def _drop_pins(home: Path, gone: set[SessionKey]) -> None:
    """Deletes the files, named for a session, by which its tool calls pin an extension."""
    if any(home.glob("extensions/pins/*")):
        from tenure.extensions.install.collect import pinning_sessions

        for pin, key in pinning_sessions(home).items():
            if key in gone:
                pin.unlink(missing_ok=True)
