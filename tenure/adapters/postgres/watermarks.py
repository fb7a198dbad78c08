"""Notices a database that lacks commits which it has acknowledged, as after a failover.

Each commit raises a watermark, which is a row of this process's own, and goes ahead only if the
database still has every watermark that it has acknowledged. Commits may overlap, so there are
several. The write also makes a resent commit, which stores nothing else, wait for the standby.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from queue import LifoQueue
from typing import Any
from uuid import uuid4

from tenure import logs
from tenure.adapters.postgres.arrays import BIGINT, TEXT, USERS_TEXT, columns
from tenure.adapters.postgres.database import Database
from tenure.kernel.events import SessionKey
from tenure.ports.store import Append

_MARKS = 8
_SESSIONS_REMEMBERED = 10_000
_TRUSTED_SECONDS = 7 * 24 * 3600
"""Well within the 30 days after which a watermark that has not been written is deleted."""


@dataclass(slots=True)
class _Mark:
    """One watermark. It counts commits and events, so a shortfall exceeds what any log lost."""

    id: str = field(default_factory=lambda: uuid4().hex)
    sent: int = 0
    acknowledged: int = 0
    acknowledged_at: float = 0.0
    recent: deque[tuple[int, SessionKey]] = field(
        default_factory=lambda: deque(maxlen=_SESSIONS_REMEMBERED)
    )
    """The sessions that it was last raised for, each with the count that it then reached."""


class Watermarks:
    """This process's watermarks. Each commit under way borrows one."""

    def __init__(self, database: Database) -> None:
        self._db = database
        self._marks = [_Mark() for _ in range(_MARKS)]
        self._free = LifoQueue[_Mark]()
        for mark in self._marks:
            self._free.put(mark)
        self._lock, self._truncating = threading.Lock(), threading.Lock()

    def commit(self, appends: Sequence[Append], send: Callable[..., list[Any]]) -> list[bool]:
        """Sends a commit with the watermarks, and truncates logs if the database is behind them.

        `send` takes the arguments of `tenure.begin_commit`, and gives no row if that refuses. A
        commit with no appends counts too: a copy that lacks it may lack other hosts' commits.
        """
        mark = self._free.get()
        try:
            mark.sent += 1 + sum(len(append.events) for append in appends)
            while not (rows := send(mark.id, mark.sent, *_columns(self._expected()))):
                self._truncate()
            with self._lock:
                mark.acknowledged, mark.acknowledged_at = mark.sent, time.time()
                mark.recent.extend(zip(repeat(mark.sent), (each.key for each in appends)))
        finally:
            self._free.put(mark)
        return list(rows[0][0])

    def _expected(self) -> dict[str, int]:
        since = time.time() - _TRUSTED_SECONDS
        return {mark.id: mark.acknowledged for mark in self._marks if mark.acknowledged_at > since}

    def _truncate(self) -> None:
        """Gives a torn tail to each session that is unfinished, or is known to have lost events.

        That fences its owner, on any host, and whoever loads it next records the truncation.
        """
        with self._truncating:
            expected = self._expected()
            found = dict(self._db.run("watermarks", TEXT(list(expected))))
            lost = sum(max(0, count - found.get(id, 0)) for id, count in expected.items())
            if not lost:
                return
            with self._lock:
                keys = {
                    key
                    for mark in self._marks
                    for count, key in mark.recent
                    if mark.id in expected and count > found.get(mark.id, 0)
                }
            known = columns(list(keys), USERS_TEXT, USERS_TEXT)
            [(sessions,)] = self._db.run("truncate", *_columns(expected), lost, *known)
            logs.error("store.commits_lost", sessions_truncated=sessions)


def _columns(counts: dict[str, int]) -> tuple[bytes, bytes]:
    return TEXT(list(counts)), BIGINT(list(counts.values()))
