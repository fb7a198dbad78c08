"""Runs a coroutine step by step. A step is what it does from one suspension to the next."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from tenure.integrations.changes.clients import is_users_module
from tenure.kernel.events import Json

_TO_THREADS = {"to_thread", "AsyncIOBackend.run_sync_in_worker_thread", "run_in_executor"}
_TO_TASKS = {"wait_for", "wait"}


class _Stepped:
    """Awaits some work, with each of its steps inside a `with around():` block."""

    def __init__(
        self, work: Awaitable[Json], around: Callable[[_Stepped], AbstractContextManager[None]]
    ) -> None:
        self._work, self._around = work, around
        self.in_background = False
        """It waits for a thread or a task, which may change the data at any moment."""
        self.in_thread = False
        """It waits for a thread, which may have begun its work before the latest step ended."""
        self.has_ended = False
        self.steps = 0
        self.lines: tuple[tuple[int, ...], tuple[int, ...]] = (), ()
        """Where in the user's code its latest step began and ended, which a second run shares."""

    def __await__(self) -> Generator[Any, Any, Json]:
        steps = self._work.__await__()
        error: BaseException | None = None
        while True:
            with self._around(self):
                self.in_background = self.in_thread = False
                self.steps += 1
                try:
                    awaited = steps.throw(error) if error else steps.send(None)
                except BaseException as end:
                    self.has_ended, self.lines = True, (self.lines[1], ())
                    if isinstance(end, StopIteration):
                        return end.value
                    raise
                self._suspend(awaited)
            error = None
            try:
                yield awaited
            except GeneratorExit:
                steps.close()
                raise
            except BaseException as thrown:
                error = thrown

    def _suspend(self, awaited: object) -> None:
        frames = list(_frames(self._work))
        own = (each for each in frames if is_users_module(each.f_globals.get("__name__", "")))
        self.lines = self.lines[1], tuple(frame.f_lineno for frame in own)
        names = {frame.f_code.co_qualname for frame in frames}
        self.in_thread = bool(names & _TO_THREADS) or _is_from_executor(awaited)
        is_task = isinstance(awaited, asyncio.Task) or hasattr(awaited, "_children")
        self.in_background = self.in_thread or is_task or bool(names & _TO_TASKS)


def _frames(work: Any) -> Iterator[FrameType]:
    while frame := getattr(work, "cr_frame", None):
        yield frame
        work = work.cr_await


def _is_from_executor(future: object) -> bool:
    """`loop.run_in_executor` is no coroutine, so only its future's callback shows it."""
    callbacks = getattr(future, "_callbacks", None) or ()
    return any("_chain_future" in getattr(each, "__qualname__", "") for each, _ in callbacks)
