"""The host's side of a supervised process. `reaper.py` is the other."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tenure.bridge import to_host_thread
from tenure.extensions.run import leases
from tenure.kernel.errors import UnsupportedCapability

_INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE"),
    *("TERM", "COLORTERM", "NO_COLOR", "SSL_CERT_FILE", "SSL_CERT_DIR"),
)


def bare_environment() -> dict[str, str]:
    """All that a child inherits. It is a list of what is safe, so no secret can be forgotten."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}


class Exit(NamedTuple):
    status: int | None
    """The exit code, minus the fatal signal, or None if the keeper was lost."""
    survivors: list[int]
    start_error: str | None = None


class Process:
    def __init__(self, lease: Path, reader: asyncio.StreamReader, writer: asyncio.StreamWriter):
        self._lease, self._reader, self._writer = lease, reader, writer
        self.pid = 0
        self.ended = asyncio.create_task(self._follow())
        """Done once the child and all that it started are gone."""

    def terminate(self) -> None:
        if not self._writer.is_closing():
            self._writer.write(b"t")

    def kill(self) -> None:
        with suppress(OSError):
            self._writer.write_eof()

    async def _follow(self) -> Exit:
        try:
            first = await self._hear()
            self.pid = first.get("pid", 0)
            if "error" in first:
                return Exit(None, [], first["error"])
            last = await self._hear()
        finally:
            self._writer.close()
        if last.get("clean"):
            return Exit(last.get("status"), [])
        if self.pid and not last:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        _, survivors = await to_host_thread(leases.hunt, self._lease)
        return Exit(last.get("status"), survivors)

    async def _hear(self) -> dict[str, Any]:
        try:
            return dict(json.loads(await self._reader.readline()))
        except (OSError, ValueError):
            return {}


class Spawner:
    def __init__(self, leases_folder: Path) -> None:
        self._leases = leases_folder
        self._running: set[Process] = set()
        self._parent: subprocess.Popen[bytes] | None = None
        self._requests: socket.socket | None = None

    async def spawn(
        self,
        argv: Sequence[str],
        *,
        env: Mapping[str, str],
        cwd: str,
        streams: Sequence[int],
        command: str,
        uses: list[str],
    ) -> Process:
        """`streams` become the child's descriptors from 0 up; `uses` are kept from `gc`."""
        lease = self._leases / uuid.uuid4().hex
        order = {"argv": argv, "env": {**env, leases.MARK: lease.name}, "cwd": cwd}
        ours, theirs = socket.socketpair()
        try:
            lock = leases.take(lease, command, uses)
            try:
                socket.send_fds(self._connect(), [b"s"], [theirs.fileno(), lock, *streams])
            finally:
                os.close(lock)
            ours.sendall(json.dumps(order | {"lease": str(lease)}).encode() + b"\n")
        except OSError as error:
            ours.close()
            raise UnsupportedCapability(
                f"{command} cannot be supervised here, so it was not started: {error}.",
                "Extensions need Linux or macOS, a writable home and free file descriptors.",
            ) from None
        finally:
            theirs.close()
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        self._running.add(process := Process(lease, reader, writer))
        process.ended.add_done_callback(lambda _: self._running.discard(process))
        return process

    async def close(self) -> None:
        """Kill what still runs, and wait until it is gone."""
        for process in self._running:
            process.kill()
        if self._running:
            await asyncio.wait([process.ended for process in self._running])
        self._disconnect()

    def _disconnect(self) -> None:
        if self._requests and self._parent:
            self._requests.close()
            self._parent.kill()  # It holds nothing; each keeper answers to its own socket.
            self._parent.wait()
        self._parent = self._requests = None

    def _connect(self) -> socket.socket:
        if self._requests is None or self._parent is None or self._parent.poll() is not None:
            self._disconnect()
            ours, theirs = socket.socketpair()
            with theirs:
                self._parent = subprocess.Popen(
                    [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py"))],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=bare_environment(),
                    cwd="/",
                    start_new_session=True,
                )
            self._requests = ours
        return self._requests
