"""Time, chance and threads: all that would keep a run from being repeated from a seed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

Done: TypeAlias = Callable[[Any, BaseException | None], None]
"""Takes a value and None, or None and an error."""


class Clock(Protocol):
    def now(self) -> float:
        """Seconds since 1970. It may step, in either direction."""


class Ids(Protocol):
    def new(self) -> str:
        """An id that no one has made before."""


class Randomness(Protocol):
    def random(self) -> float:
        """A number from 0 up to 1."""


class Cancellable(Protocol):
    def cancel(self) -> None: ...


class Scheduler(Protocol):
    """Runs the actors' work, one call at a time and in order. Any thread may give it work."""

    def soon(self, fn: Callable[..., object], /, *args: Any) -> None: ...

    def later(self, delay: float, fn: Callable[..., object], /, *args: Any) -> Cancellable: ...

    def monotonic(self) -> float: ...


class Executor(Protocol):
    """Runs blocking work where it holds up no one."""

    def submit(self, work: Callable[[], object], done: Done) -> None:
        """`done` may be called from any thread."""
