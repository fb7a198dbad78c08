"""A gateway's end of the line to its driver, which it replaces when that dies or falls silent."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit

from tenure.adapters.ray.bus import RayBus
from tenure.adapters.ray.private import LOOPBACK, ON_LOOPBACK, PrivateCluster
from tenure.kernel.errors import CannotStart

START_SECONDS = 180.0
"""How long a gateway waits for its shards to open."""

_KNOCK_SECONDS = 5.0
_STALE_SECONDS = 8.0
_SILENT_SECONDS = 15.0
_JOIN_SECONDS = 90.0
_HTTP2_PREFACE, _HTTP2_SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"


class DriverConfig(NamedTuple):
    address: str
    gateway: str
    """The gateway's id as a host."""
    opener: bytes
    """A pickled `shard.Opener`."""
    identity: bytes
    """Equal among gateways that may share shards."""
    runtime_env: dict[str, Any]
    shards: int | None
    """To a node. None means one to a CPU."""


class DriverStatus(NamedTuple):
    hosts: frozenset[str] = frozenset()
    """Those of the shards that are open, and answer."""
    nodes: int = 0
    missing: int = 0
    refusal: tuple[str, str] | None = None


class DriverProcess:
    """Every method may block, and any thread may call it."""

    def __init__(self) -> None:
        self.bus = RayBus(self._offer)
        self._child: _Child | None = None
        self._mending, self._closed = threading.Lock(), False
        self._snapshot: IO[bytes] | None = None
        """A file with no name, in which the first driver keeps the code for those after it."""

    @property
    def report(self) -> DriverStatus | None:
        """None while the cluster is not heard from."""
        child = self._child
        return child.report if child and child.silence() < _STALE_SECONDS else None

    def mend(self, orders: DriverConfig, private: PrivateCluster | None) -> None:
        """Sees that a driver is at work, and the head too if the cluster is `private`."""
        with self._mending:
            if self._closed or (self._child and self._child.is_sound()):
                return
            if self._child:
                self._child.end()
            if private and not private.is_up():
                private.start_head()
            variables = private.environment() if private else reach(orders.address)
            self._snapshot = self._snapshot or tempfile.TemporaryFile()  # noqa: SIM115
            self._child = _Child(orders, variables, self.bus, self._snapshot)

    def close(self, patience: float) -> None:
        """Waits for the shards to stop, unless they have another gateway."""
        with self._mending:
            self._closed = True
        if child := self._child:
            if self.report and child.send(None):
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(patience)
            child.end()
        if self._snapshot:
            self._snapshot.close()

    def _offer(self, host: str, message: bytes) -> bool:
        child, report = self._child, self.report
        return bool(child and report and host in report.hosts and child.send((host, message)))


def reach(address: str) -> dict[str, str]:
    """The environment in which to join a cluster. Ray would try an absent one for minutes."""
    place = urlsplit(f"//{address}")
    try:
        with socket.create_connection((place.hostname, place.port or 0), _KNOCK_SECONDS) as line:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                _greet(line)
    except OSError as error:
        raise CannotStart(
            f"No Ray cluster answers at {address}: {error}.",
            "Start its head, or leave ray_address out for a private cluster on this machine.",
        ) from None
    return (ON_LOOPBACK if place.hostname in (LOOPBACK, "localhost") else {}) | dict(os.environ)


def _greet(line: socket.socket) -> None:
    """A head speaks gRPC, and its default port is Redis's. Silence may be a busy head's."""
    with suppress(TimeoutError):
        line.sendall(_HTTP2_PREFACE)
        with line.makefile("rb") as answer:
            if answer.read(4)[3:] != _HTTP2_SETTINGS:
                raise ConnectionError("what listens there is not Ray's head")


class _Child:
    def __init__(
        self, orders: DriverConfig, variables: dict[str, str], bus: RayBus, snapshot: IO[bytes]
    ) -> None:
        self._line, theirs = Pipe()
        descriptors = theirs.fileno(), snapshot.fileno()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.driver", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What shards print comes this way, and stdout may be a protocol's.
                pass_fds=descriptors,
                env=variables,
                start_new_session=True,  # Ctrl-C is for the gateway, which then says goodbye.
            )
        self.report: DriverStatus | None = None
        self._heard, self._sending = time.monotonic(), threading.Lock()
        threading.Thread(
            target=self._listen, args=(orders, bus), name="tenure-ray", daemon=True
        ).start()

    def silence(self) -> float:
        return time.monotonic() - self._heard

    def is_sound(self) -> bool:
        patience = _SILENT_SECONDS if self.report else _JOIN_SECONDS
        return not self._line.closed and self.silence() < patience

    def send(self, order: object) -> bool:
        with self._sending, suppress(OSError):
            self._line.send(order)
            return True
        return False

    def end(self) -> None:
        self.process.kill()
        self.process.wait()

    def _listen(self, orders: DriverConfig, bus: RayBus) -> None:
        self.send(orders)
        with suppress(EOFError, OSError):
            while True:
                if isinstance(news := self._line.recv(), DriverStatus):
                    self.report, self._heard = news, time.monotonic()
                else:
                    bus.receive(news)
        why = "Ray's driver has ended.", "What it wrote to stderr may say why."
        self.report = DriverStatus(refusal=(self.report and self.report.refusal) or why)
        self._heard = time.monotonic()
        with self._sending:
            self._line.close()
