"""Listing and search: how soon a page comes from a store of a million sessions."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg

import tenure
from benchmarks.harness import Benchmark, Case, Figures, Target, servers
from benchmarks.harness.gauges import p95, timed
from benchmarks.harness.load import ask, echo
from benchmarks.harness.stores import copy_session, key_of, open_ports
from tenure.journal.search import indexing, terms
from tenure.ports.store import Append, Head, IndexEntry

_LOOKS, _PAGE, _SESSIONS_A_COMMIT = 20, 50, 2000
_SESSIONS_A_USER, _INDEXED_FROM_LOGS = 100, 5000
_START = 1_700_000_000.0


def _queries(sessions: int) -> dict[str, dict[str, Any]]:
    recent, middle = {"order": "recent"}, _START + sessions / 2
    return {
        "by id": {"after": f"u{sessions // _SESSIONS_A_USER // 2:05}/"},
        "recent": recent,
        "prefix": recent | {"prefix": "u00007/"},
        "agent": recent | {"agent": "agent-1"},
        "rare agent": recent | {"agent": "rare"},
        "metadata": recent | {"metadata": {"user": "u00007"}},
        "time": {"since": middle, "until": middle + 600},
        "outcome": recent | {"outcome": "failed", "since": middle, "until": middle + 86400},
        "one user's threads": recent | {"prefix": "u00007/", "top_level": True},
        "rare word": recent | {"text": "order77"},
        "word in 1 of 100": recent | {"text": "topic7"},
        "word in all": recent | {"text": "hello"},
        "Chinese": recent | {"text": "退款"},
        "one user's word": recent | {"text": "hello", "prefix": "u00007/"},
    }


def _fill(sessions: int, **settings: Any) -> None:
    """Copies one session's log under many ids, each with a summary and an entry of its own.

    The entries are stored directly, since reading a million logs would take most of the time.
    """
    with open_ports(**settings) as ports:
        store, model = ports.store, key_of("model")
        head, summary = store.head(model), store.summary(model)
        events = store.events(model, 0, 1)
        assert summary
        for first in range(0, sessions, _SESSIONS_A_COMMIT):
            appends, entries = [], []
            for n in range(first, min(sessions, first + _SESSIONS_A_COMMIT)):
                user, at = f"u{n % (sessions // _SESSIONS_A_USER):05}", _START + n
                key, metadata = key_of(f"{user}/{n:07}"), {"user": user}
                agent = f"agent-{n % 4}" if n else "rare"
                own = summary._replace(agent=agent, updated_at=at, metadata=metadata)
                appends.append(Append(key, "copy", Head(), head, events, summary=own))
                text = f"Hello, order{n} is about topic{n % 100}. {'我想申请退款' * (n % 10 == 0)}"
                found = terms.of_content(key.tenant, text)
                found |= terms.of_facts(key.tenant, own.agent, metadata, (), top_level=True)
                ending = "failed" if n % 50 == 0 else "succeeded", at
                entries.append(IndexEntry(key, events[0], 0, head.last_seq, found, [ending]))
            assert all(store.append(appends)) and all(store.index(entries))


@contextmanager
def _store(postgres: bool) -> Iterator[dict[str, Any]]:
    if not postgres:
        yield {}
        return
    with servers.postgres() as server:
        yield {"store": server}


async def pages(sessions: int, postgres: bool) -> Figures:
    with _store(postgres) as settings:
        async with tenure.open(echo, **settings) as runtime:
            await ask(runtime.session("model"), "Hello, where is the parcel that I ordered?")
        copy_session("model", sample := min(sessions, _INDEXED_FROM_LOGS), **settings)
        with open_ports(**settings) as ports:
            started = time.perf_counter()
            indexing.index_all(ports.store, ports.blobs)
            figures = {"sessions indexed/s": sample / (time.perf_counter() - started)}
        _fill(sessions, **settings)
        if postgres:
            with psycopg.connect(settings["store"], autocommit=True) as connection:
                connection.execute("VACUUM ANALYZE")
        async with tenure.open(echo, **settings) as runtime:
            for name, query in _queries(sessions).items():
                timings = list[float]()
                for _ in range(_LOOKS):
                    with timed(timings):
                        assert await runtime.sessions(limit=_PAGE, **query), name
                figures[f"{name} p95 ms"] = p95(timings)
            with timed(timings := list[float]()):
                assert await runtime.count_sessions() > sessions
    return figures | {"count of all ms": p95(timings * 2)}


BENCHMARKS = [
    Benchmark(
        "pages",
        "A page of 50 sessions, out of 1,000,000",
        [
            Case("SQLite", pages, sessions=1_000_000, postgres=False),
            Case("PostgreSQL", pages, sessions=1_000_000, postgres=True),
        ],
        [Target(f"{name} p95 ms", at_most=100) for name in _queries(0)],
        rounds=1,
        timeout=1800,
        default=False,
    ),
]
