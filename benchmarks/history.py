"""One session with a long past."""

import statistics

import tenure
from benchmarks.harness import Benchmark, Case, Figures, Target
from benchmarks.harness.gauges import disk_mb, timed
from benchmarks.harness.load import ask, echo, fan_out, grow

_WAKINGS = 30


async def wake(events: int) -> Figures:
    """From `send` to the result, for a session that is not in memory."""
    async with tenure.open(fan_out) as runtime:
        await grow(runtime.session("model"), events)
    timings: list[float] = []
    for _ in range(_WAKINGS):
        async with tenure.open(fan_out) as runtime:
            await ask(runtime.session(), 0)  # The runtime's own first turn is not the subject.
            with timed(timings):
                await ask(runtime.session("model"), 0)
    return {"median ms": statistics.median(timings)}


async def remember(turn: tenure.Turn) -> None:
    turn.state.setdefault("messages", []).append(turn.text)


async def long_session(in_state: bool) -> Figures:
    """The last 100 turns alternate with a new session's first, so that noise hits both alike."""
    agent = remember if in_state else echo
    first, last = list[float](), list[float]()
    async with (
        tenure.open(agent, home="old") as old,
        tenure.open(agent, home="new") as new,
    ):
        for number in range(1000):
            message = f"{number:04}" * 250
            with timed(last):
                await ask(old.session("chat"), message)
            if number >= 900:
                with timed(first):
                    await ask(new.session("chat"), message)
    last_ms = statistics.median(last[900:])
    return {
        "MB on disk": disk_mb("old"),
        "last turns ms": last_ms,
        "last / first": last_ms / statistics.median(first),
    }


def _long(name: str, title: str, in_state: bool) -> Benchmark:
    targets = [Target("MB on disk", at_most=5), Target("last / first", at_most=1.1)]
    return Benchmark(name, title, [Case("Tenure", long_session, in_state=in_state)], targets, 1)


BENCHMARKS = [
    Benchmark(
        "wake",
        "Waking a session",
        [Case(f"Tenure, {events:,} events", wake, events=events) for events in (100_000, 100)],
        [Target("median ms", at_most=2, relative=True)],
        rounds=1,
    ),
    _long("replies", "1,000 turns that each take and return 1 KB", in_state=False),
    _long("state", "1,000 turns that each add 1 KB to the state", in_state=True),
]
