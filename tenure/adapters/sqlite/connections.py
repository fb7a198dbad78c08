"""One writing connection and a few reading ones, set up so that a commit survives a power cut."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import apsw

from tenure.adapters.sqlite import watermark
from tenure.adapters.sqlite.watermark import BUSY_MILLISECONDS
from tenure.kernel.errors import CannotStart, Damaged
from tenure.ports.store import StoreDown

if TYPE_CHECKING:
    from tenure.adapters.sqlite.read_only import ReadOnlyFile

STEPS = sorted(Path(__file__).with_name("migrations").glob("*.sql"))
"""A fresh schema is made by the same steps that migrate an old one."""
COMMITS = Path(__file__).with_name("commits.sql")
_LOG_PAGES = 4096
"""How long the write-ahead log gets before it is moved into the database: 16 MiB.

A busy session rewrites the same pages with each commit, and each move copies them only once. With
SQLite's default of 1,000 pages, moving takes an eighth of the time under load.
"""
_TRUNCATE_MILLISECONDS = 20
"""How long commits may be held up while a checkpoint waits for readers."""

_AFTER_A_LOSS = (
    "Put its latest files back, with the one that ends in -wal. If they are gone, run `tenure "
    "verify --repair` to go on from what is left: unfinished effects then need confirmation."
)
_AFTER_A_MOVE = (
    "Use that one, where its unfinished turns go on. To use this one all the same, run `tenure "
    "verify --repair`: unfinished effects then need confirmation."
)

_UNAVAILABLE = (
    apsw.BusyError,
    apsw.CantOpenError,
    apsw.ConnectionClosedError,
    apsw.FullError,
    apsw.IOError,
    apsw.LockedError,
    apsw.NoMemError,
    apsw.PermissionsError,
    apsw.ProtocolError,
    apsw.ReadOnlyError,
)
_FAILED_BEFORE_COMMIT = (apsw.SQLITE_IOERR_WRITE, apsw.SQLITE_IOERR_READ)


class Connections:
    """The open SQLite file. Opening checks it against its watermark, and may migrate it."""

    def __init__(self, path: Path, *, migrate: bool, read_only: bool = False) -> None:
        """With `read_only`, no file is made or changed, and every write fails."""
        self.path = path
        self._write_lock = threading.Lock()
        self._readers: list[apsw.Connection] = []
        self._closed = False
        self._file: ReadOnlyFile | None = None
        self._watermark: watermark._Watermark | None = None
        try:
            if read_only:
                self._open_read_only()
            else:
                self._open(migrate)
        except Damaged as error:
            raise CannotStart(error.message, error.suggestion) from None
        except (OSError, apsw.Error, StoreDown) as error:
            raise cannot_open(path, error) from None

    @contextmanager
    def writing(self) -> Iterator[apsw.Connection]:
        """The writing connection, on which each statement is a commit of its own."""
        with self._write_lock:
            writer = self._writer
            try:
                try:
                    yield writer
                finally:
                    if writer.in_transaction:
                        writer.execute("ROLLBACK")
            except _UNAVAILABLE as error:
                self._reclaim_log()
                raise _down(error) from error
            except apsw.CorruptError as error:
                raise _damaged(self.path) from error

    @contextmanager
    def committing(self) -> Iterator[tuple[apsw.Connection, int]]:
        """As `writing`, and numbers the commit. The watermark rises to that number afterwards."""
        with self.writing() as writer:
            if not (current := self._watermark):
                yield writer, 0
                return
            current.commits += 1
            yield writer, current.commits
            current.raise_to(current.commits)

    @contextmanager
    def transaction(self) -> Iterator[apsw.Connection]:
        with self.writing() as writer:
            writer.execute("BEGIN IMMEDIATE")
            yield writer
            writer.execute("COMMIT")

    def read(self, sql: str, parameters: Sequence[Any]) -> list[Any]:
        """Runs a query on a pooled reading connection, and returns all its rows."""
        try:
            if self._file:
                return self._file.run(lambda reader: reader.execute(sql, parameters).fetchall())
            try:
                reader = self._readers.pop()
            except IndexError:
                reader = self._connect()
            try:
                return reader.execute(sql, parameters).fetchall()
            finally:
                self._readers.append(reader)
                if self._closed:
                    self._close_readers()
        except _UNAVAILABLE as error:
            raise _down(error) from error
        except apsw.CorruptError as error:
            raise _damaged(self.path) from error

    def truncate_log(self) -> bool:
        """Moves the write-ahead log into the database, and empties it, unless a reader needs it."""
        with self.writing() as writer:
            writer.set_busy_timeout(_TRUNCATE_MILLISECONDS)
            try:
                writer.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
            except apsw.BusyError:
                return False
            finally:
                writer.set_busy_timeout(BUSY_MILLISECONDS)
        return True

    def version(self) -> int:
        """The schema's version, which is 0 in a file that is not set up yet."""
        version: int = self._writer.pragma("user_version")
        return version

    def close(self) -> None:
        self._closed = True
        self._close_readers()
        if self._file:
            self._file.close()
        with self._write_lock:
            self._writer.close()
            if self._watermark:
                self._watermark.close()

    def _connect(self) -> apsw.Connection:
        if self._closed:
            raise StoreDown("The store is closed.", "Open the runtime again.")
        return watermark.connect(self.path)

    def _open(self, migrate: bool) -> None:
        path = self.path
        if loss := watermark.loss(path):
            raise CannotStart(loss, _AFTER_A_LOSS)
        if migrate and watermark.moved_mark(path).exists():
            raise CannotStart(f"The store {path} was imported into another.", _AFTER_A_MOVE)
        if not path.exists():
            os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        self._writer = self._connect()
        try:
            self._set_up(migrate)
        except BaseException:
            self._writer.close()
            raise

    def _open_read_only(self) -> None:
        from tenure.adapters.sqlite.read_only import ReadOnlyFile

        self._writer = apsw.Connection(":memory:", apsw.SQLITE_OPEN_READONLY)
        self._file = file = ReadOnlyFile(self.path, STEPS)
        try:
            if loss := watermark.loss(self.path, file.run):
                raise CannotStart(loss, _AFTER_A_LOSS)
            self._refuse_newer(file.run(lambda reader: reader.pragma("user_version")))
        except BaseException:
            self.close()
            raise

    def _refuse_newer(self, version: int) -> None:
        if version > len(STEPS):
            raise CannotStart(
                f"The store {self.path} has schema version {version}, from a newer Tenure. "
                f"This one knows version {len(STEPS)}.",
                "Upgrade Tenure. The store has not been touched.",
            )

    def _set_up(self, migrate: bool) -> None:
        writer, version = self._writer, self.version()
        self._refuse_newer(version)
        writer.pragma("journal_mode", "wal")
        writer.pragma("synchronous", "full")
        writer.pragma("fullfsync", True)
        writer.pragma("secure_delete", True)
        writer.pragma("temp_store", "memory")
        writer.pragma("cache_size", -32_768)
        writer.pragma("wal_autocheckpoint", _LOG_PAGES)
        writer.pragma("journal_size_limit", 32 * 1024 * 1024)
        if version == 0 or (migrate and version < len(STEPS)):
            self._apply_steps()
        writer.execute(COMMITS.read_text("utf-8"))
        with self.writing():
            self._watermark = watermark.reset(self.path, writer) if migrate else None

    def _apply_steps(self) -> None:
        """Migrates in one transaction, from the version that it finds once it has the lock."""
        with self.transaction() as writer:
            after = self.version()
            for version, step in enumerate(STEPS[after:], after + 1):
                writer.execute(step.read_text("utf-8"))
                writer.pragma("user_version", version)

    def _reclaim_log(self) -> None:
        """On a full disk, the write-ahead log may be the only room that there is to be had."""
        with suppress(apsw.Error):
            self._writer.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_PASSIVE)

    def _close_readers(self) -> None:
        with suppress(IndexError):
            while True:
                self._readers.pop().close()


def cannot_open(path: Path, error: Exception) -> CannotStart:
    """The error that stops a start, with advice that depends on SQLite's own error."""
    advice = "Check that it is Tenure's file, that you can write to it, and that there is room."
    if isinstance(error, apsw.NotADBError | apsw.CorruptError):
        advice = (
            "It is not Tenure's file, or its first pages are damaged. In that case move it away, "
            "run `tenure verify --repair`, and import a backup."
        )
    cause = str(getattr(error, "message", error)).rstrip(".")
    return CannotStart(f"The store {path} cannot be opened: {cause}.", advice)


def _damaged(path: Path) -> Damaged:
    return Damaged(
        f"The store {path} has a damaged page.",
        "`tenure verify` names the sessions that it affects, and `tenure verify --repair` saves "
        "the rest.",
    )


def _down(error: apsw.Error) -> StoreDown:
    code = getattr(error, "extendedresult", None)
    return StoreDown(
        f"The store cannot be used: {error}.",
        "Tenure goes on by itself once the disk has room and no other program locks the store.",
        maybe_written=isinstance(error, apsw.IOError) and code not in _FAILED_BEFORE_COMMIT,
    )
