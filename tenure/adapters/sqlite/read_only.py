"""Reads a store's file without creating, locking or changing anything.

An ordinary connection to a file in WAL mode writes even if it only reads: it makes or rewrites the
`-shm` and `-wal` files, and the last one to close moves the log into the database. So a store that
no host holds is read with no locks at all, and each read is checked afterwards against the files'
sizes and times. Once another process has written, reads go through an ordinary connection.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import apsw

from tenure.adapters.home import is_held
from tenure.adapters.sqlite.watermark import connect

T = TypeVar("T")


class ReadOnlyFile:
    """Any thread may use it. Until the store has been set up, it reads as an empty `schema`."""

    def __init__(self, path: Path, schema: Sequence[Path] = ()) -> None:
        self._path, self._schema = path, schema
        self._lock = threading.Lock()
        self._stamps: list[object] | None
        """None once SQLite's own locks keep the reads consistent."""
        self._connect(in_use=is_held(path.parent))

    def run(self, read: Callable[[apsw.Connection], T]) -> T:
        """Calls `read`, and calls it again if another process has written meanwhile."""
        with self._lock:
            while True:
                try:
                    result = read(self._connection)
                except (apsw.Error, UnicodeDecodeError):
                    if not self._is_stale():
                        raise
                else:
                    if not self._is_stale():
                        return result
                self._connection.close()
                self._connect(in_use=True)

    def close(self) -> None:
        with self._lock:
            self._stamps = None
            self._connection.close()

    def _is_stale(self) -> bool:
        return self._stamps is not None and self._stamps != _stamps(self._path)

    def _connect(self, *, in_use: bool) -> None:
        path = self._path
        self._stamps = _stamps(path)
        if path.exists() and path.stat().st_size:
            self._connection = connect(path) if in_use else _connect_unlocked(path)
            if _is_set_up(self._connection):
                self._stamps = None if in_use else self._stamps
                return
            self._connection.close()
        self._connection = apsw.Connection(":memory:")
        for step in self._schema:
            self._connection.execute(step.read_text("utf-8"))


def _stamps(path: Path) -> list[object]:
    stamps: list[object] = []
    for suffix in "", "-wal", "-shm":
        with suppress(FileNotFoundError):
            found = Path(f"{path.resolve()}{suffix}").stat()
            stamps.append((suffix, found.st_ino, found.st_size, found.st_mtime_ns))
    return stamps


def _is_set_up(connection: apsw.Connection) -> bool:
    """Damage is left for the first read to report."""
    with suppress(apsw.CorruptError, apsw.NotADBError):
        return bool(connection.pragma("user_version"))
    return True


def _connect_unlocked(path: Path) -> apsw.Connection:
    uri, flags = path.resolve().as_uri(), apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
    if not Path(f"{path.resolve()}-wal").exists():
        return apsw.Connection(f"{uri}?immutable=1", flags)
    # A crash has left commits in the log, which `immutable` would ignore. In exclusive mode SQLite
    # indexes the log in its own memory, and not in the `-shm` file.
    connection = apsw.Connection(uri, flags, _UNLOCKED.name)
    connection.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)
    connection.pragma("locking_mode", "exclusive")
    return connection


class _UnlockedFiles(apsw.VFS):
    """SQLite's own `unix-none` will not do: closing its file drops this process's other locks."""

    name = "tenure-unlocked"

    def xOpen(self, name: Any, flags: list[int]) -> apsw.VFSFile:
        return _UnlockedFile("", name, flags)


class _UnlockedFile(apsw.VFSFile):
    def xLock(self, level: int) -> None:
        pass


_UNLOCKED = _UnlockedFiles(_UnlockedFiles.name, base="")
