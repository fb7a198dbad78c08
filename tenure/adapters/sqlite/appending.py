"""A group commit as one statement, so that it lets go of the GIL once.

Getting the GIL back can take 5 ms beside a busy thread. In one step, SQLite does all of a commit's
work while the agents go on with theirs.
"""

from __future__ import annotations

from collections.abc import Sequence

import apsw
from msgspec import Raw, json
from pydantic_core import to_json

from tenure.adapters.sqlite.tombstones import Tombstones
from tenure.kernel.errors import InvalidArgument
from tenure.ports.store import Append, require_tenant

_COMMIT = f"INSERT INTO commits VALUES ({'jsonb(CAST(? AS TEXT)), ' * 7}?, ?)"
_to_json = json.Encoder(enc_hook=lambda value: Raw(to_json(value))).encode
"""The hook is for subclasses of str, which msgspec does not take."""
_HEAD = "SELECT last_seq, epoch, batch FROM heads WHERE tenant = ? AND session = ?"
_INPUT = "SELECT 1 FROM records WHERE tenant = ? AND session = ? AND kind = 'inputs' AND id = ?"


def append(
    writer: apsw.Connection, tombstones: Tombstones, appends: Sequence[Append], number: int
) -> list[bool]:
    """`EventLog.append`, as the commit of this `number`.

    Appends are seldom refused, so it looks at them one by one only after one has been.
    """
    try:
        _commit(writer, _columns(tombstones, appends), number)
        return [True] * len(appends)
    except apsw.ConstraintError:
        settled = [_settled(writer, tombstones, each) for each in appends]
    fresh = [each for each, outcome in zip(appends, settled, strict=True) if outcome is None]
    _commit(writer, _columns(tombstones, fresh), number)
    return [outcome is not False for outcome in settled]


def _settled(writer: apsw.Connection, tombstones: Tombstones, append: Append) -> bool | None:
    """True if it is in the log already, False if it must be refused, and otherwise None."""
    found = writer.execute(_HEAD, append.key).get
    last_seq, epoch, batch = found or (0, *tombstones.find(append.key))
    if batch == append.batch:
        return True
    duplicate = any(writer.execute(_INPUT, (*append.key, id)).get for id in append.new_inputs)
    return False if duplicate or (epoch, last_seq) != append.after[:2] else None


def _commit(writer: apsw.Connection, columns: list[bytes | bytearray], number: int) -> None:
    try:
        writer.execute(_COMMIT, (*columns, number))
    except apsw.TooBigError:
        raise InvalidArgument(
            "A commit may hold at most 1 GB, not counting blobs.",
            "If this is an import, prune the session before you export it.",
        ) from None


def _columns(tombstones: Tombstones, appends: Sequence[Append]) -> list[bytes | bytearray]:
    """The columns of the view in `commits.sql`, but for the commit's number."""
    lists: tuple[list[tuple[object, ...]], ...] = [], [], [], [], [], [], []
    heads, inputs, removals, events, records, summaries, checkpoints = lists
    bodies = bytearray(1)  # To `substr`, an empty blob is NULL.
    for key, batch, after, head, stored, rows, summary, saved, clear, aside, new_inputs in appends:
        tenant, id = key
        tombstone = None if after.last_seq else tombstones.digest(key)
        heads.append((require_tenant(tenant), id, *head[:3], batch, *after[:2], tombstone))
        for input_id in new_inputs:
            inputs.append((tenant, id, input_id))
        if clear or aside:
            removals.append((tenant, id, *(aside or (None, None)), clear))
        for seq, type, body, checksum in stored:
            events.append((tenant, id, seq, type, checksum, len(bodies), len(body)))
            bodies += body
        for table, row_id, body, is_open in rows:
            records.append((tenant, id, table, row_id, is_open, len(bodies), len(body)))
            bodies += body
        if summary:
            body = to_json(summary.metadata)
            summaries.append((tenant, id, *summary[:10], len(bodies), len(body), *summary[11:]))
            bodies += body
        if saved:
            seq, type, body, checksum = saved
            checkpoints.append((tenant, id, seq, type, checksum, len(bodies), len(body)))
            bodies += body
    # A `wake_at` may be infinite, which msgspec would write as null.
    return [*map(_to_json, lists[:5]), to_json(summaries), _to_json(checkpoints), bodies]
