"""Keeps a host's search index current, from its first search on."""

from __future__ import annotations

from functools import partial

from tenure import logs
from tenure.actors.ingress import Ingress
from tenure.actors.wiring import Ports
from tenure.bridge import in_worker
from tenure.journal.search.indexing import index_some
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import SessionKey
from tenure.ports.store import AFTER_ALL_IDS, FIRST_KEY

CATCH_UP_TIMEOUT = 20.0
"""How long a search waits for the index before it is refused."""
_PAUSE_SECONDS = 2.0


class Indexer:
    """Works off the index's backlog: in the background, and before each search.

    A host on which no one searches indexes nothing.
    """

    def __init__(self, ports: Ports, ingress: Ingress) -> None:
        self._ports, self._ingress = ports, ingress
        self._worker = ports.indexer or ports.readers
        self._index_some = partial(index_some, ports.store, ports.blobs)
        self._is_failing = False
        ports.scheduler.later(_PAUSE_SECONDS, self._sweep, FIRST_KEY)

    async def catch_up(self, tenant: str, prefix: str) -> None:
        """Returns once the index has all that those sessions had committed when it was called."""
        now = self._ports.scheduler.monotonic
        start, end = SessionKey(tenant, prefix), SessionKey(tenant, prefix + AFTER_ALL_IDS)
        give_up = now() + CATCH_UP_TIMEOUT
        while rest := await in_worker(self._worker, partial(self._index_some, start, end)):
            if now() > give_up:
                raise DependencyUnavailable(
                    "The search index is still being built.",
                    "Try again soon: a running host goes on with it. On a stopped home, run "
                    "`tenure rebuild`.",
                )
            start = rest

    def _sweep(self, start: SessionKey) -> None:
        if not self._ingress.stopped:
            self._worker.submit(partial(self._index_some, start, None), self._swept)

    def _swept(self, rest: SessionKey | None, error: BaseException | None) -> None:
        if self._ingress.stopped:
            return
        if error and not self._is_failing:  # Its message may name a session.
            logs.warning("indexing.failed", reason=type(error).__name__)
        self._is_failing = error is not None
        self._ports.scheduler.later(0 if rest else _PAUSE_SECONDS, self._sweep, rest or FIRST_KEY)
