"""A group commit as one statement, so that it lets go of the GIL once.

Getting the GIL back can take 5 ms beside a busy thread. In one step, SQLite does all of a commit's
work while the agents go on with theirs.
"""

from __future__ import annotations

from collections.abc import Sequence

import apsw
from pydantic_core import to_json

from tenure.adapters.sqlite.tombstones import Tombstones
from tenure.kernel.errors import InvalidArgument
from tenure.ports.store import Append, require_tenant

_COMMIT = f"INSERT INTO commits VALUES ({'jsonb(CAST(? AS TEXT)), ' * 6}?, ?)"


def append(
    writer: apsw.Connection, tombstones: Tombstones, appends: Sequence[Append], number: int
) -> list[bool]:
    """Heads hardly ever move on SQLite, so it looks for those that have only if one has."""
    try:
        _commit(writer, _columns(tombstones, appends), number)
        return [True] * len(appends)
    except apsw.ConstraintError:
        settled = [_settled(writer, tombstones, each) for each in appends]
    fresh = [each for each, outcome in zip(appends, settled, strict=True) if outcome is None]
    _commit(writer, _columns(tombstones, fresh), number)
    return [outcome is not False for outcome in settled]


def _settled(writer: apsw.Connection, tombstones: Tombstones, append: Append) -> bool | None:
    """True if it is in the log already, False if its head has moved, and otherwise None."""
    head = "SELECT last_seq, epoch, batch FROM heads WHERE tenant = ? AND session = ?"
    found = writer.execute(head, append.key).get
    last_seq, epoch, batch = found or (0, *tombstones.find(append.key))
    if batch == append.batch:
        return True
    return None if (epoch, last_seq) == append.after[:2] else False


def _commit(writer: apsw.Connection, columns: list[bytes | bytearray], number: int) -> None:
    try:
        writer.execute(_COMMIT, (*columns, number))
    except apsw.TooBigError:
        raise InvalidArgument(
            "A commit may hold at most 1 GB, not counting blobs.",
            "If this is an import, prune the session before you export it.",
        ) from None


def _columns(tombstones: Tombstones, appends: Sequence[Append]) -> list[bytes | bytearray]:
    lists: tuple[list[tuple[object, ...]], ...] = [], [], [], [], [], []
    heads, removals, events, records, summaries, checkpoints = lists
    bodies = bytearray(1)  # To `substr`, an empty blob is NULL.

    def place(body: bytes) -> tuple[int, int]:
        start = len(bodies) + 1
        bodies.extend(body)
        return start, len(body)

    for key, batch, after, head, sealed, rows, summary, saved, clear, aside in appends:
        tenant, id = key
        tombstone = None if after.last_seq else tombstones.digest(key)
        heads.append((require_tenant(tenant), id, *head[:3], batch, *after[:2], tombstone))
        if clear or aside:
            removals.append((tenant, id, *(aside or (None, None)), clear))
        for seq, type, body, checksum in sealed:
            events.append((tenant, id, seq, type, checksum, len(bodies) + 1, len(body)))
            bodies.extend(body)
        for row in rows:
            records.append((tenant, id, row.table, row.id, row.open, *place(row.body)))
        if summary:
            summaries.append((tenant, id, *summary[:-1], *place(to_json(summary.metadata))))
        if saved:
            checkpoints.append((tenant, id, *saved[:2], saved.checksum, *place(saved.body)))
    return [*map(to_json, lists), bodies]
