"""Writes the SQL that lists or counts sessions, or lists decisions, for either database.

Neither planner knows how rare a word or a prefix is, and a wrong guess reads every session. So each
filter that has an index is first asked whether it leaves only a few. If one does, those few are
read and sorted. Otherwise matches are common, and reading sessions in order soon fills the page.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from tenure.kernel.states import HELD
from tenure.ports.store import AFTER_ALL_IDS, AuditQuery, SessionQuery

FEW = 5000
_PAGES_GLANCED_AT = 5

_ORDERS = {"id": "s.session", "recent": "s.updated_at DESC, s.session DESC"}

_Source: TypeAlias = Callable[[object], str]
"""Writes a subquery of ids, given how many are enough or NULL."""


class SqlDialect(NamedTuple):
    """What the databases write differently. Each `{}` stands for a parameter or a subquery."""

    schema: str
    parameter: str
    """The sign before a parameter's number."""
    among: str
    """The table of sessions as `s`, and the start of a WHERE that keeps those of a subquery."""
    by_state: str
    """What follows that table's name to have it read by its index of states."""
    having_terms: str
    """Selects the `session` of each entry that has all of the terms. It may stop at `{most}`."""
    has_terms: str
    """Whether the entry `x` has all of the terms."""
    contains: str
    """Whether a decision's `words` have some text in them."""
    encode_terms: Callable[[Sequence[int]], Any]
    is_held: str = f"s.substate = '{HELD}'"


