"""Copies what can be read of a damaged file into a sound one.

SQLite can neither skip nor delete a damaged page. In the copy, the rows of such a page are simply
missing, which is damage that the journal knows how to find and to repair.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import apsw

from tenure.adapters.sql import named_statements
from tenure.adapters.sqlite import watermark
from tenure.adapters.sqlite.connections import Connections, cannot_open
from tenure.adapters.sqlite.read_only import ReadOnlyFile

_SQL = named_statements(Path(__file__).with_name("salvage.sql"))
_UNREADABLE = (apsw.CorruptError, UnicodeDecodeError)


def loss(path: Path) -> str | None:
    """As `watermark.loss`, for a file that may be no database at all."""
    with _opening(path), closing(ReadOnlyFile(path)) as file:
        return watermark.loss(path, file.run)


def is_corrupt(path: Path) -> bool:
    """Whether the file fails SQLite's integrity check, which reads all of it."""

    def check(source: apsw.Connection) -> bool:
        source.pragma("writable_schema", True)
        source.execute(_SQL["tables"]).fetchall()  # Without its schema, nothing can be saved.
        with suppress(*_UNREADABLE):
            return bool(source.pragma("integrity_check", 1) != "ok")
        return True

    if watermark.is_missing(path):
        return False
    with _opening(path), closing(ReadOnlyFile(path)) as file:
        return file.run(check)


def salvage(path: Path, copy: Path) -> list[str]:
    """Makes `copy` a store as of one instant. Returns the tables that could not be read whole."""
    with closing(Connections(copy, migrate=True)) as new, new.transaction() as target:
        if watermark.is_missing(path):
            return []
        with _opening(path), _connected(path) as source:
            source.execute("BEGIN")
            tables = [table for (table,) in source.execute(_SQL["tables"])]
            partial = [table for table in tables if not _replace(source, target, table)]
            # Between two damaged pages, a session's rows can still be reached by its key.
            keys = target.execute(_SQL["keys"]).fetchall()
            for table in {"heads", "events", "checkpoints", "records"}.intersection(partial):
                for key in keys:
                    _copy(source, target, table, "WHERE tenant = ? AND session = ?", key)
        target.execute(_SQL["restore_heads"])
    return partial


def install(copy: Path, path: Path) -> None:
    """Overwrites the store in one transaction. The caller holds the home's lock."""
    overwrite(copy, path)
    watermark.path_of(path).unlink(missing_ok=True)
    watermark.moved_mark(path).unlink(missing_ok=True)
    Connections(path, migrate=True).close()


def overwrite(origin: Path, path: Path) -> None:
    """Copies a database page by page. Unlike a rename, that is safe while others have it open."""
    with _opening(path):
        if not path.exists():  # Closing a file would drop this process's locks on it.
            path.touch(mode=0o600)
        with _connected(origin) as source, _connected(path) as target:
            target.pragma("fullfsync", True)
            with target.backup("main", source, "main") as backup:
                backup.step()


def _replace(source: apsw.Connection, target: apsw.Connection, table: str) -> bool:
    """Copies a table. The rows of a new schema stay only if the source has none to give."""
    initial = target.execute(f"DELETE FROM {table} RETURNING *").fetchall()
    is_whole = _copy(source, target, table)
    if not target.execute(f"SELECT 1 FROM {table} LIMIT 1").get:
        for row in initial:
            _insert(target, table, row)
    return is_whole


def _copy(
    source: apsw.Connection,
    target: apsw.Connection,
    table: str,
    where: str = "",
    parameters: apsw.SQLiteValues = (),
) -> bool:
    """Reads forwards, and if damage stops that, backwards. True if nothing stopped it."""
    for backwards in (False, True):
        source.pragma("reverse_unordered_selects", backwards)
        with suppress(*_UNREADABLE):
            for row in source.execute(f"SELECT * FROM {table} {where}", parameters):
                _insert(target, table, row)
            return not backwards
    return False


def _insert(target: apsw.Connection, table: str, row: apsw.SQLiteValues) -> None:
    target.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(row))})", row)


def _connected(path: Path) -> closing[apsw.Connection]:
    connection = watermark.connect(path)
    connection.pragma("writable_schema", True)  # Else SQLite refuses a file that is cut short.
    return closing(connection)


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, apsw.Error) as error:
        raise cannot_open(path, error) from None
