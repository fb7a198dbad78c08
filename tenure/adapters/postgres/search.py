"""The search index on PostgreSQL: an array of terms for each session, under a GIN index."""

from __future__ import annotations

from collections.abc import Sequence

from tenure.adapters.listing import SqlDialect
from tenure.adapters.postgres.arrays import BIGINT, FLOAT, TEXT, USERS_TEXT, columns
from tenure.adapters.postgres.database import Database
from tenure.ports.store import IndexEntry

DIALECT = SqlDialect(
    schema="tenure.",
    parameter="$",
    among="tenure.sessions AS s WHERE s.session = ANY(ARRAY({})) AND",
    by_state="",
    having_terms="SELECT session FROM tenure.having_terms({}, {most}) AS session",
    has_terms="x.terms @> {}::bigint[]",
    contains="position({} IN words) > 0",
    encode_terms=BIGINT,
)


def index(database: Database, entries: Sequence[IndexEntry]) -> list[bool]:
    ordered = sorted(entries, key=lambda entry: entry.key)
    rows, terms = [], list[int]()
    for key, first, after, seq, its_terms, *_ in ordered:
        rows.append((*key, first.seq, first.checksum, after, seq, len(terms) + 1, len(its_terms)))
        terms += its_terms
    endings = [(at, *ending) for at, entry in enumerate(ordered, 1) for ending in entry.endings]
    arrays = *columns(rows, USERS_TEXT, USERS_TEXT, *[BIGINT] * 6), BIGINT(terms)
    decisions = [(at, *each) for at, entry in enumerate(ordered, 1) for each in entry.decisions]
    ((taken,),) = database.run(
        "index",
        *arrays,
        *columns(endings, BIGINT, TEXT, FLOAT),
        *columns(decisions, BIGINT, BIGINT, FLOAT, TEXT, USERS_TEXT),
    )
    by_key = {entry.key: outcome for entry, outcome in zip(ordered, taken, strict=True)}
    return [by_key[entry.key] for entry in entries]
