"""What users feel: how many conversations can stream at once before their chunks come late."""

import asyncio
import statistics
import time

import tenure
from benchmarks.harness import Benchmark, Case, Figures
from benchmarks.harness.load import admit, ask
from benchmarks.scripted import QUESTION
from benchmarks.sidecar import ready_sidecar

_APP = "benchmarks.scripted.app:AGENTS"
_LATE_MS = 100
_TURN_SECONDS = 2


async def lateness(runtime: tenure.Runtime, agent: str, conversations: int, turns: int) -> float:
    """The 99th percentile of the time from when a chunk is due at the model until a client has it.

    So it includes the framework's own time, and any wait for the worker's event loop.
    """
    timings: list[float] = []

    async def converse(number: int) -> None:
        await asyncio.sleep(_TURN_SECONDS * number / conversations)
        session = runtime.session(agent=agent)
        for _ in range(turns):
            async for delta in session.stream(await admit(session, QUESTION)):
                timings.extend((time.monotonic() - float(due)) * 1000 for due in delta.split())

    await asyncio.gather(*map(converse, range(conversations)))
    assert len(timings) == conversations * turns * 100, "Some chunks are missing."
    return statistics.quantiles(timings, n=100)[-1]


async def sustained(agent: str, start: int, most: int = 2000, turns: int = 5) -> Figures:
    """Doubles the conversations until chunks come late, and then bisects to within a tenth."""
    good, bad, good_ms = 0, most + 1, 0.0
    with ready_sidecar("--workers", "2", app=_APP):
        async with tenure.connect() as runtime:
            await asyncio.gather(*(ask(runtime.session(agent=agent), QUESTION) for _ in range(8)))
            while bad - good > max(1, good // 10):
                count = min(2 * good or start, most) if bad > most else (good + bad) // 2
                if (late_ms := await lateness(runtime, agent, count, turns)) < _LATE_MS:
                    good, good_ms = count, late_ms
                else:
                    bad = count
    return {"conversations": good, "chunk p99 ms": good_ms}


BENCHMARKS = [
    Benchmark(
        "sustained",
        "Conversations at 50 chunks a second with 99% under 100 ms late, on two workers",
        [
            Case("a plain agent", sustained, agent="plain", start=50),
            Case("pydantic-ai", sustained, agent="pydantic_ai", start=10),
        ],
        rounds=1,
        timeout=600,
    )
]
