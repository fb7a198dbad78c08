"""The search index on SQLite: an FTS5 table with a row for each session, and its terms in hex.

FTS5's secure deletion rewrites a page for each term, which takes some twenty times as long as
adding it, and commits wait meanwhile. So a row is never replaced: terms are added to it and taken
from it, a few at a time. SQLite documents only the deletion of whole rows. This relies on each pair
of a term and a row being stored by itself, which `test_search_index.py` checks.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import apsw

from tenure.adapters.listing import SqlDialect
from tenure.adapters.sqlite.connections import Connections
from tenure.ports.store import IndexEntry

_TAKEN_A_COMMIT, _PAGES_MERGED_A_COMMIT = 2000, 256

_RESTS_ON = "SELECT 1 FROM events WHERE tenant = ? AND session = ? AND seq = ? AND checksum = ?"
_STORED = "SELECT id, seq, terms FROM search_entries WHERE tenant = ? AND session = ?"
_PUT = "INSERT OR REPLACE INTO search_entries VALUES (?, ?, ?, ?, ?) RETURNING id"
_ADD = "INSERT INTO search_terms (rowid, terms) VALUES (?, ?)"
_TAKE = "INSERT INTO search_terms (search_terms, rowid, terms) VALUES ('delete', ?, ?)"
"""FTS5 counts its rows, and takes a count below zero for damage. So an `_ADD` follows this one,
unless the row is gone for good."""
_MERGE = "INSERT INTO search_terms (search_terms, rank) VALUES ('merge', ?)"
_END = "INSERT OR IGNORE INTO search_endings VALUES (?, ?, ?, ?)"
_DECIDE = "INSERT OR IGNORE INTO search_decisions VALUES (?, ?, ?, ?, ?, ?)"
_DONE = """
    DELETE FROM search_backlog WHERE tenant = ?1 AND session = ?2
    AND ?3 = (SELECT last_seq FROM heads WHERE tenant = ?1 AND session = ?2)
"""
_DROPPED = "SELECT id, terms FROM search_entries WHERE tenant IS NULL LIMIT 1"
_DROP = "UPDATE search_entries SET tenant = NULL, session = NULL WHERE id = ?"


def encode(terms: Iterable[int]) -> str:
    return " ".join(map("{:016x}".format, sorted(terms)))


def decode(stored: str) -> set[int]:
    return {int(term, 16) for term in stored.split()}


def _as_list(terms: Sequence[int]) -> str:
    """The terms in a form that is both a JSON list and, without its brackets, an FTS5 query."""
    return "[" + ",".join(f'"{term:016x}"' for term in terms) + "]"


DIALECT = SqlDialect(
    schema="",
    parameter="?",
    among="(SELECT DISTINCT session FROM ({})) AS c CROSS JOIN sessions AS s"
    " WHERE s.session = c.session AND",
    by_state="INDEXED BY sessions_not_idle",
    having_terms="SELECT session FROM search_terms CROSS JOIN search_entries"
    " ON id = search_terms.rowid WHERE search_terms MATCH replace(trim({}, '[]'), ',', ' ')",
    has_terms="NOT EXISTS (SELECT 1 FROM json_each({}) WHERE NOT instr(x.terms, value))",
    contains="instr(words, {})",
    encode_terms=_as_list,
)


def index(connections: Connections, entries: Sequence[IndexEntry]) -> list[bool]:
    purge(connections)
    with connections.transaction() as writer:
        return [_put(writer, entry) for entry in entries]


def purge(connections: Connections) -> None:
    """Erases the terms of the entries that a commit or a prune has dropped."""
    while connections.read(_DROPPED, ()):
        with connections.transaction() as writer:
            room = _TAKEN_A_COMMIT
            while room > 0 and (dropped := writer.execute(_DROPPED).get):
                id, terms = dropped[0], dropped[1].split(maxsplit=room)
                writer.execute(_TAKE, (id, " ".join(terms[:room])))
                if rest := terms[room:]:
                    writer.execute(_ADD, (id, ""))
                    writer.execute("UPDATE search_entries SET terms = ? WHERE id = ?", (*rest, id))
                else:
                    writer.execute("DELETE FROM search_entries WHERE id = ?", (id,))
                room -= len(terms) or 1


def merge_some(connections: Connections) -> bool:
    """Goes on with FTS5's merges, and says whether there was anything to do."""
    with connections.transaction() as writer:
        before = writer.total_changes()
        writer.execute(_MERGE, (_PAGES_MERGED_A_COMMIT,))
        changes = writer.total_changes() - before
    return changes > 1


def _put(writer: apsw.Connection, entry: IndexEntry) -> bool:
    key, first = entry.key, entry.first
    id, seq, stored = writer.execute(_STORED, key).get or (None, 0, "")
    if seq != entry.after or not writer.execute(_RESTS_ON, (*key, first.seq, first.checksum)).get:
        return False
    old = decode(stored)
    if len(old - entry.terms) > _TAKEN_A_COMMIT:
        writer.execute(_DROP, (id,))
        id, seq, old = None, 0, set()
    id = writer.execute(_PUT, (id, *key, entry.seq, encode(entry.terms))).get
    if gone := old - entry.terms:
        writer.execute(_TAKE, (id, encode(gone)))
    if gone or not seq or entry.terms - old:
        writer.execute(_ADD, (id, encode(entry.terms - old)))
    writer.executemany(_END, [(*key, *ending) for ending in entry.endings])
    writer.executemany(_DECIDE, [(*key, *decision) for decision in entry.decisions])
    writer.execute(_DONE, (*key, entry.seq))
    return True
