"""Time, ids and threads. They are ports so that a simulation can repeat a run from a seed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

Done: TypeAlias = Callable[[Any, BaseException | None], None]
"""A completion callback. It takes a value and None, or None and an error."""


class Clock(Protocol):
    """The wall clock, for the times of events and timers."""

    def now(self) -> float:
        """Seconds since 1970. It may step, in either direction."""


class Ids(Protocol):
    """Makes the ids of inputs and hosts."""

    def new(self) -> str:
        """An id that no one has made before."""


class Cancellable(Protocol):
    """A call that `Scheduler.later` has not made yet."""

    def cancel(self) -> None: ...


class Scheduler(Protocol):
    """Runs the actors' work, one call at a time and in order. Any thread may give it work."""

    def soon(self, fn: Callable[..., object], /, *args: Any) -> None: ...

    def defer(self, fn: Callable[..., object], /, *args: Any) -> None:
        """As `soon` and in the same order, but an event loop may first finish its current pass.

        It is for a task that is about to wait for the work, and so loses nothing by that.
        """

    def later(self, delay: float, fn: Callable[..., object], /, *args: Any) -> Cancellable: ...

    def monotonic(self) -> float: ...


class Executor(Protocol):
    """Runs blocking work on other threads, and reports each result to a callback."""

    def submit(self, work: Callable[[], object], done: Done) -> None:
        """`done` may be called from any thread."""
