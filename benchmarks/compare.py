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
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from benchmarks.harness import Benchmark, Case, Figures, Target, servers
from benchmarks.harness.gauges import cpu_seconds, p95, timed
from benchmarks.systems import LEDGER, STEPS, RunTurn

SESSIONS = 100


async def throughput(system: str, seconds: float = 2, **options: Any) -> Figures:
    """Workload W: 100 sessions, each sending its next turn as soon as it has the last result."""
    async with _connect(system, **options) as run_turn:
        await _converse(run_turn, SESSIONS, seconds=0)  # Sessions exist and caches are warm.
        cpu, started = cpu_seconds(), time.perf_counter()
        turns = len(await _converse(run_turn, SESSIONS, seconds))
        elapsed, cpu = time.perf_counter() - started, cpu_seconds() - cpu
    return {"turns/s": turns / elapsed, "CPU ms/turn": cpu * 1000 / turns}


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
    timings: list[float] = []
    with _server(server) as address:
        command = _program(system, "turn", server=address, **options)
        subprocess.run(command, check=True)
        with timed(timings):
            program = subprocess.Popen(command, stdout=subprocess.PIPE)
            assert program.stdout and int(program.stdout.readline()) == len(STEPS)
        program.communicate()
    return {"ms": timings[0]}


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
    system: str, server: str | None = None, **options: Any
) -> AsyncIterator[RunTurn]:
    module = importlib.import_module(f"benchmarks.systems.{system}")
    with _server(server) as address:
        async with module.connect(address, **options) as run_turn:
            yield run_turn


def _server(name: str | None) -> contextlib.AbstractContextManager[str | None]:
    return getattr(servers, name)() if name else contextlib.nullcontext()


def _program(system: str, job: str, **arguments: Any) -> list[str]:
    return [sys.executable, "-m", "benchmarks.systems", system, job, json.dumps(arguments)]


BENCHMARKS = [
    Benchmark(
        "crash",
        "kill -9 inside a side effect",
        [
            Case("Tenure", crash, system="tenure"),
            Case("DBOS", crash, system="dbos"),
            Case("LangGraph", crash, system="langgraph"),
            Case("Temporal", crash, system="temporal", server="temporal"),
            Case("Temporal, retries off", crash, system="temporal", server="temporal", attempts=1),
        ],
        [Target("times the effect ran", at_least=1, at_most=1)],
        rounds=1,
    ),
]
