"""A Ray cluster on this machine alone: on loopback, behind a token, and gone with its owner."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tenure.kernel.errors import CannotStart

LOOPBACK = "127.0.0.1"
HEAD = "head"

ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""On every system, this is what keeps Ray from swapping loopback for an outward address."""


class PrivateCluster:
    """Starts and kills the processes of the cluster's nodes."""

    def __init__(self, cpus: int | None = None) -> None:
        """`cpus` is what the head offers, by default all. Nothing runs until `start_head`."""
        self._cpus = cpus
        self._folder = Path(tempfile.mkdtemp(prefix="ray-"))  # Short, since it holds sockets.
        (self._folder / "token").write_text(secrets.token_hex(32))
        with socket.create_server((LOOPBACK, 0)) as free:
            self.address = f"{LOOPBACK}:{free.getsockname()[1]}"
        self.nodes: dict[str, subprocess.Popen[bytes]] = {}
        self.variables = ON_LOOPBACK | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self._folder / "token"),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        """What a process needs in its environment, to join."""

    def environment(self) -> dict[str, str]:
        """For a process that joins. Ray's variables in this one were meant for another cluster."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        return kept | self.variables

    def is_up(self) -> bool:
        return HEAD in self.nodes and self.nodes[HEAD].poll() is None

    def start_head(self) -> None:
        """Ends every node first, since a new head knows nothing of the old one's."""
        self.kill(*self.nodes)
        self._start([HEAD], self._cpus)

    def add(self, *names: str, cpus: int = 1) -> None:
        self._start(list(names), cpus)

    def kill(self, *names: str) -> None:
        for name in names:
            process = self.nodes.pop(name)
            # Ray's processes outlive a node's own if that is killed, and keep the head's port.
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses for zombies.
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()

    def close(self) -> None:
        self.kill(*self.nodes)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, names: list[str], cpus: int | None) -> None:
        log = self._folder / "nodes.log"
        for name in names:
            plan = json.dumps([name, self.address, cpus, str(self._folder)])
            with log.open("ab") as stderr:
                self.nodes[name] = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.node", plan],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    env=self.environment(),
                    start_new_session=True,
                )
        for name in names:
            if not ((ready := self.nodes[name].stdout) and ready.read(1)):
                printed = log.read_text(errors="replace").strip()[-2000:]
                raise CannotStart(f"A private Ray node did not start: {printed}", "Mend that.")
