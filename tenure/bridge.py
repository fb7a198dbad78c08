"""Passes calls and results between threads and an event loop."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

from tenure.ports.runtime import Executor, Scheduler

T = TypeVar("T")


class _Bridge:
    """Runs calls from any thread on one loop, and wakes it once for all that have piled up."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = ref(loop)
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._woken = False

    def call(self, fn: Callable[..., object], /, *args: Any) -> None:
        self._calls.append((fn, args))
        if not self._woken and (loop := self._loop()):
            self._woken = True
            with suppress(RuntimeError):  # The loop has closed, and no one is left to tell.
                if asyncio._get_running_loop() is loop:
                    loop.call_soon(self._deliver)
                else:
                    loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False
        calls = self._calls
        for _ in range(len(calls)):
            fn, args = calls.popleft()
            try:
                fn(*args)
            except Exception as error:
                context = {"message": "A Tenure callback failed", "exception": error}
                asyncio.get_running_loop().call_exception_handler(context)


_bridges: WeakKeyDictionary[asyncio.AbstractEventLoop, _Bridge] = WeakKeyDictionary()


def bridge_to(loop: asyncio.AbstractEventLoop) -> _Bridge:
    return _bridges.get(loop) or _bridges.setdefault(loop, _Bridge(loop))


class Reply:
    """A `Done` that any thread may call, and whose `future` the loop that made it may await."""

    __slots__ = ("_bridge", "future")

    def __init__(self, bridge: _Bridge | None = None) -> None:
        loop = asyncio.get_running_loop()
        self.future: asyncio.Future[Any] = loop.create_future()
        self._bridge = bridge or bridge_to(loop)

    def __call__(self, value: Any, error: BaseException | None) -> None:
        self._bridge.call(_settle, self.future, value, error)


def _settle(future: asyncio.Future[Any], value: Any, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(value)
    elif isinstance(error, StopIteration):  # A future refuses to carry it.
        future.set_exception(RuntimeError("The function raised StopIteration."))
    else:
        future.set_exception(error)


async def in_worker(workers: Executor, work: Callable[[], T]) -> T:
    """Runs blocking work on an executor, and awaits its result."""
    reply = Reply()
    workers.submit(work, reply)
    result: T = await reply.future
    return result


async def to_host_thread(fn: Callable[..., T], *args: object) -> T:
    """`asyncio.to_thread` for the host's own work, which no turn's limit or fence may hold up."""
    loop, work = asyncio.get_running_loop(), partial(copy_context().run, fn, *args)
    return await Context().run(lambda: loop.run_in_executor(None, work))


async def on_scheduler(scheduler: Scheduler, work: Callable[[], T]) -> T:
    """Runs work on the actors' thread, and awaits its result."""
    reply = Reply()

    def run() -> None:
        try:
            reply(work(), None)
        except Exception as error:
            reply(None, error)

    scheduler.soon(run)
    result: T = await reply.future
    return result


class LoopThread:
    """An event loop on a thread of its own."""

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self.closed = False
        self._lock, self._closing = threading.Lock(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """From another thread. The work is cancelled if that is interrupted, or by `close`."""
        with self._lock:
            if self.closed:
                work.close()
                raise CancelledError
            future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        with self._lock:
            self.closed = True
        self.loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._closing.wait())
