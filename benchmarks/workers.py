"""Worker processes beside a sidecar that has none: what they gain, and what they cost."""

import asyncio
import time

import tenure
from benchmarks.harness import Benchmark, Case, Figures, Target
from benchmarks.harness.gauges import p95, timed
from benchmarks.harness.load import admit, ask
from benchmarks.sidecar import ready_sidecar


async def throughput(agent: str, workers: int, sessions: int, seconds: float = 10) -> Figures:
    """Counts the turns that end within a stretch of time, all through which there is work."""
    count = 0

    async def converse(session: tenure.Session) -> None:
        nonlocal count
        while True:
            await ask(session, 0)
            count += 1

    with ready_sidecar("--workers", str(workers)):
        async with tenure.connect() as runtime, asyncio.TaskGroup() as group:
            each = (runtime.session(agent=agent) for _ in range(sessions))
            callers = [group.create_task(converse(session)) for session in each]
            await asyncio.sleep(seconds / 4)
            count, began = 0, time.perf_counter()
            await asyncio.sleep(seconds)
            rate = count / (time.perf_counter() - began)
            for caller in callers:
                caller.cancel()
    return {"turns a second": rate}


async def receipts(hold_gil: bool, seconds: float = 60) -> Figures:
    """Twenty inputs a second, each to a new session, whether or not its turn can run."""
    timings: list[float] = []
    with ready_sidecar("--workers", "2"):
        async with tenure.connect() as runtime:
            if hold_gil:
                await admit(runtime.session(agent="hog"), seconds)
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                with timed(timings):
                    await admit(runtime.session(), 0)
                await asyncio.sleep(0.05)
    return {"receipt p95 ms": p95(timings), "slowest receipt ms": max(timings)}


def _with_and_without(agent: str, sessions: int) -> list[Case]:
    return [
        Case(label, throughput, agent=agent, workers=workers, sessions=sessions)
        for label, workers in [("two workers", 2), ("none", 0)]
    ]


BENCHMARKS = [
    Benchmark(
        "cpu",
        "An agent that burns 50 ms of CPU a turn",
        _with_and_without("burn", 20),
        [Target("turns a second", at_least=1.7, relative=True)],
    ),
    Benchmark(
        "w",
        "Workload W through the sidecar",
        _with_and_without("three_steps", 100),
        [Target("turns a second", at_least=0.7, relative=True)],
    ),
    Benchmark(
        "gil",
        "Receipts over the WebSocket, with two workers",
        [
            Case("a step holds the GIL for a minute", receipts, hold_gil=True),
            Case("none does", receipts, hold_gil=False, seconds=10),
        ],
        [Target("receipt p95 ms", at_most=20)],
        rounds=1,
    ),
]
