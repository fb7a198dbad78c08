"""Calls a user's function: on the loop if it is async, and in a thread if it is not."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from types import FunctionType
from typing import Any

from tenure.bridge import Reply
from tenure.ports.world import Workers

thread_of: dict[asyncio.Future[Any], int] = {}
"""The thread that each job in a `running` set is on."""


def is_async(fn: Callable[..., object]) -> bool:
    if type(fn) is FunctionType and fn.__code__.co_flags & inspect.CO_COROUTINE:
        return True
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


async def invoke(
    threads: Workers,
    running: set[asyncio.Future[Any]],
    fn: Callable[..., Any],
    args: tuple[object, ...],
) -> Any:
    """A thread cannot be cancelled, so it stays in `running` until it really ends."""
    if is_async(fn):
        return await fn(*args)
    reply = Reply()
    running.add(reply.future)
    reply.future.add_done_callback(running.discard)
    threads.submit(partial(_outcome, reply.future, partial(copy_context().run, fn, *args)), reply)
    try:
        value, error = await asyncio.shield(reply.future)
    except asyncio.CancelledError:
        reply.future.add_done_callback(_discard_coroutine)
        raise
    if error:
        raise error
    return await value if inspect.isawaitable(value) else value


def _outcome(
    job: asyncio.Future[Any], work: Callable[[], object]
) -> tuple[object, BaseException | None]:
    thread_of[job] = threading.get_ident()
    try:
        return work(), None
    except BaseException as error:
        return None, error
    finally:
        del thread_of[job]


def _discard_coroutine(future: asyncio.Future[Any]) -> None:
    if not future.cancelled() and inspect.iscoroutine(value := future.result()[0]):
        value.close()
