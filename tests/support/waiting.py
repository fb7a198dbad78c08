"""Waiting on conditions, with deadlines generous enough for a loaded machine."""

import asyncio
import inspect
import time

import psutil

DEADLINE = 60


async def eventually(condition, deadline=DEADLINE):
    """Returns the first true value of `condition()`, which may be sync or async."""
    give_up = time.monotonic() + deadline
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        assert time.monotonic() < give_up, f"Still false after {deadline} s: {_source(condition)}"
        await asyncio.sleep(0.01)


def until(condition, deadline=DEADLINE):
    """`eventually`, for tests with no event loop."""
    return asyncio.run(eventually(condition, deadline))


async def freeze(pid):
    """Returns once the process has stopped. Its other threads run until one takes the signal."""
    process = psutil.Process(pid)
    process.suspend()
    await eventually(lambda: process.status() == psutil.STATUS_STOPPED)


def _source(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
