"""The watermark: a file beside the store that shows when the store has lost commits.

Each commit of events has a number, which goes into the store with it, and into the watermark after
it. The watermark is never ahead of a sound store, and so need not be flushed for each commit. It is
mapped into memory, so a kill cannot lose it, and writing it does not let go of the GIL.
"""

from __future__ import annotations

import mmap
import struct
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import apsw

from tenure import disk

FLUSH_SECONDS = 5.0
"""A power cut can take from the watermark the commits of at most this long a time."""

_POSITION = struct.Struct("<16sQ")
"""The store's id, and the number of its last commit."""
BUSY_MILLISECONDS = 3000


class _Watermark:
    """The open, memory-mapped watermark file."""

    def __init__(self, store: Path, writer: apsw.Connection) -> None:
        path, (self._id, self.commits) = path_of(store), _position(writer)
        if _read(store) != (self._id, self.commits):
            with disk.replacing(path) as draft:
                draft.write(_POSITION.pack(self._id, self.commits))
        with path.open("r+b") as file:
            self._map = mmap.mmap(file.fileno(), _POSITION.size)
        self._flushed_at = time.monotonic()

    def raise_to(self, commits: int) -> None:
        self._map[:] = _POSITION.pack(self._id, commits)
        if time.monotonic() - self._flushed_at > FLUSH_SECONDS:
            self._flush()

    def close(self) -> None:
        if not self._map.closed:
            self._flush()
            self._map.close()

    def _flush(self) -> None:
        self._flushed_at = time.monotonic()
        with suppress(OSError):  # The commit is durable, and must not be reported as failed.
            self._map.flush()


def reset(store: Path, writer: apsw.Connection) -> _Watermark:
    """Opens the watermark, and sets it to where the store is. Check for a `loss` first."""
    return _Watermark(store, writer)


def path_of(store: Path) -> Path:
    return store.with_suffix(".watermark")


def moved_mark(store: Path) -> Path:
    """The path of the file that marks a store whose unfinished work was imported into another."""
    return store.with_suffix(".moved")


def is_missing(store: Path) -> bool:
    """Whether a store that has had commits is gone or empty."""
    mark = _read(store)
    return bool(not mark or mark[1]) and not (store.is_file() and store.stat().st_size)


def connect(store: Path) -> apsw.Connection:
    """An ordinary connection to a file that exists."""
    connection = apsw.Connection(str(store), apsw.SQLITE_OPEN_READWRITE)
    connection.set_busy_timeout(BUSY_MILLISECONDS)
    return connection


def loss(store: Path, read_only: Callable[..., Any] | None = None) -> str | None:
    """A sentence that says how the store falls short of its watermark, if it does.

    `read_only` is the `run` of a `ReadOnlyFile`, for a caller that must change nothing.
    """
    if not (mark := _read(store)):  # First, since a host may be raising both.
        return f"The file {path_of(store)} is damaged, so the store may have gone back in time."
    id, commits = mark
    if not commits:
        return None
    if is_missing(store):  # Opening an empty file would delete its write-ahead log.
        return f"The store {store} is missing or empty, and has had {commits:,} commits."
    try:
        if read_only:
            found_id, found = read_only(_position)
        else:
            with closing(connect(store)) as connection:
                found_id, found = _position(connection)
    except (apsw.CorruptError, UnicodeDecodeError):
        return f"The store {store} is damaged where it counts its commits."
    if found_id != id:
        return f"The store {store} is not the one that this home last wrote to."
    if found < commits:
        return f"The store {store} has gone back in time, from commit {commits:,} to {found:,}."
    return None


def _read(store: Path) -> tuple[bytes, int] | None:
    """The store id and commit number in the watermark file, or None if it is cut short."""
    try:
        return _POSITION.unpack(path_of(store).read_bytes())
    except FileNotFoundError:
        return b"", 0
    except struct.error:
        return None


def _position(connection: apsw.Connection) -> tuple[bytes, int]:
    """The id and commit number in the store itself. Stored format 1 has neither."""
    if not connection.execute("SELECT count(*) FROM sqlite_schema WHERE name = 'position'").get:
        return b"", 0
    return connection.execute("SELECT id, commits FROM position LIMIT 1").get or (b"", 0)
