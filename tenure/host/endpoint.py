"""`endpoint.json`, by which a running host is found through its home."""

from __future__ import annotations

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from tenure.host.settings import Settings

FILE = "endpoint.json"
ANY_LOCAL_PORT = "127.0.0.1:0"

_SOCKET_PATH_MAX = 100


class Endpoint(NamedTuple):
    """Where a host listens, and its owner's token."""

    url: str | None
    token: str
    pid: int
    socket: str | None = None
    certificate: str | None = None

    @contextmanager
    def published(self, home: Path) -> Iterator[None]:
        """Writes the file, and holds a lock on it, which tells it from one that a crash left."""
        path = home.absolute() / FILE
        with NamedTemporaryFile("w", dir=home, prefix=".endpoint-", delete=False) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            json.dump({k: v for k, v in self._asdict().items() if v is not None}, file)
            file.flush()
            Path(file.name).replace(path)
            try:
                yield
            finally:
                if find_endpoint(path.parent) == self:  # Hosts on PostgreSQL may share a home.
                    path.unlink()


def find_endpoint(home: Path) -> Endpoint | None:
    """The endpoint of the host that is serving this home, or None if none is."""
    with suppress(FileNotFoundError, NotADirectoryError), (home / FILE).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return Endpoint(*map(json.load(file).get, Endpoint._fields))
    return None


def reachable(settings: Settings) -> Settings:
    """Settings by which the home's owner can reach the host, in the way that starts soonest."""
    if settings.listen or settings.socket:
        return settings
    socket = settings.home.absolute() / "socket"
    if settings.store or len(bytes(socket)) > _SOCKET_PATH_MAX:
        return replace(settings, listen=ANY_LOCAL_PORT)
    return replace(settings, socket=socket)
