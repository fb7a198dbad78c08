"""A gateway's child process that talks to Ray. It is replaced when it dies or falls silent."""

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

from tenure.adapters.bus import FastPathBus
from tenure.adapters.ray.batching import MESSAGE_MAX
from tenure.adapters.ray.private import LOOPBACK, ON_LOOPBACK, PrivateCluster
from tenure.kernel.errors import CannotStart
from tenure.ports.cluster import Bus

START_SECONDS = 180.0
"""How long a gateway waits for its shards to open."""

_CONNECT_SECONDS = 5.0
_STALE_SECONDS = 8.0
_SILENT_SECONDS = 15.0
_JOIN_SECONDS = 90.0
_HTTP2_PREFACE, _HTTP2_SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"


class DriverConfig(NamedTuple):
    """The first message to a driver: which cluster to join, and which shards to keep there."""

    address: str
    gateway: str
    """The gateway's id as a host."""
    opener: bytes
    """A pickled `shard.Opener`."""
    identity: bytes
    """Equal among gateways that may share shards."""
    runtime_env: dict[str, Any]
    shards: int | None
    """How many for each node. None means one for each CPU."""


class DriverStatus(NamedTuple):
    """What a driver reports each second. A `refusal` is a message and a suggestion."""

    hosts: frozenset[str] = frozenset()
    """The host ids of the shards that are open and answer."""
    nodes: int = 0
    missing: int = 0
    refusal: tuple[str, str] | None = None


class DriverProcess:
    """The gateway's handle on its driver. Every method may block, and any thread may call it."""

    def __init__(self, fallback: Bus) -> None:
        self.bus = FastPathBus(fallback, self._offer, MESSAGE_MAX)
        self._driver: _Driver | None = None
        self._lock, self._closed = threading.Lock(), False
        self._snapshot: IO[bytes] | None = None
        """A file with no name, in which the first driver keeps the code for those after it."""

    @property
    def status(self) -> DriverStatus | None:
        """None while the cluster is not heard from."""
        driver = self._driver
        return driver.status if driver and driver.silence() < _STALE_SECONDS else None

    def ensure_running(self, config: DriverConfig, private: PrivateCluster | None) -> None:
        """Starts a driver unless a healthy one runs, and the head too of a `private` cluster."""
        with self._lock:
            if self._closed or (self._driver and self._driver.is_healthy()):
                return
            if self._driver:
                self._driver.end()
            if private and not private.is_up():
                private.start_head()
            variables = private.environment() if private else environment_for(config.address)
            self._snapshot = self._snapshot or tempfile.TemporaryFile()  # noqa: SIM115
            self._driver = _Driver(config, variables, self.bus, self._snapshot)

    def close(self, timeout: float) -> None:
        """Waits for the shards to stop, unless they have another gateway."""
        with self._lock:
            self._closed = True
        if driver := self._driver:
            if self.status and driver.send(None):
                with suppress(subprocess.TimeoutExpired):
                    driver.process.wait(timeout)
            driver.end()
        if self._snapshot:
            self._snapshot.close()

    def _offer(self, host: str, message: bytes) -> bool:
        driver, status = self._driver, self.status
        return bool(driver and status and host in status.hosts and driver.send((host, message)))


def environment_for(address: str) -> dict[str, str]:
    """The environment in which to join a cluster. Ray would try an absent one for minutes."""
    place = urlsplit(f"//{address}")
    try:
        with socket.create_connection(
            (place.hostname, place.port or 0), _CONNECT_SECONDS
        ) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                _check_is_grpc(connection)
    except OSError as error:
        raise CannotStart(
            f"No Ray cluster answers at {address}: {error}.",
            "Start its head, or leave ray_address out for a private cluster on this machine.",
        ) from None
    return (ON_LOOPBACK if place.hostname in (LOOPBACK, "localhost") else {}) | dict(os.environ)


def _check_is_grpc(connection: socket.socket) -> None:
    """A head speaks gRPC, and its default port is Redis's. Silence may be a busy head's."""
    with suppress(TimeoutError):
        connection.sendall(_HTTP2_PREFACE)
        with connection.makefile("rb") as answer:
            if answer.read(4)[3:] != _HTTP2_SETTINGS:
                raise ConnectionError("what listens there is not Ray's head")


class _Driver:
    """One run of the process, and the thread that reads from it."""

    def __init__(
        self, config: DriverConfig, variables: dict[str, str], bus: FastPathBus, snapshot: IO[bytes]
    ) -> None:
        self._pipe, theirs = Pipe()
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
        self.status: DriverStatus | None = None
        self._received_at, self._sending = time.monotonic(), threading.Lock()
        threading.Thread(
            target=self._listen, args=(config, bus), name="tenure-ray", daemon=True
        ).start()

    def silence(self) -> float:
        return time.monotonic() - self._received_at

    def is_healthy(self) -> bool:
        timeout = _SILENT_SECONDS if self.status else _JOIN_SECONDS
        return not self._pipe.closed and self.silence() < timeout

    def send(self, message: object) -> bool:
        with self._sending, suppress(OSError):
            self._pipe.send(message)
            return True
        return False

    def end(self) -> None:
        self.process.kill()
        self.process.wait()

    def _listen(self, config: DriverConfig, bus: FastPathBus) -> None:
        self.send(config)
        with suppress(EOFError, OSError):
            while True:
                if isinstance(received := self._pipe.recv(), DriverStatus):
                    self.status, self._received_at = received, time.monotonic()
                else:
                    bus.receive(received)
        why = "Ray's driver has ended.", "What it wrote to stderr may say why."
        self.status = DriverStatus(refusal=(self.status and self.status.refusal) or why)
        self._received_at = time.monotonic()
        with self._sending:
            self._pipe.close()
