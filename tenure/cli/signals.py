"""Handles the signals that stop a command which hosts agents."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TypeVar

T = TypeVar("T")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def first_signal(on_hangup: Callable[[], object] | None = None) -> asyncio.Future[int]:
    """A future for the first stop signal. A second kills the process, even if its loop hangs.

    With `on_hangup`, SIGHUP is not one of them, and calls that.
    """
    loop = asyncio.get_running_loop()
    signalled: asyncio.Future[int] = loop.create_future()
    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    if on_hangup:
        heeded = [number for number in heeded if number != signal.SIGHUP]
        loop.add_signal_handler(signal.SIGHUP, on_hangup)

    def stop(number: int, frame: object) -> None:
        for each in heeded:
            signal.signal(each, signal.SIG_DFL)
        loop.call_soon_threadsafe(signalled.set_result, number)

    for number in heeded:
        # This wakes the loop whichever thread the signal lands on; `stop` needs no free loop.
        loop.add_signal_handler(number, lambda: None)
        signal.signal(number, stop)
    return signalled


@asynccontextmanager
async def started(
    part: AbstractAsyncContextManager[T], signalled: asyncio.Future[int]
) -> AsyncIterator[T]:
    """Runs `part` for the block. A signal during its start cancels the caller, and so the start."""
    task = asyncio.current_task()
    assert task
    signalled.add_done_callback(task.cancel)
    async with part as entered:
        signalled.remove_done_callback(task.cancel)
        yield entered
