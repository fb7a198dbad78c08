"""Tenure beside its peers: throughput, one turn alone, start-up, and a crash in a side effect."""

import asyncio
import contextlib
import importlib
import json
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import Benchmark, Case, Figures, Target, servers
from benchmarks.harness.gauges import cpu_seconds, p95, timed
from benchmarks.harness.runner import ROOT
from benchmarks.harness.worker import in_new_process
from benchmarks.systems import LEDGER, STEPS, RunTurn

SESSIONS = 100

_RESTATE: dict[str, Any] = {"system": "restate", "server": "restate"}


async def throughput(system: str, seconds: float = 2, **options: Any) -> Figures:
    """Workload W: 100 sessions, each sending its next turn as soon as it has the last result."""
    async with _connect(system, **options) as run_turn:
        await _converse(run_turn, 10, seconds=0)  # To warm caches and pools.
        cpu, started = cpu_seconds(), time.perf_counter()
        turns = len(await _converse(run_turn, SESSIONS, seconds))
        elapsed, cpu = time.perf_counter() - started, cpu_seconds() - cpu
    return {"turns/s": turns / elapsed, "CPU ms/turn": cpu * 1000 / turns}


def throughput_of_release(commit: str) -> Figures:
    """Workload W on another commit's package, which a new process here imports in place of ours."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "tenure"])
    subprocess.run(["tar", "-x"], input=archive, check=True)
    return in_new_process(throughput, system="tenure")


async def latency(system: str, **options: Any) -> Figures:
    async with _connect(system, **options) as run_turn:
        await _converse(run_turn, 1, seconds=0.2)
        cpu = cpu_seconds()
        timings = await _converse(run_turn, 1, seconds=1)
        cpu = cpu_seconds() - cpu
    return {
        "median ms": statistics.median(timings),
        "p95 ms": p95(timings),
        "CPU ms/turn": cpu * 1000 / len(timings),
    }


def start(system: str, server: str | None = None, **options: Any) -> Figures:
    """A new process on a store that an earlier one set up, with any server already running."""
    with _server(server) as address:
        time_to_first_result(system, address, **options)
        return {"ms": time_to_first_result(system, address, **options)}


def time_to_first_result(system: str, address: str | None = None, **options: Any) -> float:
    command, started = _program(system, "turn", server=address, **options), time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as program:
        assert program.stdout and int(program.stdout.readline()) == len(STEPS)
        return (time.perf_counter() - started) * 1000


def crash(system: str, server: str | None = None, **options: Any) -> Figures:
    """Kills the program inside its side effect, then runs it again until the turn has ended."""
    with _server(server) as address:
        options["server"] = address
        first = subprocess.run(_program(system, "checkout", recovering=False, **options))
        assert first.returncode == -signal.SIGKILL
        subprocess.run(_program(system, "checkout", recovering=True, **options), check=True)
    return {"times the effect ran": len(Path(LEDGER).read_text().splitlines())}


async def _converse(run_turn: RunTurn, sessions: int, seconds: float) -> list[float]:
    """Times every turn. Each session has at least one, and each result is checked."""
    timings: list[float] = []
    deadline = time.perf_counter() + seconds

    async def converse(session: str) -> None:
        number = 0
        while number == 0 or time.perf_counter() < deadline:
            with timed(timings):
                result = await run_turn(session, number)
            number += len(STEPS)
            assert result == number

    await asyncio.gather(*(converse(f"session-{n}") for n in range(sessions)))
    return timings


@contextlib.asynccontextmanager
async def _connect(
    system: str, server: str | None = None, settings: dict[str, Any] | None = None, **options: Any
) -> AsyncIterator[RunTurn]:
    module = importlib.import_module(f"benchmarks.systems.{system}")
    with _server(server, **settings or {}) as address:
        async with module.connect(address, **options) as run_turn:
            yield run_turn


def _server(name: str | None, **settings: Any) -> contextlib.AbstractContextManager[str | None]:
    return getattr(servers, name)(**settings) if name else contextlib.nullcontext()


def _program(system: str, job: str, **arguments: Any) -> list[str]:
    return [sys.executable, "-m", "benchmarks.systems", system, job, json.dumps(arguments)]


def _on_sqlite(measure: Callable[..., Any]) -> list[Case]:
    """The peers' options are the best of those in `tuning`."""
    return [
        Case("Tenure", measure, system="tenure"),
        Case("DBOS", measure, system="dbos", threads=1),
        Case("LangGraph", measure, system="langgraph", threads=1),
        Case("Temporal", measure, system="temporal", server="temporal"),
    ]