class ListingSql:
    """One query of one tenant. `run` takes a statement and its parameters, and gives its rows."""

    def __init__(
        self,
        dialect: SqlDialect,
        run: Callable[[str, Sequence[Any]], list[Any]],
        encode: Callable[[str], Any],
        tenant: str,
        query: SessionQuery,
        terms: Sequence[int],
    ) -> None:
        self._dialect, self._run, self._encode = dialect, run, encode
        self._tenant, self._query, self._terms = tenant, query, terms
        self._values: list[Any] = []

    def page(self, limit: int) -> list[Any]:
        """The rows of the table of sessions, each with the body of its title's row."""
        # An index is slowest for the commonest terms, which the next few sessions have anyway.
        if self._terms:
            rows = self._page(lambda most: self._next(limit * _PAGES_GLANCED_AT), limit)
            if len(rows) == limit:
                return rows
        return self._page(next(filter(self._leaves_few, self._sources()), None), limit)

    def count(self) -> int:
        source = next(filter(self._leaves_few, self._sources()), None)
        return int(self._execute(f"SELECT count(*) FROM {self._rows(source)}")[0][0])

    def _page(self, source: _Source | None, limit: int) -> list[Any]:
        order, schema = _ORDERS[self._query.order], self._dialect.schema
        return self._execute(
            f"SELECT *, (SELECT body FROM {schema}records AS r WHERE {_same_session('r')}"
            f" AND kind = 'about' AND id = 'title') FROM (SELECT s.* FROM {self._rows(source)}"
            f" ORDER BY {order} LIMIT {self._value(limit)}) AS s ORDER BY {order}"
        )

    def _next(self, count: int) -> str:
        """A subquery of the ids that come next in the wanted order."""
        ids = self._select(f"session FROM {self._dialect.schema}sessions AS s", self._in_order())
        return f"{ids} ORDER BY {_ORDERS[self._query.order]} LIMIT {self._value(count)}"

    def _sources(self) -> Iterator[_Source]:
        """For each filter with an index that is not in the wanted order: a subquery of its ids."""
        query, schema = self._query, self._dialect.schema
        is_searched = bool(self._terms or query.outcome)

        def sessions(conditions: Callable[[], list[str]]) -> _Source:
            return lambda most: self._select(f"session FROM {schema}sessions AS s", conditions())

        if query.prefix and (query.order != "id" or is_searched):
            yield sessions(self._in_prefix)
        if self._terms:
            yield lambda most: self._dialect.having_terms.format(self._terms_value(), most=most)
        if query.outcome:
            yield lambda most: self._select(
                f"session FROM {schema}search_endings AS s", self._ended()
            )
        elif query.order == "id" and (query.since, query.until) != (None, None):
            yield sessions(lambda: self._in_time("s.updated_at", query.until))
        if query.state not in (None, "IDLE"):
            yield sessions(self._in_state)

    def _leaves_few(self, source: _Source) -> bool:
        return bool(
            self._execute(f"SELECT count(*) FROM ({source(FEW)} LIMIT {FEW}) AS c")[0][0] < FEW
        )

    def _rows(self, source: _Source | None) -> str:
        """A FROM and a WHERE clause that apply every filter."""
        query, dialect, schema = self._query, self._dialect, self._dialect.schema
        is_by_state = query.state not in (None, "IDLE") and query.order == "id"
        start = f"{schema}sessions AS s {dialect.by_state * is_by_state} WHERE"
        start = dialect.among.format(source("NULL")) if source else start
        wanted = [f"s.tenant = {self._text(self._tenant)}", *self._in_order(), *self._in_state()]
        if not query.archived:
            wanted.append("NOT s.archived")
        if query.agent is not None:
            wanted.append(f"s.agent = {self._text(query.agent)}")
        # An index on a plain column would tempt the planner away from the wanted order.
        if query.order == "recent":
            wanted += self._in_prefix("(s.session || '')")
        elif not query.outcome:
            wanted += self._in_time("(s.updated_at + 0)", query.until)
        if query.outcome:
            ended = " AND ".join([_same_session("n"), *self._ended("n.ended_at")])
            wanted.append(f"(SELECT true FROM {schema}search_endings AS n WHERE {ended} LIMIT 1)")
        if self._terms:
            has = dialect.has_terms.format(self._terms_value())
            wanted.append(
                f"(SELECT {has} FROM {schema}search_entries AS x WHERE {_same_session('x')})"
            )
        return f"{start} {' AND '.join(wanted)}"

    def _select(self, what: str, conditions: list[str]) -> str:
        tenant = f"s.tenant = {self._text(self._tenant)}"
        return f"SELECT {what} WHERE {' AND '.join([tenant, *conditions])}"

    def _in_order(self) -> list[str]:
        """The bounds on the column of the order. Of two on one side, SQLite may take the looser."""
        query, until = self._query, self._query.until
        if query.order == "id":
            if query.after < query.prefix:
                return self._in_prefix()
            end = self._text(query.prefix + AFTER_ALL_IDS)
            return [f"s.session > {self._text(query.after)}", f"s.session <= {end}"]
        bounds = []
        if (at := query.after_updated_at) is not None:
            cursor = f"{self._value(at)}, {self._text(query.after)}"
            bounds.append(f"(s.updated_at, s.session) < ({cursor})")
            until = None if until is None or at < until else until
        return bounds if query.outcome else bounds + self._in_time("s.updated_at", until)

    def _in_prefix(self, column: str = "s.session") -> list[str]:
        if not (prefix := self._query.prefix):
            return []
        return [f"{column} BETWEEN {self._text(prefix)} AND {self._text(prefix + AFTER_ALL_IDS)}"]

    def _in_state(self) -> list[str]:
        if (state := self._query.state) is None:
            return []
        if state == HELD:
            return ["s.state = 'PAUSED'", "s.state <> 'IDLE'", self._dialect.is_held]
        # SQLite uses a partial index only if the statement repeats its condition.
        return [f"s.state = {self._value(state)}", *["s.state <> 'IDLE'"] * (state != "IDLE")]

    def _in_time(self, column: str, until: float | None) -> list[str]:
        bounds = (">=", self._query.since), ("<", until)
        return [f"{column} {sign} {self._value(at)}" for sign, at in bounds if at is not None]

    def _ended(self, column: str = "s.ended_at") -> list[str]:
        query = self._query
        return [f"outcome = {self._value(query.outcome)}", *self._in_time(column, query.until)]

    def _terms_value(self) -> str:
        return self._value(self._dialect.encode_terms(self._terms))

    def _text(self, text: str) -> str:
        return self._value(self._encode(text))

    def _value(self, value: object) -> str:
        """Adds a parameter to the statement that is being written."""
        self._values.append(value)
        return f"{self._dialect.parameter}{len(self._values)}"

    def _execute(self, sql: str) -> list[Any]:
        values, self._values = self._values, []
        return self._run(sql, values)


def decisions_sql(
    dialect: SqlDialect, encode: Callable[[str], Any], tenant: str, query: AuditQuery, limit: int
) -> tuple[str, list[Any]]:
    """The statement of `SessionStore.decisions`, and its parameters."""
    wanted: list[tuple[Any, ...]] = [
        ("tenant = {}", encode(tenant)),
        ("session = {}", query.session and encode(query.session)),
        ("decision = {}", query.decision),
        ("decided_at >= {}", query.since),
        ("decided_at < {}", query.until),
        *((dialect.contains, encode(word)) for word in (query.text or "").split()),
    ]
    if query.after:
        time, session, seq = query.after
        wanted.append(("(decided_at, session, seq) < ({}, {}, {})", time, encode(session), seq))
    wanted = [each for each in wanted if each[1] is not None]
    values = [*(value for _, *its in wanted for value in its), limit]
    sql = (
        f"SELECT decided_at, session, seq FROM {dialect.schema}search_decisions"
        f" WHERE {' AND '.join(each[0] for each in wanted)}"
        " ORDER BY decided_at DESC, session DESC, seq DESC LIMIT {}"
    )
    return sql.format(*(f"{dialect.parameter}{n + 1}" for n in range(len(values)))), values


def _same_session(table: str) -> str:
    return f"{table}.tenant = s.tenant AND {table}.session = s.session"
