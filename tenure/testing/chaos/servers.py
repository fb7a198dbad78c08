"""Private PostgreSQL and Redis servers on loopback, from the programs on this machine."""

from __future__ import annotations

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from tenure.kernel.errors import CannotStart

PASSWORD = secrets.token_hex(12)
_TIMEOUT_SECONDS, _SHUTDOWN_SECONDS = 60, 10


class PrivateServer:
    """A server's process and folder. It can be stopped, and started again on the same port."""

    user: str | None = None
    stop_signal = signal.SIGKILL

    def __init__(self) -> None:
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="tenure-server-"))
        self.process: subprocess.Popen[bytes] | None = None
        if self.user:
            shutil.chown(self.folder, self.user)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def command(self) -> list[object]:
        raise NotImplementedError

    def environment(self) -> Mapping[str, str]:
        return os.environ

    def is_up(self) -> bool:
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0

    @staticmethod
    def find(program: str) -> Path:
        if found := shutil.which(program, path=os.pathsep.join(places())):
            return Path(found)
        raise CannotStart(
            f"`{program}` is not on the PATH, so no private server can be started.",
            "Install PostgreSQL and Redis, or give --store for a run with no faults in servers.",
        )

    def start(self) -> None:
        self.process = self._run(self.command())
        self._until(self.is_up)

    def stop(self, how: signal.Signals | None = None) -> None:
        if self.process:
            self.process.send_signal(signal.SIGCONT)
            self.process.send_signal(how or self.stop_signal)
            self.process.wait(_TIMEOUT_SECONDS)

    def _until(self, condition: Callable[[], object]) -> None:
        assert self.process
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self._failure()
            time.sleep(0.02)

    def _run(self, command: list[object]) -> subprocess.Popen[bytes]:
        with open(self.folder / "log", "ab") as log:
            return subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                user=self.user,
                env=self.environment(),
            )

    def _failure(self) -> CannotStart:
        log = (self.folder / "log").read_text(errors="replace")[-2000:]
        return CannotStart(f"A private {type(self).__name__} did not start: {log}", "Mend that.")


class Postgres(PrivateServer):
    """A private PostgreSQL. `stop` is a crash: the next start recovers from the WAL."""

    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    stop_signal = signal.SIGQUIT

    def __init__(self, primary: Postgres | None = None) -> None:
        """With a `primary`, it is a streaming standby of that server until `promote`."""
        super().__init__()
        self._primary = primary

    @property
    def url(self) -> str:
        return f"postgresql://tenure:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def start(self) -> None:
        if self._primary and not self.process:
            copy = ["--no-sync", "--checkpoint=fast", "--write-recovery-conf", "--pgdata=data"]
            if self._run([self._tool("pg_basebackup"), *copy, "-d", self._primary.url]).wait():
                raise self._failure()
        elif not self.process:
            (self.folder / "password").write_text(PASSWORD)
            (self.folder / "password").chmod(0o644)  # Its folder is private.
            login = ["--auth=password", "--pwfile=password", "--username=tenure"]
            layout = ["--no-sync", "--encoding=UTF8", "--locale=C", "data"]
            if self._run([self.find("initdb"), *login, *layout]).wait():
                raise self._failure()
        super().start()

    def command(self) -> list[object]:
        # Processes are killed, never the machine, so what the system has cached is safe.
        settings = ["-c", "fsync=off", "-c", "max_connections=300", "-c", "shared_buffers=32MB"]
        address = ["-h", "127.0.0.1", "-p", self.port, "-k", ""]
        return [self._tool("postgres"), "-D", "data", *address, *settings]

    def is_up(self) -> bool:
        """Reads the server's own status from `postmaster.pid`."""
        assert self.process
        with suppress(FileNotFoundError):
            words = (self.folder / "data" / "postmaster.pid").read_text().split()
            return words[:1] == [str(self.process.pid)] and words[-1] in ("ready", "standby")
        return False

    def shut_down(self) -> None:
        """Asks for a fast shutdown, and waits a while. Only `stop` makes sure that it has ended."""
        assert self.process
        self.process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_SHUTDOWN_SECONDS)

    def sql(self, statement: str) -> list[Any]:
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def replicate_synchronously(self) -> None:
        """Returns once a standby has every commit, and each new one waits for it."""
        self.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.sql("SELECT pg_reload_conf()")
        self._until(lambda: self.sql("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"))
        self.sql("CHECKPOINT")  # It is the checkpointer that passes this setting on.
        self.sql("SELECT pg_logical_emit_message(true, 'tenure', '')")

    def promote(self) -> None:
        if self._run([self._tool("pg_ctl"), "promote", "--pgdata=data"]).wait():
            raise self._failure()

    def _tool(self, name: str) -> Path:
        return self.find("initdb").resolve().with_name(name)


class Redis(PrivateServer):
    """A private Redis. It keeps nothing, so it is empty at each start."""

    @property
    def url(self) -> str:
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}"

    def command(self) -> list[object]:
        address = ["--bind", "127.0.0.1", "--port", self.port]
        return [self.find("redis-server"), *address, "--save", "", "--requirepass", PASSWORD]


def places() -> list[str]:
    """The folders to search for programs. Debian keeps PostgreSQL's off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    return [*map(str, debian), *os.get_exec_path()]


def free_port() -> int:
    """A free port below the ephemeral range, so that a restart finds it still free."""
    while True:
        port = 10_000 + secrets.randbelow(10_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def at_port(url: str, port: int) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=f"{parts.netloc.rpartition('@')[0]}@127.0.0.1:{port}").geturl()
