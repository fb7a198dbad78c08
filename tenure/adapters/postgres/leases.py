"""Leases, and two signs that tell of a host's end sooner than its lease does.

A host renews on a connection of its own, and replaces that at once if it is lost. So a host whose
connection stays away is `silent`. A host whose process has gone from this very machine is `dead`.
"""

from __future__ import annotations

import os
import select
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from tenure import processes
from tenure.adapters.postgres.connection import SQL, PgConnection
from tenure.adapters.postgres.database import Database
from tenure.kernel.errors import TenureError
from tenure.ports.cluster import Member
from tenure.ports.store import StoreDown

_RECONNECT_SECONDS = 0.2


class PostgresLeases:
    """The `Leases` port. A thread of its own keeps its connection open."""

    def __init__(self, database: Database) -> None:
        self._db = database
        self._machine = _this_machine()
        self._lock = threading.Lock()
        self._connection: PgConnection | None = None
        self._backend: int | None = None
        self._held: dict[str, tuple[float, bytes]] = {}
        self._closed = threading.Event()
        self._reconnector: threading.Thread | None = None

    def renew(self, host: str, ttl: float, info: bytes) -> None:
        with self._lock:
            self._held[host] = ttl, info
            self._renew(self._connected(), host)
            if self._reconnector is None:
                self._db.run_on(self._connected(), SQL["forget_hosts"])
                self._reconnector = threading.Thread(
                    target=self._stay_connected, name="tenure-lease", daemon=True
                )
                self._reconnector.start()

    def leave(self, host: str) -> None:
        with self._lock:
            self._held.pop(host, None)
            self._run("mark_dead", host)

    def members(self) -> list[Member]:
        """Lists the hosts, and records for all to see which have lost connection or process."""
        members = []
        with self._lock:
            for host, status, info, machine, pid in self._run("members", self._machine):
                if status != "dead" and machine and machine == self._machine and _has_ended(pid):
                    self._run("mark_dead", host)
                    status = "dead"
                members.append(Member(host, status, info))
        return members

    def close(self) -> None:
        self._closed.set()
        if connection := self._connection:
            connection.abort()
        with self._lock:
            if self._connection:
                self._connection.close()
        if self._reconnector:
            self._reconnector.join(timeout=1)

    def _run(self, statement: str, *parameters: Any) -> list[Any]:
        return self._db.run_on(self._connected(), SQL[statement], *parameters)

    def _renew(self, connection: PgConnection, host: str) -> None:
        ttl, info = self._held[host]
        where = self._backend, self._machine, os.getpid()
        self._db.run_on(connection, SQL["renew"], host, info, float(ttl), *where)

    def _connected(self) -> PgConnection:
        if self._closed.is_set():
            raise StoreDown("The store is closed.", "Open the runtime again.")
        if self._connection and not self._connection.closed and not _has_input(self._connection, 0):
            return self._connection
        if self._connection:
            self._connection.close()
        connection = self._connection = self._db.connect()
        try:
            self._backend = self._db.backend(connection)
            for host in self._held:
                self._renew(connection, host)
        except BaseException:
            connection.close()
            raise
        return connection

    def _stay_connected(self) -> None:
        while not self._closed.wait(_RECONNECT_SECONDS):
            with suppress(TenureError):
                with self._lock:
                    connection = self._connected()
                _has_input(connection, 1)


def _has_input(connection: PgConnection, seconds: float) -> bool:
    """Whether the server has sent anything. Between statements, that means it is closing."""
    poll = select.poll()
    try:
        poll.register(connection.raw_socket, select.POLLIN)
    except ValueError:  # Another thread has closed it.
        return True
    return bool(poll.poll(seconds * 1000))


def _this_machine() -> str | None:
    """Names the space in which a pid means the same process. None where Linux does not say."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return None


def _has_ended(pid: int) -> bool:
    """Whether a host here is gone, and with it its workers and what its calls have started."""
    return _is_gone(pid) and not processes.outlive(pid)


def _is_gone(pid: int) -> bool:
    """A reused pid passes for alive, which only costs time."""
    try:
        os.kill(pid, 0)
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return state == b"Z"
