"""Finds the sessions with unfinished work and wakes them, a page at a time.

Each session then recovers itself as it loads. Waking one twice is harmless, so this actor keeps
nothing that matters and can be killed at any point.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tenure.actors.wiring import Notice
from tenure.kernel.events import SessionKey
from tenure.ports.runtime import Cancellable, Done, Executor, Scheduler
from tenure.ports.store import FIRST_KEY, WorkIndex
from tenure.supervision.actor import Actor
from tenure.supervision.address import Address

PAGE = 256
_PAGE_TIMEOUT_SECONDS = 2.0
_RETRY_SECONDS = 0.25


class Recovery(Actor):
    """Scans the store as it starts, and again at each notice about the hosts.

    A held turn waits for a new version of the app, so a mere `RESCAN` leaves this host's asleep.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        readers: Executor,
        index: WorkIndex,
        address: Address[None],
        host: str,
        wake: Callable[[SessionKey, Done], None],
        on_scanned: Callable[[int], None],
    ) -> None:
        super().__init__(scheduler)
        self._index, self._host, self._wake, self._on_scanned = index, host, wake, on_scanned
        self._address, self._readers = address, readers
        self._scanning = self._again = False
        self._paused_too = self._paused_due = True
        """Whether this scan, and the next, wake the paused sessions that this host owns."""
        self._woken = 0
        self._page: Cancellable | None = None

    def on_start(self) -> None:
        self._address.bind(self)
        self._scan()

    def on_receive(self, message: Notice) -> None:
        self._paused_due |= message is not Notice.RESCAN
        self._scan()

    def _scan(self) -> None:
        self._again = self._scanning
        if not self._scanning:
            self._scanning, self._woken = True, 0
            self._paused_too, self._paused_due = self._paused_due, False
            self._read(FIRST_KEY)

    def detail(self) -> dict[str, Any]:
        return {"scanning": self._scanning, "sessions": self._woken}

    def _read(self, after: SessionKey) -> None:
        read = partial(self._index.unfinished, self._host, after, PAGE, self._paused_too)
        self.offload(self._readers, read, partial(self._found, after))

    def _found(
        self, after: SessionKey, keys: list[SessionKey], error: BaseException | None
    ) -> None:
        if error:
            self.after(_RETRY_SECONDS, partial(self._read, after))
        elif keys:
            self._wake_page(keys)
        else:
            self._scanning = False
            self._on_scanned(self._woken)
            if self._again:
                self._scan()

    def _wake_page(self, keys: list[SessionKey]) -> None:
        """Goes on when all have recovered, or when none has for a while: one may be stuck."""
        unanswered = len(keys)

        def go_on(left: int) -> None:
            if self._page is not page:
                return
            if unanswered and unanswered < left:
                self.after(_PAGE_TIMEOUT_SECONDS, partial(go_on, unanswered))
            else:
                page.cancel()
                self._page = None
                self._read(keys[-1])

        def woken(_: object, error: BaseException | None) -> None:
            nonlocal unanswered
            unanswered -= 1
            if not unanswered:
                go_on(0)

        page = self._page = self.after(_PAGE_TIMEOUT_SECONDS, partial(go_on, unanswered))
        self._woken += len(keys)
        for key in keys:
            self._wake(key, self.as_message(woken))
