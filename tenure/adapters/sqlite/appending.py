"""A group commit as one statement, so that it lets go of the GIL once.

Getting the GIL back can take 5 ms beside a busy thread. In one step, SQLite does all of a commit's
work while the agents go on with theirs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import apsw
from pydantic_core import to_json

from tenure.ports.store import Append, require_tenant

CHANGES = Path(__file__).with_name("changes.sql")

_WIDTH = 14
_ROWS_A_STATEMENT = 512
"""apsw keeps no statement prepared whose text is over 16 KiB."""
_BLANKS = [(None,) * count for count in range(_WIDTH)]


def append(writer: apsw.Connection, appends: Sequence[Append]) -> list[bool]:
    """Heads hardly ever move on SQLite, so it looks for those that have only if one has."""
    try:
        _insert(writer, _changes(appends))
        return [True] * len(appends)
    except apsw.ConstraintError:
        settled = [_settled(writer, each) for each in appends]
    fresh = [each for each, outcome in zip(appends, settled, strict=True) if outcome is None]
    _insert(writer, _changes(fresh))
    return [outcome is not False for outcome in settled]


def _settled(writer: apsw.Connection, append: Append) -> bool | None:
    """True if it is in the log already, False if its head has moved, and otherwise None."""
    head = "SELECT epoch, last_seq, batch FROM heads WHERE tenant = ? AND session = ?"
    epoch, last_seq, batch = writer.execute(head, append.key).get or (0, 0, None)
    if batch == append.batch:
        return True
    return None if (epoch, last_seq) == append.after[:2] else False


def _changes(appends: Sequence[Append]) -> list[Any]:
    """The rows for the view, end to end."""
    cells: list[Any] = []
    blank5, blank7, blank8 = _BLANKS[5], _BLANKS[7], _BLANKS[8]
    for key, batch, after, head, events, rows, summary, checkpoint, clear, set_aside in appends:
        tenant, id = key
        cells += "head", require_tenant(tenant), id, *after[:2], *head[:3], batch, *blank5
        if clear or set_aside:
            cells += "removal", tenant, id, *(set_aside or (None, None)), clear, *blank8
        for event in events:
            cells += "event", tenant, id, *event, *blank7
        for row in rows:
            cells += "record", tenant, id, *row, *blank7
        if summary:
            cells += "summary", tenant, id, *summary[:-1], to_json(summary.metadata)
        if checkpoint:
            cells += "checkpoint", tenant, id, *checkpoint, *blank7
    return cells


def _insert(writer: apsw.Connection, cells: list[Any]) -> None:
    """Row counts are rounded up to a power of two, so that few statements are ever prepared."""
    most = _ROWS_A_STATEMENT * _WIDTH
    if len(cells) > most:
        with writer:
            for start in range(0, len(cells), most):
                _insert(writer, cells[start : start + most])
    elif cells:
        rows = 1 << (len(cells) // _WIDTH - 1).bit_length()
        writer.execute(_statement(rows), cells + [None] * (rows * _WIDTH - len(cells)))


@cache
def _statement(rows: int) -> str:
    values = ",".join([f"({','.join('?' * _WIDTH)})"] * rows)
    return f"INSERT INTO changes SELECT * FROM (VALUES {values}) WHERE column1 NOTNULL"
