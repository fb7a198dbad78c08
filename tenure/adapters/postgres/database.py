"""The connection pool, and the watchdog that aborts statements that are overdue."""

from __future__ import annotations

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import psycopg
from psycopg import errors
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from tenure.adapters.postgres.connection import SQL, PgConnection, reason
from tenure.kernel.errors import InternalError, TenureError
from tenure.ports.store import StoreDown

STATEMENT_TIMEOUT = 8.0
"""Seconds for a statement. Past that, the watchdog asks the server what has become of it."""
BULK_TIMEOUT = 300.0
STATEMENT_BYTES_MAX = 1_000_000_000

_BULK_BYTES = 4 * 1024 * 1024
_POOL_SECONDS = 5.0
_CONTROL_SECONDS = 3.0
_UNAVAILABLE = (
    psycopg.OperationalError,
    errors.ReadOnlySqlTransaction,
    errors.InsufficientPrivilege,
)
_BUSY = (
    errors.LockNotAvailable,
    errors.QueryCanceled,
    errors.DeadlockDetected,
    errors.SerializationFailure,
)
_WRITES = {
    name for name, sql in SQL.items() if re.search(r"INSERT|UPDATE|DELETE|\.(append|prune)", sql)
}
_BULK = {
    *("checkpoint", "events", "events_at", "rows_from_last", "agents", "deleted", "truncate"),
    *("blob", "delete_blobs", "tails", "prune", "forget", "behind", "dead_letters"),
    *("index", "index_entry"),
}
"""The statements whose work grows with the data, and which get the longer timeout."""
_NO_STANDBY = "a commit is waiting for a synchronous standby"

# Without a handler, Python would print the pool's warnings, and Tenure prints nothing.
logging.getLogger("psycopg.pool").addHandler(logging.NullHandler())


