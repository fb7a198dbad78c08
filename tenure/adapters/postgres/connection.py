"""One connection, on which every statement is a transaction and a single round trip."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any, Self

import psycopg
from psycopg import adapt, generators, pq
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq.abc import PGresult
from psycopg.waiting import WAIT_R

from tenure import logs
from tenure.adapters.postgres.arrays import register_arrays
from tenure.adapters.sql import named_statements
from tenure.kernel.errors import CannotStart
from tenure.ports.store import StoreDown

SQL = named_statements(Path(__file__).with_name("statements.sql"))

_DEFAULTS = {
    "fallback_application_name": "tenure",
    "connect_timeout": 3,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "keepalives_count": 3,
    "tcp_user_timeout": 5000,
}
_SUCCESS = (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK)
_READ_COMMITTED = b"SET transaction_isolation = 'read committed'"


class PgConnection(psycopg.Connection[Any]):
    """A psycopg connection in autocommit mode that another thread can abort."""

    _raw_socket: socket.socket | None = None
    """The socket under a second descriptor, which libpq cannot close behind another's back."""
    _is_read_committed: bool | None = None
    """Whether that is the server's default, once it has been asked."""
    _notices: set[str | None]
    """The server's functions that had something to say about the last statement."""
    tag: str
    """A comment that starts each statement, and so names its backend even behind a pooler."""
    abort_reason: StoreDown | None = None

    @classmethod
    def connect(cls, conninfo: str = "", **_: Any) -> Self:
        options: dict[str, Any] = _DEFAULTS | parse(conninfo) | {"client_encoding": "UTF8"}
        self = super().connect(autocommit=True, prepare_threshold=None, **options)
        register_arrays(self.adapters)
        self.tag = f"/* tenure {token_hex(8)} */ "
        self._notices = set()
        self.add_notice_handler(partial(_note_source, self._notices))
        self._raw_socket = socket.socket(fileno=os.dup(self.fileno()))
        return self

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Runs one statement, and releases the GIL once. A cursor does so often, at up to 5 ms."""
        codec = adapt.Transformer(self)
        values = codec.dump_sequence(parameters, [adapt.PyFormat.BINARY] * len(parameters))
        statement = (self.tag + sql).encode(), values, codec.types, codec.formats, pq.Format.BINARY
        if self._is_read_committed is None:
            default = self._checked(self.pgconn.exec_(b"SHOW default_transaction_isolation"))
            self._is_read_committed = default.get_value(0, 0) == b"read committed"
        self._notices.clear()
        if self._is_read_committed:
            result = self._checked(self.pgconn.exec_params(*statement))
        else:
            result = self._run_read_committed(*statement)
        if "SyncRepWaitForLSN" in self._notices:  # The server calls that a success, with a warning.
            raise psycopg.errors.TransactionResolutionUnknown(
                "a commit's wait for the synchronous standby was cancelled"
            )
        codec.set_pgresult(result)
        return codec.load_rows(0, result.ntuples, tuple)

    def _run_read_committed(self, *statement: Any) -> PGresult:
        """Sets the isolation in the same round trip. A pooler would lose a session's setting."""
        pgconn = self.pgconn
        try:
            pgconn.enter_pipeline_mode()
            pgconn.send_query_params(_READ_COMMITTED, None)
            pgconn.send_query_params(*statement)
            pgconn.pipeline_sync()
            self.wait(generators.send(pgconn))
            results = self.wait(self._results_until_sync())
            pgconn.exit_pipeline_mode()
        except BaseException:
            self.close()
            raise
        return [self._checked(result) for result in results][-1]

    def _results_until_sync(self) -> PQGen[list[PGresult]]:
        """psycopg's own generators would take the notifications that the bus looks for."""
        pgconn, results = self.pgconn, list[PGresult]()
        while not self.closed:
            if pgconn.is_busy():
                if (yield WAIT_R):
                    pgconn.consume_input()
            elif result := pgconn.get_result():
                if result.status == pq.ExecStatus.PIPELINE_SYNC:
                    return results
                results.append(result)
        raise psycopg.OperationalError(pgconn.get_error_message())

    def _checked(self, result: PGresult) -> PGresult:
        if result.status in _SUCCESS:
            return result
        if self.closed:
            raise psycopg.OperationalError(result.get_error_message())
        raise psycopg.errors.error_from_result(result)

    @property
    def raw_socket(self) -> socket.socket:
        assert self._raw_socket
        return self._raw_socket

    def abort(self, why: StoreDown | None = None) -> None:
        """From any thread, makes whatever waits on this connection fail at once."""
        self.abort_reason = why
        with suppress(OSError):
            self.raw_socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        super().close()
        if self._raw_socket:
            self._raw_socket.close()


def _note_source(sources: set[str | None], notice: psycopg.errors.Diagnostic) -> None:
    """Notes the server function behind a notice, whose text is translated and code generic."""
    sources.add(notice.source_function)


def parse(url: str) -> dict[str, Any]:
    """The options in a URL. libpq's own errors may quote its password, so none is passed on."""
    try:
        options = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        options = None
    if options is None or any("@" in str(options.get(key)) for key in ("host", "port", "dbname")):
        raise CannotStart(
            "The setting 'store' is not a valid PostgreSQL URL.",
            "Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE. In a password, write "
            "@ as %40, / as %2F, % as %25 and a space as %20.",
        )
    return options


def reason(error: psycopg.Error) -> str:
    """The first line of an error, redacted. The details may quote users' data."""
    text = error.diag.message_primary or str(error).strip().partition("\n")[0]
    return logs.redact(" ".join(text.removeprefix("connection failed: ").split()).rstrip("."))