BENCHMARKS = [
    Benchmark(
        "sqlite",
        "Workload W on SQLite",
        _on_sqlite(throughput),
        [Target("turns/s", at_least=15, relative=True)],
    ),
    Benchmark(
        "restate",
        "Workload W with callers' own input ids, beside Restate",
        [
            Case("Tenure, embedded", throughput, system="tenure", input_ids=True),
            Case("Restate", throughput, **_RESTATE, input_ids=True),
        ],
        [Target("turns/s", at_least=2.5, relative=True)],
        isolated=True,
    ),
    Benchmark(
        "restate-sidecar",
        "Workload W through the sidecar, beside Restate",
        [
            Case("Tenure, WebSocket", throughput, system="tenure", server="sidecar"),
            Case("Restate", throughput, **_RESTATE),
        ],
        [Target("turns/s", at_least=1.5, relative=True)],
        isolated=True,
    ),
    Benchmark(
        "release",
        "Workload W on SQLite, beside release 0.1.0",
        [
            Case("Tenure", throughput, system="tenure"),
            Case("Tenure 0.1.0", throughput_of_release, commit="b6b46e2"),
        ],
        [Target("turns/s", at_least=1, relative=True)],
        rounds=9,
        default=False,
    ),
    Benchmark(
        "postgres",
        "Workload W on PostgreSQL",
        [
            Case("Tenure", throughput, system="tenure", server="postgres"),
            Case("DBOS", throughput, system="dbos", server="postgres", threads=4),
            Case("LangGraph", throughput, system="langgraph", server="postgres", pool=20),
        ],
        [Target("turns/s", at_least=10, relative=True)],
    ),
    Benchmark(
        "websocket",
        "Workload W through the sidecar",
        [
            Case("Tenure, WebSocket", throughput, system="tenure", server="sidecar"),
            Case("Tenure, embedded", throughput, system="tenure"),
        ],
        [Target("turns/s", at_least=0.5, relative=True)],
    ),
    Benchmark(
        "alone",
        "One turn alone, send to result",
        _on_sqlite(latency),
        [Target("median ms", at_most=1 / 3, relative=True)],
    ),
    Benchmark(
        "restate-alone",
        "One turn alone, beside Restate",
        [Case("Tenure", latency, system="tenure"), Case("Restate", latency, **_RESTATE)],
        [Target("median ms", at_most=0.33, relative=True)],
        isolated=True,
    ),
    Benchmark(
        "start",
        "Process start to first result",
        _on_sqlite(start),
        [Target("ms", at_most=0.5, relative=True), Target("ms", at_most=300)],
    ),
    Benchmark(
        "crash",
        "kill -9 inside a side effect",
        [
            Case("Tenure", crash, system="tenure"),
            Case("DBOS", crash, system="dbos"),
            Case("LangGraph", crash, system="langgraph"),
            Case("Temporal", crash, system="temporal", server="temporal"),
            Case("Temporal, retries off", crash, system="temporal", server="temporal", attempts=1),
            Case("Restate", crash, **_RESTATE),
            Case("Restate, retries off", crash, **_RESTATE, retries=False),
        ],
        [Target("times the effect ran", at_least=1, at_most=1)],
        rounds=1,
        isolated=True,
    ),
]
