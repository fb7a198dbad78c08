"""Time and memory at ten times each usual size. Linear growth is 10 times, and quadratic 100."""

import asyncio
import time
import tracemalloc
from collections.abc import Awaitable, Callable

import tenure
from benchmarks.harness import Benchmark, Case, Figures, Target
from benchmarks.harness.load import admit, ask, echo, output, stepper

_ALLOWED_GROWTH = 15  # Linear, with room for noise.


async def content(size: int) -> Figures:
    """Ten turns that each take and return `size` KB of records."""
    records = [{"id": number, "text": "x" * 80} for number in range(size * 10)]

    async def job(session: tenure.Session) -> None:
        for _ in range(10):
            assert await ask(session, records) == records

    return await _cost(echo, job)


async def steps(size: int) -> Figures:
    return await _cost(stepper, lambda session: ask(session, size))


async def queue(size: int) -> Figures:
    """Fills the queue of a paused session, then lets it drain."""

    async def job(session: tenure.Session) -> None:
        await ask(session, "hello")
        await session.pause()
        ids = [await admit(session, number) for number in range(size)]
        await session.resume()
        assert await output(session, ids[-1]) == size - 1

    return await _cost(echo, job, queue_max=size)


async def state(size: int) -> Figures:
    """One turn saves `size` KB of state, and twenty more each change one entry."""

    async def agent(turn: tenure.Turn) -> int:
        if not turn.state:
            turn.state["notes"] = {str(number): "x" * 90 for number in range(size * 10)}
        turn.state["notes"][turn.text] = "changed"
        return len(turn.state["notes"])

    async def job(session: tenure.Session) -> None:
        for number in range(21):
            assert await ask(session, str(number)) == size * 10

    return await _cost(agent, job)


async def listeners(size: int) -> Figures:
    """Every listener follows a turn of twenty steps to its end."""

    async def listen(session: tenure.Session, after: int) -> None:
        async for event in session.events(after=after, follow=True):
            if event.type == "turn.ended":
                return

    async def job(session: tenure.Session) -> None:
        await ask(session, 0)
        after = (await session.snapshot()).last_seq
        await asyncio.gather(*(listen(session, after) for _ in range(size)), ask(session, 20))

    return await _cost(stepper, job)


async def _cost(
    agent: Callable[[tenure.Turn], Awaitable[object]],
    job: Callable[[tenure.Session], Awaitable[object]],
    **settings: int,
) -> Figures:
    """Does the job on three sessions: to warm up, to time it, and to trace its allocations."""
    async with tenure.open(agent, **settings) as runtime:
        await job(runtime.session("warm"))
        started, cpu = time.perf_counter(), time.process_time()
        await job(runtime.session("timed"))
        elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu
        tracemalloc.start()
        await job(runtime.session("traced"))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return {"CPU ms": cpu * 1000, "ms": elapsed * 1000, "peak MB allocated": peak / 1e6}


def _tenfold(measure: Callable[[int], Awaitable[Figures]], usual: int, unit: str) -> Benchmark:
    return Benchmark(
        measure.__name__,
        f"Ten times the {measure.__name__}",
        [Case(f"Tenure, {size:,} {unit}", measure, size=size) for size in (usual * 10, usual)],
        [
            Target(metric, at_most=_ALLOWED_GROWTH, relative=True)
            for metric in ("CPU ms", "peak MB allocated")
        ],
    )


BENCHMARKS = [
    _tenfold(content, 50, "KB"),
    _tenfold(steps, 100, "steps in a turn"),
    _tenfold(queue, 32, "waiting inputs"),
    _tenfold(state, 100, "KB"),
    _tenfold(listeners, 100, "listeners"),
]
