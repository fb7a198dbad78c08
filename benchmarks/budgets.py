"""The embedded runtime's budgets, and its journal beside the bare SQLite driver."""

import statistics
import time
from collections.abc import Callable, Sequence

import apsw

import tenure
from benchmarks import compare
from benchmarks.harness import Benchmark, Case, Figures, Target
from benchmarks.harness.gauges import p95, peak_memory_mb, timed
from benchmarks.harness.load import (
    admit,
    ask,
    echo,
    fan_out,
    for_each,
    grow,
    one_step,
    output,
    rendezvous,
)
from benchmarks.harness.stores import key_of, open_ports
from tenure.actors.wiring import Ports
from tenure.journal import codec, loading, writing
from tenure.kernel.events import ItemCompleted
from tenure.ports.store import Head

_SAMPLES, _STARTS = 300, 100
_PAYLOAD = {"result": "x" * 1130}  # With its envelope, an event of 1.2 KB.
_SESSIONS_A_BATCH, _EVENTS_A_SESSION, _BATCHES = 64, 8, 100


def cold_start() -> Figures:
    """Each start makes a new home."""
    timings = [compare.time_to_first_result("tenure", home=f"home-{n}") for n in range(_STARTS)]
    return _spread(timings)


async def admission() -> Figures:
    """From `send` to the receipt, for a new session's first input."""
    timings: list[float] = []
    async with tenure.open(echo) as runtime:
        for number in range(_SAMPLES):
            session = runtime.session(str(number))
            with timed(timings):
                input_id = await admit(session, "hello")
            await output(session, input_id)
    return _spread(timings)


async def ownership() -> Figures:
    """Loading a session that another host left, and the commit that raises its epoch."""
    async with tenure.open(echo) as runtime:
        await for_each(_SAMPLES, lambda name: ask(runtime.session(name), "hello"))
    timings: list[float] = []
    with open_ports() as ports:
        for number in range(_SAMPLES):
            key = key_of(str(number))
            with timed(timings):
                head = loading.load(ports.store, ports.blobs, key).head
                claim = Head(head.epoch + 1, head.last_seq, "new host")
                _commit(ports, [writing.Write(key, "claim", head, claim)])
    return _spread(timings)


def append() -> Figures:
    timings: list[float] = []
    with open_ports() as ports:
        for seq in range(_SAMPLES):
            with timed(timings):
                _commit(ports, [_write("session", seq, 1)])
    return _spread(timings)


def journal_appends() -> Figures:
    """Encoding, checksums, the check of each session's epoch and last seq, and the commit."""
    batches = _batches()
    with open_ports() as ports:
        return _events_a_second(lambda number: _commit(ports, batches[number]))


def bare_appends() -> Figures:
    """The same rows, encoded beforehand, into a table with the same index."""
    batches = [
        [(*write.key, *codec.encode(event)) for write in batch for event in write.events]
        for batch in _batches()
    ]
    database = apsw.Connection("bare.db")
    database.pragma("journal_mode", "wal")
    database.pragma("synchronous", "full")
    database.pragma("fullfsync", True)
    database.execute(
        "CREATE TABLE events"
        " (tenant, session, seq, type, body, checksum, UNIQUE (tenant, session, seq))"
    )

    def commit(number: int) -> None:
        with database:
            database.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", batches[number])

    return _events_a_second(commit)


async def replay(events: int) -> Figures:
    """Reads and folds the whole log, as when there is no checkpoint."""
    async with tenure.open(fan_out) as runtime:
        length = await grow(runtime.session("long"), events)
    key, timings = key_of("long"), list[float]()
    with open_ports() as ports:
        for _ in range(20):
            with timed(timings):
                loaded = loading.replay(ports.store, ports.blobs, key, ports.store.head(key))
            assert loaded.session.seq == length
    return _spread(timings)


async def running_at_once(turns: int) -> Figures:
    """No turn's step returns until every turn is inside its own."""
    timings: list[float] = []
    async with tenure.open(one_step(rendezvous(turns))) as runtime:
        with timed(timings):
            await for_each(turns, lambda name: ask(runtime.session(name), "go"), at_once=turns)
    return {"turns": turns, "ms for all": timings[0], "peak MB": peak_memory_mb()}


def _write(session_id: str, after: int, count: int) -> writing.Write:
    events = [
        tenure.Event(session_id, seq, ItemCompleted.TYPE, _PAYLOAD, time.time(), "runtime")
        for seq in range(after + 1, after + count + 1)
    ]
    before = Head(1, after, "host") if after else Head()
    return writing.Write(
        key_of(session_id), str(after), before, Head(1, after + count, "host"), events
    )


def _batches() -> list[list[writing.Write]]:
    size = _EVENTS_A_SESSION
    return [
        [_write(str(session), number * size, size) for session in range(_SESSIONS_A_BATCH)]
        for number in range(_BATCHES)
    ]


def _commit(ports: Ports, writes: Sequence[writing.Write]) -> None:
    assert all(writing.commit(ports.store, ports.blobs, writes))


def _events_a_second(commit: Callable[[int], None]) -> Figures:
    started, cpu = time.perf_counter(), time.process_time()
    for number in range(_BATCHES):
        commit(number)
    elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu
    events = _BATCHES * _SESSIONS_A_BATCH * _EVENTS_A_SESSION
    return {"events/s": events / elapsed, "CPU µs/event": cpu * 1e6 / events}


def _spread(timings: Sequence[float]) -> Figures:
    return {"p95 ms": p95(timings), "median ms": statistics.median(timings)}


def _budget(name: str, title: str, case: Case, ms: float, rounds: int = 3) -> Benchmark:
    return Benchmark(name, title, [case], [Target("p95 ms", at_most=ms)], rounds)


BENCHMARKS = [
    _budget("start", "Cold start to first result", Case("Tenure", cold_start), 300, rounds=1),
    _budget("admission", "Admission", Case("Tenure", admission), 15),
    _budget("ownership", "Taking ownership", Case("Tenure", ownership), 5),
    _budget("append", "One append", Case("Tenure", append), 10),
    Benchmark(
        "batches",
        "Appends of 1.2 KB events, 512 to a commit",
        [Case("Tenure", journal_appends), Case("Bare driver", bare_appends)],
        [Target("events/s", at_least=0.7, relative=True), Target("events/s", at_least=50_000)],
    ),
    _budget(
        "replay", "Full replay of 10,000 events", Case("Tenure", replay, events=10_000), 2000, 1
    ),
    Benchmark(
        "running",
        "Turns running at once, on default settings",
        [Case("Tenure", running_at_once, turns=500)],
        [Target("turns", at_least=500)],
        rounds=1,
        timeout=30,
    ),
]
