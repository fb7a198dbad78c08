"""The access log: every change to what extensions may do, for all hosts of a store.

An entry is a checksum and a JSON object. One that is damaged or missing may have been a revocation,
so the log is not used until a later `repair` entry names it.
"""

from __future__ import annotations

import hashlib
import json
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence

from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import Payload
from tenure.ports.store import AccessLog

REPAIR = "repair"

_SUM_LENGTH = 16
_Rows = Sequence[tuple[int, bytes]]


def encode(change: str, name: str, detail: str, by: str, home: str, **more: object) -> bytes:
    entry = {"id": uuid.uuid4().hex, "time": time.time(), "change": change, "name": name}
    text = json.dumps(entry | {"detail": detail, "by": by, "home": home} | more).encode()
    return _checksum(text) + text


def entries(rows: _Rows, after: int = 0) -> list[Payload]:
    """The entries of the rows that follow the seq `after`. It refuses if one is lost."""
    if lost := _lost(rows, after):
        raise DependencyUnavailable(
            f"Entry {min(lost)} of the store's access log is damaged or missing, and it may have "
            "been a revocation.",
            "Restore a backup, or run `tenure verify --repair`.",
        )
    return list(_intact(rows))


def changes(log: AccessLog) -> list[Payload]:
    """Every change, for the audit trail."""
    shown = "time", "change", "name", "detail", "by", "home"
    return [{key: entry[key] for key in shown} for entry in entries(log.access_log(1))]


def lost_entries(log: AccessLog) -> list[int]:
    """The seqs of the entries that are damaged or missing, and that no repair has dealt with."""
    return sorted(_lost(log.access_log(1), 0))


def repair(log: AccessLog, by: str, home: str) -> None:
    """Makes the log usable again, with an entry that revokes all that it names."""
    is_logged = False
    while not is_logged:
        rows = log.access_log(1)
        latest = max(time.time(), *(entry["time"] + 1e-3 for entry in _intact(rows)), 0)
        detail, lost = "entries were lost, so every extension is revoked", _lost(rows, 0)
        body = encode(REPAIR, "*", detail, by, home, time=latest, lost=[*lost.values()])
        is_logged = append(log, rows[-1][0] if rows else 0, body)


def append(log: AccessLog, after: int, body: bytes) -> bool:
    """Adds an entry, unless another has been added since the seq `after`."""
    log.log_access(after + 1, body)
    return log.access_log(after + 1)[:1] == [(after + 1, body)]


def merge(log: AccessLog, bodies: Iterable[bytes]) -> None:
    """Adds those of another store's entries that this one lacks."""
    rows = log.access_log(1)
    last, known = rows[-1][0] if rows else 0, {body for _, body in rows}
    for body in bodies:
        if body not in known:
            while not append(log, last, body):
                last += 1
            last += 1


def bodies(log: AccessLog) -> Iterator[bytes]:
    """What `merge` takes. A missing entry goes as a damaged one, so that the loss is not hidden."""
    return (body for _, body in _without_gaps(log.access_log(1), 0))


def _without_gaps(rows: _Rows, after: int) -> Iterator[tuple[int, bytes]]:
    for seq, body in rows:
        if seq > after + 1:
            yield after + 1, b"missing from %d to %d" % (after + 1, seq - 1)
        yield (after := seq), body


def _lost(rows: _Rows, after: int) -> dict[int, str]:
    """By seq, the name by which a repair knows each lost entry, in any store that it goes to."""
    damaged = {
        seq: _checksum(body).decode()
        for seq, body in _without_gaps(rows, after)
        if not _is_intact(body)
    }
    repaired = {name for entry in _intact(rows) for name in entry.get("lost", ())}
    return {seq: name for seq, name in damaged.items() if name not in repaired}


def _intact(rows: _Rows) -> Iterator[Payload]:
    return (json.loads(body[_SUM_LENGTH:]) for _, body in rows if _is_intact(body))


def _is_intact(body: bytes) -> bool:
    return body[:_SUM_LENGTH] == _checksum(body[_SUM_LENGTH:])


def _checksum(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest()[:_SUM_LENGTH].encode()
