"""The journal writer: commits whatever is waiting in one transaction, with no fixed delay."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from tenure.actors.wiring import Ports
from tenure.journal.writing import Write, commit
from tenure.kernel.errors import DependencyUnavailable
from tenure.ports.store import StoreDown
from tenure.supervision.actor import Actor
from tenure.supervision.address import Address, Request
from tenure.supervision.supervisor import backoff

BATCH_MAX = 1024
_RESENDS_BEFORE_READ_ONLY = 3


class JournalAddress(Address[Write]):
    """A write is answered True once it is committed, or False if its session's head had moved."""

    def __init__(self, on_change: Callable[[DependencyUnavailable | None], None]) -> None:
        super().__init__()
        self.down: DependencyUnavailable | None = None
        """Why the store takes no writes, while it does not."""
        self.commits = 0
        self._on_change = on_change

    def report(self, down: DependencyUnavailable | None) -> None:
        changed = (down is None) != (self.down is None)
        self.down = down
        if changed:
            self._on_change(down)


class JournalWriter(Actor):
    def __init__(self, ports: Ports, address: JournalAddress) -> None:
        super().__init__(ports.scheduler)
        self._ports, self._address = ports, address
        self._waiting: deque[Request[Write]] = deque()
        self._busy = False
        self._failures = 0
        self._one_by_one = 0

    def on_start(self) -> None:
        self._address.bind(self)
        self.tell(self.on_idle)

    def on_receive(self, request: Request[Write]) -> None:
        # The last incarnation may have had it in a commit that is still under way.
        request.message.maybe_written |= request.taken
        self._waiting.append(request)

    def on_idle(self) -> None:
        if self._busy or not (self._waiting or self._address.down):
            return
        size = min(len(self._waiting), 1 if self._one_by_one else BATCH_MAX)
        batch = [self._waiting.popleft() for _ in range(size)]
        for request in batch:
            request.taken = True
        store, writes = self._ports.store, [request.message for request in batch]
        work = partial(commit, store, self._ports.blobs, writes) if batch else store.probe
        self._busy = True
        self.offload(self._ports.writers, work, partial(self._committed, batch))

    def backlog(self) -> int:
        return len(self._address.unanswered)

    def detail(self) -> dict[str, Any]:
        down = self._address.down
        return {"commits": self._address.commits, "read_only": down.message if down else None}

    def _committed(
        self, batch: list[Request[Write]], written: list[bool] | None, error: BaseException | None
    ) -> None:
        if isinstance(error, DependencyUnavailable):
            return self._hold(batch, error)
        self._busy = False
        if error and len(batch) > 1:
            # One write that the store will not take must not fail its neighbours.
            self._one_by_one = len(batch)
            return self._waiting.extendleft(reversed(batch))
        if error and not batch:
            raise error
        self._one_by_one = max(0, self._one_by_one - 1)
        if not error:
            self._failures = 0
            self._address.commits += 1
            self._address.report(None)
        for index, request in enumerate(batch):
            request.answer(written and written[index], error)
        return None

    def _hold(self, batch: list[Request[Write]], error: DependencyUnavailable) -> None:
        """Keeps each write to send again, unless it is sure not to be stored and callers wait."""
        self._failures += 1
        unsure = not isinstance(error, StoreDown) or error.maybe_written
        for request in batch:
            request.message.maybe_written |= unsure
        self._waiting.extendleft(reversed(batch))
        if not unsure or self._failures > _RESENDS_BEFORE_READ_ONLY:
            for request in self._waiting:
                if request.message.for_callers and not request.message.maybe_written:
                    request.answer(error=error)
            self._waiting = deque(request for request in self._waiting if request.open)
            self._address.report(error)
        self.after(backoff(self._failures, 0.01, 1.0, self._ports.randomness), self._try_again)

    def _try_again(self) -> None:
        self._busy = False
