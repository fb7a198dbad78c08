"""One connection, on which every statement is a transaction and a single round trip."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psycopg
from psycopg import adapt, pq
from psycopg.conninfo import conninfo_to_dict

from tenure import logs
from tenure.adapters.postgres.arrays import Array, ArrayDumper
from tenure.adapters.sql import named_statements
from tenure.kernel.errors import CannotStart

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


class Connection(psycopg.Connection[Any]):
    _line: socket.socket | None = None
    """The socket under a second descriptor, which libpq cannot close behind another's back."""

    @classmethod
    def connect(cls, conninfo: str = "", **_: Any) -> Self:
        options: dict[str, Any] = _DEFAULTS | parse(conninfo) | {"client_encoding": "UTF8"}
        self = super().connect(autocommit=True, prepare_threshold=None, **options)
        self.adapters.register_dumper(Array, ArrayDumper)
        self._line = socket.socket(fileno=os.dup(self.fileno()))
        return self

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Lets go of the GIL once. A cursor does so several times, and each can cost 5 ms."""
        codec = adapt.Transformer(self)
        values = codec.dump_sequence(parameters, [adapt.PyFormat.BINARY] * len(parameters))
        result = self.pgconn.exec_params(
            sql.encode(), values, codec.types, codec.formats, pq.Format.BINARY
        )
        if result.status not in _SUCCESS:
            if self.closed:
                raise psycopg.OperationalError(result.get_error_message())
            raise psycopg.errors.error_from_result(result)
        codec.set_pgresult(result)
        return codec.load_rows(0, result.ntuples, tuple)

    @property
    def line(self) -> socket.socket:
        assert self._line
        return self._line

    def cut(self) -> None:
        """From any thread, makes whatever waits on this connection fail at once."""
        with suppress(OSError):
            self.line.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        super().close()
        if self._line:
            self._line.close()


def parse(url: str) -> dict[str, Any]:
    """libpq's own complaints quote the URL, or a piece of its password, so none is passed on."""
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
    """The first line alone: the details may quote users' data."""
    text = error.diag.message_primary or str(error).strip().partition("\n")[0]
    return logs.redact(" ".join(text.removeprefix("connection failed: ").split()).rstrip("."))
