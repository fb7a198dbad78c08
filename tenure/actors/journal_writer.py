"""The journal writer: commits whatever is waiting in one transaction, with no fixed delay.

A write that would hold the others up is committed alone, beside them. That is safe because a
session has one write at a time, and no session's write depends on another's.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import count
from random import Random
from typing import Any

from tenure import logs
from tenure.actors.hub import Hub
from tenure.actors.registry import Registry
from tenure.journal.writing import Write, commit, commit_small
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import SessionKey
from tenure.ports.blobs import Blobs
from tenure.ports.runtime import Executor, Scheduler
from tenure.ports.store import EventLog, StoreDown
from tenure.supervision.actor import Actor
from tenure.supervision.supervisor import backoff

BATCH_MAX = 1024
COMMITS_MAX = 4
"""How many may be under way at once. Writes that go alone leave one of them to the group."""
_SMALLEST_SPLIT = 16
_RESENDS_BEFORE_READ_ONLY = 3
_SLOW_SECONDS = 1.0
"""After this long, the next group commit no longer waits for the last."""
_STALLED_SECONDS = 5.0
"""How long a session's callers wait while the store turns down its write alone."""


class Journal:
    """The writer's address: the writes that are not committed yet, at most one for each session.

    They outlive any one `JournalWriter`, and the actors that made them too. So what is committed
    is published from here, whether or not its actor lives to hear of it.
    """

    def __init__(
        self,
        host: str,
        hub: Hub,
        registry: Registry,
        on_change: Callable[[DependencyUnavailable | None], None],
    ) -> None:
        """`on_change` is told when the store stops taking writes, and with None when it resumes."""
        self._hub, self._registry, self._on_change = hub, registry, on_change
        self._host, self._numbers = host, count(1)
        self.writes: dict[SessionKey, Write] = {}
        self._successors: dict[SessionKey, Callable[[], None]] = {}
        self.sending: dict[int, list[Write]] = {}
        """The batches that are with the store, by their `id`."""
        self._writer: Actor | None = None
        self.down: DependencyUnavailable | None = None
        """Why the store takes no writes, while it does not."""
        self.commits = 0

    def bind(self, writer: Actor) -> None:
        """Each incarnation of the writer calls this as it starts."""
        self._writer = writer

    def submit(self, write: Write) -> None:
        """Gives a write its batch id, and keeps it until its `then` can be told how it ended."""
        write.batch = f"{self._host}.{next(self._numbers)}"
        self.writes[write.key] = write
        if self._writer:
            self._writer.deliver(write)

    def after_write(self, key: SessionKey, then: Callable[[], None]) -> bool:
        """Says whether the session has a write under way, and if so calls `then` after it."""
        if key in self.writes:
            self._successors[key] = then
        return key in self.writes

    def settle(self, write: Write, written: bool, error: BaseException | None) -> None:
        """Ends a write: publishes its events if they are stored, and tells its session."""
        key = write.key
        del self.writes[key]
        if write.clear or not written:
            self._hub.report_gap(key, cleared=written)
        if written:
            self._hub.publish(key, write.events, write.weight)
        if write.then:
            write.then(write, written, error)
        if self._successors and key in self._successors:
            self._successors.pop(key)()

    def stall(self, key: SessionKey, why: DependencyUnavailable) -> None:
        """Refuses the callers of one session, whose write is kept but does not get through."""
        if address := self._registry.address(key):
            address.refuse_callers(why)

    def report(self, down: DependencyUnavailable | None) -> None:
        """Notes whether the store takes writes. As it stops, all waiting callers are refused."""
        was_down, self.down = self.down, down
        if down and not was_down:
            logs.warning("store.read_only", reason=down.message)
            for address in self._registry.addresses():
                address.refuse_callers(down)
            self._on_change(down)
        elif was_down and not down:
            logs.info("store.writable")
            self._on_change(None)