class Database:
    """Runs named statements on pooled connections, and turns their failures into `StoreDown`."""

    def __init__(self, url: Callable[[], str], size: int) -> None:
        """`url` is asked at every connect, so that a changed password is picked up."""
        self._url = url
        self._deadlines: dict[PgConnection, float] = {}
        self._closed = threading.Event()
        self._aborted_at = 0.0
        self._standby_may_be_away = True
        self._pool = ConnectionPool(
            url,
            connection_class=PgConnection,
            name="tenure",
            min_size=1,
            max_size=size,
            num_workers=2,
            timeout=_POOL_SECONDS,
            reconnect_timeout=2,  # Its pauses double. Giving up lets the next caller start anew.
            open=True,
        )
        self._watchdog = threading.Thread(
            target=self._watch_deadlines, name="tenure-postgres", daemon=True
        )
        self._watchdog.start()

    def run(self, statement: str, *parameters: Any, bulk: bool = False) -> list[Any]:
        """Runs the statement of this name."""
        bulk = bulk or statement in _BULK
        return self.run_sql(SQL[statement], parameters, bulk=bulk, writes=statement in _WRITES)

    def run_sql(
        self, sql: str, parameters: Sequence[Any], *, bulk: bool, writes: bool = False
    ) -> list[Any]:
        """Runs a statement, and once more if its connection was dead, as after a restart."""
        started = time.monotonic()
        try:
            return self._run_pooled(sql, parameters, bulk, writes)
        except StoreDown as first:
            if not first.maybe_written or self._aborted_at > started:
                raise
        try:
            return self._run_pooled(sql, parameters, bulk, writes)
        except StoreDown as second:
            second.maybe_written = True
            raise

    def connect(self) -> PgConnection:
        """A connection outside the pool, which is the caller's to close."""
        try:
            return PgConnection.connect(self._url())
        except psycopg.Error as error:
            raise _down(reason(error)) from None

    def run_on(
        self, connection: PgConnection, sql: str, *parameters: Any, bulk: bool = False
    ) -> list[Any]:
        """Runs SQL on this connection, under a deadline that the watchdog enforces."""
        size = sum(len(each) for each in parameters if isinstance(each, bytes))
        if size > STATEMENT_BYTES_MAX:
            # The server would hang up, which looks like an outage, and it would be sent for ever.
            raise InternalError(f"PostgreSQL cannot take {size:,} bytes in one statement.")
        timeout = BULK_TIMEOUT if bulk or size > _BULK_BYTES else STATEMENT_TIMEOUT
        self._deadlines[connection] = time.monotonic() + timeout
        try:
            return connection.run(sql, parameters)
        except psycopg.Error as error:
            too_large = isinstance(error, errors.ProgramLimitExceeded)
            if too_large or not isinstance(error, _UNAVAILABLE):
                raise InternalError(f"PostgreSQL refused a statement: {reason(error)}.") from None
            lost = connection.closed or error.sqlstate is None or error.sqlstate.startswith("08")
            # A new connection finds the new primary, or learns of a new default isolation.
            if lost or isinstance(
                error, errors.ReadOnlySqlTransaction | errors.SerializationFailure
            ):
                connection.close()
            if isinstance(error, _BUSY):
                raise _busy(reason(error), maybe_written=lost) from None
            raise connection.abort_reason or _down(reason(error), maybe_written=lost) from None
        finally:
            del self._deadlines[connection]

    def backend(self, connection: PgConnection) -> int | None:
        """The server process behind a connection, or None if a pooler stands between them."""
        claimed = connection.info.backend_pid
        return claimed if self.run_on(connection, SQL["backend"]) == [(claimed,)] else None

    def close(self) -> None:
        self._closed.set()
        self._abort_all()
        self._watchdog.join(timeout=1)
        self._pool.close(timeout=1)

    def _run_pooled(
        self, sql: str, parameters: Sequence[Any], bulk: bool, writes: bool
    ) -> list[Any]:
        with self._borrowed() as connection:
            if self._standby_may_be_away and writes:
                self._require_standby(connection)
            return self.run_on(connection, sql, *parameters, bulk=bulk)

    def _require_standby(self, connection: PgConnection) -> None:
        """Refuses a write while a commit waits for a standby, since it would strand a backend."""
        if self.run_on(connection, SQL["waiting_for_standby"], STATEMENT_TIMEOUT):
            raise _down(_NO_STANDBY)
        self._standby_may_be_away = False

    @contextmanager
    def _borrowed(self) -> Iterator[PgConnection]:
        try:
            connection = self._pool.getconn()
        except PoolClosed:
            raise StoreDown("The store is closed.", "Open the runtime again.") from None
        except PoolTimeout:
            self.connect().close()  # The pool does not say why it has none. This may.
            raise _down(f"no connection came free in {_POOL_SECONDS:.0f} s") from None
        try:
            yield connection
        finally:
            if connection.closed and not self._closed.is_set():
                self._pool.drain()  # The idle ones have most likely gone the same way.
            self._pool.putconn(connection)

    def _watch_deadlines(self) -> None:
        """Aborts what is overdue. TCP's timeouts see neither past a pooler nor a frozen server."""
        while not self._closed.wait(1):
            now = time.monotonic()
            if overdue := [each for each, due in self._deadlines.copy().items() if due < now]:
                self._standby_may_be_away = True
                if not self._abort_at_the_server(overdue):
                    self._abort_all()

    def _abort_at_the_server(self, overdue: list[PgConnection]) -> bool:
        """Ends those statements alone. False if the server, or the way to it, may be lost."""
        try:
            with closing(self.connect()) as control:
                limit = threading.Timer(_CONTROL_SECONDS, control.abort)
                limit.daemon = True
                limit.start()
                try:
                    return all(self._abort_one(each, control) for each in overdue)
                finally:
                    limit.cancel()
        except (TenureError, psycopg.Error):
            return False

    def _abort_one(self, connection: PgConnection, control: PgConnection) -> bool:
        """Ends one statement at the server too, where its backend would otherwise keep its locks.

        A commit that waits for a standby is left to wait. Ending that wait would show readers a
        commit that a failover can still take back.
        """
        found = control.run(SQL["running"], [connection.tag])
        if not found:
            return False
        self._aborted_at = time.monotonic()
        if found == [("SyncRep",)]:
            connection.abort(_down(_NO_STANDBY, maybe_written=True))
        else:
            connection.abort(_busy("it took too long", maybe_written=True))
            control.run(SQL["terminate"], [connection.tag])
        return True

    def _abort_all(self) -> None:
        self._aborted_at = time.monotonic()
        for connection in self._deadlines.copy():
            connection.abort()


def _busy(why: str, *, maybe_written: bool) -> StoreDown:
    return StoreDown(
        f"PostgreSQL did not finish a statement: {why}.",
        "Look in pg_stat_activity for a client that holds a lock on Tenure's rows, and check "
        "statement_timeout. Tenure goes on by itself once the statement gets through.",
        maybe_written=maybe_written,
        busy=True,
    )


def _down(why: str, *, maybe_written: bool = False) -> StoreDown:
    return StoreDown(
        f"PostgreSQL cannot be used: {why}.",
        "Tenure goes on by itself once the database is reachable and takes writes.",
        maybe_written=maybe_written,
    )
