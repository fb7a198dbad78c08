"""What users feel: how many conversations can stream at once before their chunks come late."""

import asyncio
import math
import os
import statistics
import time

import tenure
from benchmarks.harness import Benchmark, Case, Figures
from benchmarks.harness.load import admit, ask
from benchmarks.scripted import PACED, QUESTION
from benchmarks.sidecar import ready_sidecar
from tenure.host.gc_tuning import tune_gc

_APP = "benchmarks.scripted.app:AGENTS"
_LATE_MS = 100
_TURN_SECONDS = PACED.chunks / 50
_STRETCH_MAX = 1.25
"""If turns take longer than this many times their stream, fewer are streaming than was meant."""


async def lateness(runtime: tenure.Runtime, agent: str, conversations: int, turns: int) -> float:
    """The 99th percentile of the time from when a chunk is due at the model until a client has it.

    So it includes the framework's own time, and any wait for the worker's event loop. It is
    infinite if the turns were kept waiting, and once more than 1% of all chunks are late.
    """
    timings: list[float] = []
    seconds: list[float] = []
    expected, late = conversations * turns * PACED.chunks, 0

    async def converse(number: int) -> None:
        nonlocal late
        await asyncio.sleep(_TURN_SECONDS * number / conversations)
        session = runtime.session(agent=agent)
        for _ in range(turns):
            if late > expected / 100:
                return
            began = time.monotonic()
            async for delta in session.stream(await admit(session, QUESTION)):
                for due in delta.split():
                    timings.append(timing := (time.monotonic() - float(due)) * 1000)
                    late += timing >= _LATE_MS
            seconds.append(time.monotonic() - began)

    await asyncio.gather(*map(converse, range(conversations)))
    if late > expected / 100 or statistics.mean(seconds) > _TURN_SECONDS * _STRETCH_MAX:
        return math.inf
    assert len(timings) == expected, "Some chunks are missing."
    return statistics.quantiles(timings, n=100)[-1]


async def sustained(agent: str, start: int, most: int = 2000, turns: int = 4) -> Figures:
    """Doubles the conversations until chunks come late, and then bisects to within a tenth."""
    good, bad, good_ms = 0, most + 1, 0.0
    os.environ["TENURE_MAX_ACTIVE"] = str(most)
    with ready_sidecar("--workers", "2", app=_APP):
        async with tenure.connect() as runtime:
            await asyncio.gather(*(ask(runtime.session(agent=agent), QUESTION) for _ in range(8)))
            tune_gc()  # A pause of this client is not Tenure's.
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
            Case("a plain agent", sustained, agent="plain", start=100),
            Case("pydantic-ai", sustained, agent="pydantic_ai", start=25),
        ],
        rounds=1,
        timeout=600,
    )
]
