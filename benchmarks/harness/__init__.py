"""What a suite is made of.

A suite is a module in `benchmarks/`, found by its file name:

    async def answer(sessions: int) -> Figures:
        ...
        return {"p95 ms": p95(timings)}

    BENCHMARKS = [
        Benchmark(
            "answer",
            "Time to answer",
            [Case("1,000 sessions", answer, sessions=1000), Case("one", answer, sessions=1)],
            [Target("p95 ms", at_most=20), Target("p95 ms", at_most=2, relative=True)],
        )
    ]

Every call of a measuring function gets a new process and an empty working directory.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Figures = Mapping[str, float]
"""One measurement, by metric. A metric's name includes its unit, and the first is charted."""


class Case:
    """A module-level function that measures, sync or async, with its arguments as JSON values."""

    def __init__(
        self, label: str, measure: Callable[..., Figures | Awaitable[Figures]], /, **arguments: Any
    ) -> None:
        self.label = label
        self.function = f"{measure.__module__}:{measure.__name__}"
        self.arguments = arguments


@dataclass(frozen=True)
class Target:
    """A bound on the first case's median or, if `relative`, on its ratio to the best other's."""

    metric: str
    at_least: float | None = None
    at_most: float | None = None
    relative: bool = False


@dataclass(frozen=True)
class Benchmark:
    """Cases that take turns, round after round, so that they share the machine's moods."""

    name: str
    title: str
    cases: Sequence[Case]
    targets: Sequence[Target] = ()
    rounds: int = 3
    timeout: float = 300
    """Seconds that one measurement may take."""
    default: bool = True
    """Whether it runs when no name is given."""
    isolated: bool = False
    """Whether each measurement runs in a new network namespace that has loopback alone."""
