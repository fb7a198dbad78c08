"""The scheduler that all of a runtime's actors share.

Work runs one call at a time, on whichever thread brought it: a thread that finds the dispatcher
free runs the queue itself, and one that finds it taken leaves its work for the holder. That saves
two thread switches on every commit. It cannot let agent code delay a mailbox, because a thread is
either in here or in agent code, never both, and it leaves no work behind: after a short run it
hands the queue to the dispatcher's own thread, which also keeps the timers.

An event loop may `defer` work to the end of its pass. Many sessions then go through each stage
together while its code is in the processor's cache, which saves an eighth of the time under load.
"""

from __future__ import annotations

import asyncio
import heapq
import threading
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context
from itertools import count
from typing import Any

from tenure import logs

_CALLS_A_RUN = 2048
"""How many calls a thread runs before it leaves the rest to the dispatcher's own."""


class _Timer:
    __slots__ = ("call",)

    def __init__(self, call: tuple[Callable[..., object], tuple[Any, ...]]) -> None:
        self.call: tuple[Callable[..., object], tuple[Any, ...]] | None = call

    def cancel(self) -> None:
        self.call = None

    def fire(self) -> None:
        if self.call:
            self.call[0](*self.call[1])


class Dispatcher:
    """The `Scheduler` of a real host. Whoever holds its lock runs the queue."""

    monotonic = staticmethod(time.monotonic)

    def __init__(self) -> None:
        self._queue: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._running = threading.Lock()
        self._timers: list[tuple[float, int, _Timer]] = []
        self._order = count()
        self._wakeup = threading.Condition()
        self._deferring: asyncio.AbstractEventLoop | None = None
        """A loop that is sure to run the queue in its next pass."""
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="tenure-dispatcher", daemon=True)
        self._thread.start()

    def soon(self, fn: Callable[..., object], /, *args: Any) -> None:
        self._queue.append((fn, args))
        if not self._running.locked():
            self._run_queue()

    def defer(self, fn: Callable[..., object], /, *args: Any) -> None:
        self._queue.append((fn, args))
        if (loop := asyncio._get_running_loop()) is None:
            self._run_queue()
        elif loop is not self._deferring:
            self._deferring = loop
            loop.call_soon(self._run_deferred, context=Context())

    def later(self, delay: float, fn: Callable[..., object], /, *args: Any) -> _Timer:
        timer = _Timer((fn, args))
        if delay <= 0:
            self.soon(timer.fire)
            return timer
        with self._wakeup:
            heapq.heappush(self._timers, (time.monotonic() + delay, next(self._order), timer))
            if self._timers[0][2] is timer:
                self._wakeup.notify()
        return timer

    def close(self) -> None:
        with self._wakeup:
            self._closed = True
            self._timers.clear()
            self._wakeup.notify()
        self._thread.join()

    def _run_deferred(self) -> None:
        self._deferring = None
        self._run_queue()

    def _run_queue(self) -> None:
        queue = self._queue
        # The queue is checked again after the lock is released, for work left just before that.
        while queue and self._running.acquire(blocking=False):
            try:
                for _ in range(_CALLS_A_RUN):
                    if not queue:
                        break
                    fn, args = queue.popleft()
                    try:
                        fn(*args)
                    except Exception as error:
                        logs.error("dispatcher.call_failed", exc_info=error)
            finally:
                self._running.release()
                if queue:
                    with self._wakeup:
                        self._wakeup.notify()
            if not self._closed:
                return

    def _serve(self) -> None:
        timers = self._timers
        while not self._closed:
            with self._wakeup:
                if not self._closed and (not self._queue or self._running.locked()):
                    wait = min(timers[0][0] - time.monotonic(), 3600) if timers else None
                    self._wakeup.wait(wait)
                while timers and timers[0][0] <= time.monotonic():
                    self._queue.append((heapq.heappop(timers)[2].fire, ()))
            self._run_queue()
