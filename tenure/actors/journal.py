"""The journal writer: commits whatever is waiting in one transaction, with no fixed delay."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tenure.actors.wiring import Ports
from tenure.journal.writing import Write, commit
from tenure.kernel.errors import DependencyUnavailable
from tenure.ports.store import StoreDown
from tenure.supervision.actor import Actor
from tenure.supervision.supervisor import backoff

BATCH_MAX = 1024
_WORTH_A_COMMIT = 16
_RESENDS_BEFORE_READ_ONLY = 3


class Journal:
    """The writes that are not committed yet. They outlive any one `JournalWriter`."""

    def __init__(
        self,
        on_settled: Callable[[Write, bool, BaseException | None], None],
        on_change: Callable[[DependencyUnavailable | None], None],
    ) -> None:
        """`on_settled` is told True for a write in the log, and False if its head had moved."""
        self.on_settled, self._on_change = on_settled, on_change
        self.writes: list[Write] = []
        self.sending = 0
        """How many of the first writes are with the store."""
        self.writer: JournalWriter | None = None
        self.down: DependencyUnavailable | None = None
        """Why the store takes no writes, while it does not."""
        self.commits = 0

    def submit(self, write: Write) -> None:
        self.writes.append(write)
        if len(self.writes) == 1 and self.writer:
            self.writer.tell(self.writer.on_idle)

    def report(self, down: DependencyUnavailable | None) -> None:
        changed = (down is None) != (self.down is None)
        self.down = down
        if changed:
            self._on_change(down)


class JournalWriter(Actor):
    def __init__(self, ports: Ports, journal: Journal) -> None:
        super().__init__(ports.scheduler)
        self._ports, self._journal = ports, journal
        self._busy = False
        self._failures = 0
        self._one_by_one = self._last_size = 0

    def on_start(self) -> None:
        journal = self._journal
        journal.writer = self
        # The last incarnation's commit may still be under way.
        for write in journal.writes[: journal.sending]:
            write.maybe_written = True
        self.tell(self.on_idle)

    def on_idle(self) -> None:
        journal, ports = self._journal, self._ports
        if self._busy or not (journal.writes or journal.down):
            return
        batch = journal.writes[: self._batch_size()]
        self._busy, journal.sending = True, len(batch)
        work = partial(commit, ports.store, ports.blobs, batch) if batch else ports.store.probe
        self.offload(ports.writers, work, self._committed)

    def backlog(self) -> int:
        return len(self._journal.writes)

    def detail(self) -> dict[str, Any]:
        down = self._journal.down
        return {"commits": self._journal.commits, "read_only": down.message if down else None}

    def _batch_size(self) -> int:
        """Under load, half of the sessions work while the other half's writes are committed.

        Those in the last commit are likely to be back. If all went in one commit, the store and
        the agents would take turns to wait for each other.
        """
        if self._one_by_one:
            return 1
        half = (len(self._journal.writes) + self._last_size + 1) // 2
        return min(max(half, _WORTH_A_COMMIT), BATCH_MAX)

    def _committed(self, written: list[bool] | None, error: BaseException | None) -> None:
        journal = self._journal
        batch, journal.sending = journal.writes[: journal.sending], 0
        if isinstance(error, DependencyUnavailable):
            return self._hold(batch, error)
        self._busy = False
        if error and len(batch) > 1:
            # One write that the store will not take must not fail its neighbours.
            self._one_by_one = len(batch)
            return None
        if error and not batch:
            raise error
        del journal.writes[: len(batch)]
        self._last_size = len(batch)
        self._one_by_one = max(0, self._one_by_one - 1)
        if not error:
            self._failures = 0
            journal.commits += 1
            journal.report(None)
        for write, ok in zip(batch, written or [False], strict=False):
            journal.on_settled(write, ok, error)
        return None

    def _hold(self, batch: list[Write], error: DependencyUnavailable) -> None:
        """Keeps each write to send again, unless it is sure not to be stored and callers wait."""
        journal = self._journal
        self._failures += 1
        unsure = not isinstance(error, StoreDown) or error.maybe_written
        for write in batch:
            write.maybe_written |= unsure
        if not unsure or self._failures > _RESENDS_BEFORE_READ_ONLY:
            writes, journal.writes = journal.writes, []
            for write in writes:
                if write.for_callers and not write.maybe_written:
                    journal.on_settled(write, False, error)
                else:
                    journal.writes.append(write)
            journal.report(error)
        self.after(backoff(self._failures, 0.01, 1.0, self._ports.randomness), self._try_again)

    def _try_again(self) -> None:
        self._busy = False
