"""Keeps a limit's `per_minute` across restarts, without a commit for each call.

Before the coordinator grants, it stores a *note*: the calls of the last minute, and a number of
calls that may yet begin. A host that becomes the coordinator counts them all as begun.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from math import ceil, inf
from typing import Any

from tenure import logs
from tenure.ports.runtime import Clock, Executor, Scheduler
from tenure.ports.store import HostRecords

MINUTE = 60.0

_NOTES_PER_QUOTA = 10
_GRANT_SECONDS = 20.0
"""How long a note allows grants."""
_START_SECONDS = 5.0
"""How much longer it covers their starts, so that the next note can be stored in time."""
_RETRY_SECONDS = 1.0


class RateNotes:
    """One host's reads and writes of the notes. It is used on the scheduler."""

    def __init__(
        self, store: HostRecords, workers: Executor, scheduler: Scheduler, clock: Clock, host: str
    ) -> None:
        self._store, self._workers, self._scheduler = store, workers, scheduler
        self._clock, self._host = clock, host
        self.closed = False

    def read(self, limit: str, then: Callable[[list[list[float]]], None]) -> None:
        """Gives, for each host's note, how many seconds ago each of its calls began."""

        def found(bodies: list[bytes]) -> None:
            now, notes = self._clock.now(), map(json.loads, bodies)
            then([[max(0.0, now - at) for at, n in note for _ in range(n)] for note in notes])

        self._run(partial(self._store.rate_notes, limit), found)

    def write(self, limit: str, ages: Iterable[float], more: int, then: Callable[[], None]) -> None:
        """Times are rounded up to a tenth of a second, so that a note is small."""
        now = self._clock.now()
        calls = Counter(ceil((now - age) * 10) / 10 for age in ages)
        calls[last := now + _GRANT_SECONDS + _START_SECONDS] += more
        note = limit, self._host, json.dumps(list(calls.items())).encode(), now, last - now + MINUTE
        self._run(partial(self._store.set_rate_note, *note), lambda _: then())

    def _run(self, work: Callable[[], object], then: Callable[[Any], None]) -> None:
        def done(value: Any, error: BaseException | None) -> None:
            if error is None:
                self._scheduler.soon(then, value)
            elif not self.closed:
                logs.warning("limit.note.failed", cause=str(error))
                self._scheduler.later(_RETRY_SECONDS, self._run, work, then)

        if not self.closed:
            self._workers.submit(work, done)


class Allowance:
    """The grants that a coordinator's stored note allows. Each term in office has its own."""

    def __init__(
        self,
        limit: str,
        notes: RateNotes,
        now: Callable[[], float],
        learn: Callable[[list[float]], None],
        renewed: Callable[[], None],
    ) -> None:
        self._limit, self._notes, self._now = limit, notes, now
        self._learn, self._renewed = learn, renewed
        self.left, self.until = 0, -inf
        self._has_read = self._busy = False

    @property
    def is_open(self) -> bool:
        return self.left > 0 and self._now() < self.until

    def renew(self, starts: Iterable[float], unstarted: int, per_minute: int) -> None:
        """Stores a new note. The first call only reads those of the earlier coordinators."""
        if self._busy:
            return None
        now, more = self._now(), ceil(per_minute / _NOTES_PER_QUOTA)
        self._busy, self.left = True, 0

        def read(notes: list[list[float]]) -> None:
            for ages in notes:
                self._learn(ages)
            self._has_read, self._busy = True, False
            self._renewed()

        def written() -> None:
            self.left, self.until, self._busy = more, now + _GRANT_SECONDS, False
            self._renewed()

        if not self._has_read:
            return self._notes.read(self._limit, read)
        return self._notes.write(
            self._limit, (now - at for at in starts), unstarted + more, written
        )
