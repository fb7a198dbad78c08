"""Runs sync nodes, tools and middleware, which may make recorded calls in their turn.

Each gets a thread from the turn's share, and never from the loop's executor. One that waits for a
sub-agent's tool could otherwise hold the thread that this tool needs.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar

from tenure.integrations.context import setting
from tenure.kernel.errors import InvalidArgument
from tenure.turn import jobs, pools

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]

turn_loop: ContextVar[asyncio.AbstractEventLoop] = ContextVar("tenure_langgraph_loop")

_bridge: ContextVar[_ThreadBridge | None] = ContextVar("tenure_langgraph_server", default=None)


async def in_thread(fn: Callable[..., T], *args: Any) -> T:
    bridge = _ThreadBridge()
    with setting(_bridge, bridge):
        context = copy_context()
    context.run(jobs.enter_thread)
    return await bridge.serve(lambda: context.run(fn, *args))


def on_loop(work: Work[T], what: str) -> T:
    """Has the turn's loop do some work for a thread. `what` names the sync call, for an error."""
    loop = turn_loop.get()
    if asyncio._get_running_loop() is loop:
        raise InvalidArgument(
            f"{what} was called in async code, where it cannot wait for its record.",
            "Await its async form, such as ainvoke().",
        )
    if bridge := _bridge.get():
        return bridge.ask(work)
    return asyncio.run_coroutine_threadsafe(work(), loop).result()


def is_own_thread() -> bool:
    """Whether `in_thread` began this thread. Calls from any other have no order."""
    bridge = _bridge.get()
    return bridge is not None and bridge.thread is threading.current_thread()


class _ThreadBridge:
    """Does a thread's async work, one piece at a time, on the task that waits for the thread.

    So while that work waits for a person, the turn is seen to be waiting, and holds no slot.
    """

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self._loop = asyncio.get_running_loop()
        self._requests: asyncio.Queue[tuple[Work[Any], Context, Future[Any]] | None]
        self._requests = asyncio.Queue()
        self._closed: Future[None] = Future()

    async def serve(self, fn: Callable[[], T]) -> T:
        def run() -> T:
            self.thread = threading.current_thread()
            return fn()

        frame = pools.asking_frame()
        pool = pools.executor(frame) if frame else ThreadPoolExecutor(1, "tenure-langgraph")
        ended = asyncio.wrap_future(pool.submit(run))
        pool.shutdown(wait=False)
        ended.add_done_callback(lambda _: self._requests.put_nowait(None))
        try:
            while request := await self._requests.get():
                work, context, reply = request
                context.run(_bridge.set, None)
                try:
                    reply.set_result(await asyncio.create_task(work(), context=context))
                except Exception as error:
                    reply.set_exception(error)
            return ended.result()
        finally:
            ended.cancel()
            self._closed.set_result(None)

    def ask(self, work: Work[T]) -> T:
        reply: Future[T] = Future()
        woken = threading.Event()
        for each in (reply, self._closed):
            each.add_done_callback(lambda _: woken.set())
        if not woken.is_set():
            self._loop.call_soon_threadsafe(
                self._requests.put_nowait, (work, copy_context(), reply)
            )
        woken.wait()
        if not reply.done():
            raise asyncio.CancelledError
        return reply.result()
