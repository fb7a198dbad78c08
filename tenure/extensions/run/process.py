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
from contextlib import closing, suppress
from contextvars import Context
from pathlib import Path

from tenure import logs, processes
from tenure.bridge import to_host_thread
from tenure.extensions.files import private_folder
from tenure.extensions.run import leases
from tenure.extensions.run.pipe import Pipe
from tenure.extensions.sandbox.sandboxes import Sandbox, Sandboxes
from tenure.kernel.errors import UnsupportedCapability

_INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE"),
    *("TERM", "COLORTERM", "NO_COLOR", "SSL_CERT_FILE", "SSL_CERT_DIR"),
)
_FORK_SERVER = """
import sys
for name, folder in ("tenure", sys.argv[1]), ("tenure.extensions", sys.argv[1] + "/extensions"):
    sys.modules[name] = package = type(sys)(name)
    package.__path__ = [folder]
from tenure.extensions.run.reaper import main
main()
"""
"""Imports the reaper without running the packages above it, which would load the whole runtime."""


def bare_environment() -> dict[str, str]:
    """The variables that a child inherits. Listing the safe ones means no secret is forgotten."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}


class Process:
    """A child and its descendants, seen through the pipe to their reaper."""

    def __init__(self, lease: Path, pipe: Pipe) -> None:
        self._lease, self._pipe = lease, pipe
        self.pid = 0
        self.ended = asyncio.create_task(self._follow())
        """Done once the child and all that it started are gone. What follows is known by then."""
        self.status: int | None = None
        """The exit code, minus the fatal signal, or None if the reaper was lost."""
        self.survivors: list[int] = []
        self.start_error: str | None = None
        self.breach: str | None = None
        """Why its sandbox killed it, if that did."""

    def terminate(self) -> None:
        self._pipe.send_line("")

    def kill(self) -> None:
        self._pipe.finish_sending()

    async def _follow(self) -> None:
        with closing(self._pipe):
            first = await self._pipe.receive()
            self.pid, self.start_error = first.get("pid", 0), first.get("error")
            if "error" in first:
                return
            child = processes.identify(self.pid)
            last = await self._pipe.receive()
        self.status, self.breach = last.get("status"), last.get("breach")
        self.start_error = last.get("error")
        if self.breach:
            logs.warning("tool.sandbox.stopped", reason=self.breach)
        if child and child.is_running() and not last:
            with suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
        if not last.get("clean"):
            _, self.survivors = await to_host_thread(processes.end_noted, self._lease, leases.MARK)


class Spawner:
    """Starts processes through the fork server in `reaper.py`, which it runs when first needed."""

    def __init__(self, leases_folder: Path, sandboxes: Sandboxes) -> None:
        self._leases, self.sandboxes = leases_folder, sandboxes
        self._running: set[Process] = set()
        self._fork_server: subprocess.Popen[bytes] | None = None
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
        sandbox: Sandbox | None,
    ) -> Process:
        """Starts a child. `streams` become its descriptors from 0 up; `uses` are kept from `gc`.

        Every process of an extension starts here, in its `sandbox`. Only Tenure's own have none.
        """
        lease = self._leases / uuid.uuid4().hex
        blueprint, env = None, {**env, leases.MARK: lease.name}
        if sandbox:
            blueprint, cwd, variables = self.sandboxes.prepare(sandbox, argv[0], lease.name[:12])
            env |= variables
        described = blueprint and blueprint._asdict()
        request = {"argv": argv, "env": env, "cwd": cwd, "sandbox": described}
        ours, theirs = socket.socketpair()
        try:
            private_folder(self._leases)
            with processes.hold_note(lease, {"command": command, "uses": uses}) as note:
                descriptors = [theirs.fileno(), note.fileno(), *streams]
                socket.send_fds(self._connect(), [b"s"], descriptors)
            ours.sendall(json.dumps(request | {"lease": str(lease)}).encode() + b"\n")
        except OSError as error:
            ours.close()
            raise UnsupportedCapability(
                f"{command} cannot be supervised here, so it was not started: {error}.",
                "Extensions need Linux or macOS, a writable home and free file descriptors.",
            ) from None
        finally:
            theirs.close()
        self._running.add(process := Process(lease, await Pipe.over(ours)))
        process.ended.add_done_callback(lambda _: self._running.discard(process))
        return process

    async def close(self) -> None:
        """Kills what still runs, and waits until it is gone."""
        for process in self._running:
            process.kill()
        if self._running:
            await asyncio.wait([process.ended for process in self._running])
        self._disconnect()

    def _disconnect(self) -> None:
        if self._requests and self._fork_server:
            self._requests.close()
            self._fork_server.kill()  # It holds nothing; each reaper answers to its own socket.
            self._fork_server.wait()
        self._fork_server = self._requests = None

    def _connect(self) -> socket.socket:
        if not (self._requests and self._fork_server and self._fork_server.poll() is None):
            self._disconnect()
            ours, theirs = socket.socketpair()
            with theirs:
                self._fork_server = Context().run(  # It belongs to no one call.
                    subprocess.Popen,
                    [
                        sys.executable,
                        "-I",
                        "-S",
                        "-c",
                        _FORK_SERVER,
                        str(Path(__file__).parents[2]),
                    ],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=bare_environment(),
                    cwd="/",
                    start_new_session=True,
                )
            self._requests = ours
        return self._requests
