"""The access log: every change to what extensions may do, for all hosts of a store."""

from __future__ import annotations

from collections.abc import Iterable

from tenure.ports.store import AccessLog


def append(log: AccessLog, after: int, body: bytes) -> bool:
    """Adds an entry, unless another has been added since the seq `after`."""
    log.log_access(after + 1, body)
    return log.access_log(after + 1)[:1] == [(after + 1, body)]


def merge(log: AccessLog, bodies: Iterable[bytes]) -> None:
    """Adds those of another store's entries that this one lacks."""
    entries = log.access_log(1)
    last, known = entries[-1][0] if entries else 0, {body for _, body in entries}
    for body in bodies:
        if body not in known:
            while not append(log, last, body):
                last += 1
            last += 1
