"""Where a call stands, and how it ended."""

import asyncio
import uuid
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from tenure.extensions.outcomes import CallOutcome, ToolFailed, outcome_of
from tenure.extensions.run.process import Process
from tenure.kernel.errors import TenureError

_T = TypeVar("_T")

Phase = Literal["Preparing", "Starting", "Running", "Finishing", "Finished"]
Certainty = Literal["not_done", "ended", "cut_off"]
"""Of the work: it never began, it came to its own end, or no one saw how far it got."""


@dataclass
class Ending:
    """How a run ended. `survivors` are its processes that could not be killed."""

    certainty: Certainty
    value: Any = None
    error: TenureError | None = None
    exit_code: int | None = None
    survivors: list[int] = field(default_factory=list)

    @property
    def outcome(self) -> CallOutcome:
        return outcome_of(self.error)


async def wait_for_any(futures: list[asyncio.Future[Any]], seconds: float | None = None) -> None:
    """Waits until one of the futures is done, or the time is up.

    `asyncio.wait` will not do: cancelling a turn cancels what that waits for, clean-up included.
    """
    done = asyncio.Event()

    def notice(_: object) -> None:
        done.set()

    for future in futures:
        future.add_done_callback(notice)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await done.wait()
    finally:
        for future in futures:
            future.remove_done_callback(notice)


class CallState:
    """A call's phase, its timeout, and the first reason given for stopping it."""

    def __init__(self, command: str, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        self.id = uuid.uuid4().hex[:12]
        self.command = command
        self.phase: Phase = "Preparing"
        self.process: Process | None = None
        self.stopping: asyncio.Future[ToolFailed] = loop.create_future()
        self.deadline = loop.time() + timeout
        self._timer = loop.call_at(self.deadline, self.cancel, "it ran out of time")
        self._wait: asyncio.Timeout | None = None

    def is_open(self) -> bool:
        return self.phase not in ("Finishing", "Finished")

    def enter(self, phase: Phase) -> None:
        if self.is_open():
            self.phase = phase

    def cancel(self, reason: str) -> None:
        self.stop(ToolFailed(f"{self.command} was cancelled: {reason}.", outcome="cancelled"))

    @contextmanager
    def cancelled_by(self, cause: asyncio.Future[None], reason: str) -> Iterator[None]:
        def cancel(_: object) -> None:
            self.cancel(reason)

        if cause.done():
            cancel(cause)
        cause.add_done_callback(cancel)
        try:
            yield
        finally:
            cause.remove_done_callback(cancel)

    def stop_for_fault(self, fault: str) -> None:
        message = f"{self.command} was stopped: {fault}."
        self.stop(ToolFailed(message, "Tell its author.", "execution_failed"))

    def stop(self, error: ToolFailed) -> None:
        if not self.stopping.done():
            self.enter("Finishing")
            self.stopping.set_result(error)
            if self._wait:
                self._wait.reschedule(0)

    def finish(self) -> None:
        self._timer.cancel()
        self.phase = "Finished"

    async def unless_stopped(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Awaits `work`, or raises the reason to stop. No other task runs before the next line."""
        if self.stopping.done():
            work.close()
            raise self.stopping.result()
        try:
            async with asyncio.timeout(None) as self._wait:
                return await work
        except TimeoutError:
            if self._wait and self._wait.expired():
                raise self.stopping.result() from None
            raise
        finally:
            self._wait = None