class JournalWriter(Actor):
    """Sends a `Journal`'s writes to the store, and sends them again while that is down."""

    def __init__(
        self,
        scheduler: Scheduler,
        writers: Executor,
        store: EventLog,
        blobs: Blobs,
        randomness: Random,
        journal: Journal,
    ) -> None:
        super().__init__(scheduler)
        self._store, self._blobs, self._writers = store, blobs, writers
        self._randomness, self._journal = randomness, journal
        self._queue: list[Write] = []
        self._group: list[Write] | None = None
        """The group commit that the next one waits for, until `_slow_at`."""
        self._slow_at = 0.0
        self._alone: deque[Write] = deque()
        self._paused = self._watching = False
        """It is backing off from a store that is down, or has a timer set for `_slow_at`."""
        self._failures = self._last_size = 0

    def on_start(self) -> None:
        journal = self._journal
        journal.bind(self)
        # The last incarnation's commits may still be under way.
        while journal.sending:
            for write in journal.sending.popitem()[1]:
                write.maybe_written = True
        self._queue = list(journal.writes.values())
        self.wake()

    def deliver(self, write: Write) -> None:
        self._queue.append(write)
        if len(self._queue) == 1:
            self.wake()

    def on_idle(self) -> None:
        sending = self._journal.sending
        if (self._queue or (self._journal.down and not sending)) and not self._paused:
            if self._group is not None:
                if not self._watching:
                    self._watch_group()
            elif len(sending) < COMMITS_MAX:
                self._send_group()
        while self._alone and len(sending) - (self._group is not None) < COMMITS_MAX - 1:
            alone = [self._alone.popleft()]
            self._send(alone, partial(commit, self._store, self._blobs), self._committed_alone)

    def backlog(self) -> int:
        return len(self._journal.writes)

    def detail(self) -> dict[str, Any]:
        down = self._journal.down
        return {"commits": self._journal.commits, "read_only": down.message if down else None}

    def _send(
        self, batch: list[Write], how: Callable[..., object], then: Callable[..., None]
    ) -> None:
        """Commits a batch on a thread. An empty one is a probe of a store that is down."""

        def done(written: object, error: BaseException | None) -> None:
            del self._journal.sending[id(batch)]
            if isinstance(error, DependencyUnavailable) and _is_unsure(error):
                for write in batch:
                    write.maybe_written = True
            then(batch, written, error)

        self._journal.sending[id(batch)] = batch
        self.offload(self._writers, partial(how, batch) if batch else self._store.probe, done)

    def _give_up(self, write: Write, error: DependencyUnavailable) -> bool:
        """Fails a write, and returns True, if callers wait for it and it is surely not stored."""
        if given_up := write.for_callers and not write.maybe_written:
            self._journal.settle(write, False, error)
        return given_up

    # ---- Group commits ----

    def _send_group(self) -> None:
        """Commits the waiting writes, or under load those of about half of the busy sessions.

        The last commit's sessions count as busy, since they are likely to be back. If all went in
        one commit, the store and the agents would take turns to wait for each other.
        """
        half = (len(self._queue) + self._last_size + 1) // 2
        size = min(max(half, _SMALLEST_SPLIT), BATCH_MAX)
        self._group, self._queue = self._queue[:size], self._queue[size:]
        self._slow_at = self.scheduler.monotonic() + _SLOW_SECONDS
        self._send(self._group, partial(commit_small, self._store), self._committed_group)

    def _watch_group(self) -> None:
        def look(slow_at: float) -> None:
            self._watching = False
            if self._slow_at == slow_at:
                self._group = None

        self._watching = True
        self.after(self._slow_at - self.scheduler.monotonic(), partial(look, self._slow_at))

    def _committed_group(
        self, batch: list[Write], written: list[bool | None] | None, error: BaseException | None
    ) -> None:
        journal = self._journal
        if self._group is batch:
            self._group = None
        if isinstance(error, DependencyUnavailable) and not (batch and _is_busy(error)):
            return self._hold(batch, error)
        if error and not batch:
            raise error
        if error:  # One write that the store will not take must not fail its neighbours.
            return self._alone.extend(batch)
        self._last_size = len(batch)
        if not written or written.count(None) < len(written):
            self._store_took_it()
        for write, ok in zip(batch, written or (), strict=True):
            if ok is None:
                self._alone.append(write)
            else:
                journal.settle(write, ok, None)
        return None

    def _store_took_it(self) -> None:
        self._failures = 0
        self._journal.commits += 1
        self._journal.report(None)

    def _hold(self, batch: list[Write], error: DependencyUnavailable) -> None:
        self._failures += 1
        self._queue[:0] = batch
        if not _is_unsure(error) or self._failures > _RESENDS_BEFORE_READ_ONLY:
            waiting, self._queue = self._queue, []
            kept = [write for write in waiting if not self._give_up(write, error)]
            self._queue[:0] = kept
            self._journal.report(error)
        self._paused = True
        self.after(backoff(self._failures, 0.01, 1.0, self._randomness), self._try_again)

    def _try_again(self) -> None:
        self._paused = False

    # ---- Writes that go alone ----

    def _committed_alone(
        self, batch: list[Write], written: list[bool] | None, error: BaseException | None
    ) -> None:
        [write] = batch
        if isinstance(error, DependencyUnavailable):
            return self._hold_alone(write, error)
        if not error:
            self._store_took_it()
        return self._journal.settle(write, written == [True], error)

    def _hold_alone(self, write: Write, error: DependencyUnavailable) -> None:
        """Tries a write again later. The fault may be its own, so the others go on meanwhile."""
        now = self.scheduler.monotonic()
        if not write.failures:
            write.stalled_at = now + _STALLED_SECONDS
            logs.warning(
                "session.write_held",
                tenant=write.key.tenant,
                session=write.key.id,
                reason=error.message,
            )
        write.failures += 1
        if now >= write.stalled_at or not (_is_busy(error) or _is_unsure(error)):
            if self._give_up(write, error):
                return
            self._journal.stall(write.key, error)
        delay = backoff(write.failures, 0.01, 2.0, self._randomness)
        self.after(delay, partial(self._alone.append, write))


def _is_busy(error: DependencyUnavailable) -> bool:
    return isinstance(error, StoreDown) and error.busy


def _is_unsure(error: DependencyUnavailable) -> bool:
    return not isinstance(error, StoreDown) or error.maybe_written
