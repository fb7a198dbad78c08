"""The threads that run a user's sync functions.

They are shared out, so that those that hang hold up only their own session or agent.
"""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from functools import partial
from types import FunctionType
from typing import Any

from tenure import logs
from tenure.bridge import Reply
from tenure.kernel.transaction import AttemptSpec
from tenure.ports.runtime import Executor

SESSION_THREADS_MAX = 256
AGENT_THREADS_MAX = 1024
"""Or twice `max_active`, if that is more."""

_depth: ContextVar[int] = ContextVar("tenure_thread_depth", default=0)
"""How many sync functions this code is nested in. Each keeps its thread until the code returns."""

Release = Callable[..., None]
_Held = list[tuple["_Semaphores", object]]

thread_of: dict[asyncio.Future[Any], int] = {}
"""The thread that each job in a `running` set is on."""


def is_async(fn: Callable[..., object]) -> bool:
    if type(fn) is FunctionType and fn.__code__.co_flags & inspect.CO_COROUTINE:
        return True
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def enter_thread(asker: Context | None = None) -> None:
    """Marks the current context as that of a sync function which has a thread of the turn's.

    `asker` is the context that asked for the thread, unless this one is a fresh copy of that.
    """
    _depth.set((_depth.get() if asker is None else asker.get(_depth, 0)) + 1)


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
    if future.cancelled() or future.exception():
        return
    if inspect.iscoroutine(value := future.result()[0]):
        value.close()


class Threads:
    """Limits the threads of each session and of each agent. `workers` must have no limit itself."""

    def __init__(self, workers: Executor, max_active: int) -> None:
        self.submit = workers.submit
        self._by_session = _Semaphores(SESSION_THREADS_MAX)
        self._by_agent = _Semaphores(max(AGENT_THREADS_MAX, 2 * max_active))
        self.pending: set[asyncio.Future[Any]] = set()
        """What turns have asked of `run_in_executor`, and have neither got nor cancelled."""
        self.on_abandoned: Callable[[AttemptSpec, asyncio.Future[Any]], None] | None = None
        """Is told of each thread that goes on although the code which awaited it was cancelled."""

    async def run(
        self,
        spec: AttemptSpec,
        running: set[asyncio.Future[Any]],
        fn: Callable[..., Any],
        args: tuple[object, ...],
        called_off: Callable[[], bool],
        reserved: Release | None = None,
    ) -> Any:
        """Runs a sync function in a thread, which stays in `running` until it really ends.

        The function does not start, and this raises `CancelledError`, if its call has been
        cancelled or is `called_off` by the time that it has its thread.
        """
        cancelled = False

        def start() -> object:
            if cancelled or called_off():
                raise asyncio.CancelledError
            enter_thread()
            value = fn(*args)
            if cancelled and inspect.iscoroutine(value):
                value.close()  # The loop may have closed, and then no callback would do this.
            return value

        release, reply = reserved or await self.reserve(spec), Reply()
        running.add(reply.future)
        reply.future.add_done_callback(running.discard)
        reply.future.add_done_callback(release)
        self.submit(partial(_outcome, reply.future, partial(copy_context().run, start)), reply)
        try:
            value, error = await asyncio.shield(reply.future)
        except asyncio.CancelledError:
            cancelled = True
            reply.future.add_done_callback(_discard_coroutine)
            if self.on_abandoned:
                self.on_abandoned(spec, reply.future)
            raise
        if error:
            raise error
        return await value if inspect.isawaitable(value) else value

    def try_reserve(self, spec: AttemptSpec) -> Release | None:
        """The right to start one thread, if that needs no wait. Only the first release counts."""
        held: _Held = []
        for semaphores, key in self._shares(spec):
            if not semaphores.try_acquire(key):
                _release(held)
                return None
            held.append((semaphores, key))
        return partial(_release, held)

    async def reserve(self, spec: AttemptSpec) -> Release:
        """As `try_reserve`, but it waits."""
        held: _Held = []
        try:
            for semaphores, key in self._shares(spec):
                if not semaphores.try_acquire(key):
                    await semaphores.wait(key, spec)
                held.append((semaphores, key))
        except BaseException:
            _release(held)
            raise
        return partial(_release, held)

    def _shares(self, spec: AttemptSpec) -> _Held:
        """Each depth has its own, since the threads that fill one may all wait for the next."""
        depth = _depth.get()
        return [(self._by_session, (spec.key, depth)), (self._by_agent, (spec.agent, depth))]


def _release(held: _Held, *_: object) -> None:
    while held:
        semaphores, key = held.pop()
        semaphores.release(key)


class _Semaphores:
    """A fair semaphore for each key. One that nobody holds takes no memory."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._held: Counter[object] = Counter()
        self._waiting: dict[object, OrderedDict[asyncio.Future[None], None]] = {}

    def try_acquire(self, key: object) -> bool:
        free = self._held[key] < self._size
        self._held[key] += free
        return free

    async def wait(self, key: object, spec: AttemptSpec) -> None:
        if key not in self._waiting:
            about = {"tenant": spec.key.tenant, "session": spec.key.id, "agent": spec.agent}
            logs.warning("threads.exhausted", limit=self._size, **about)
        line = self._waiting.setdefault(key, OrderedDict())
        line[granted := asyncio.get_running_loop().create_future()] = None
        try:
            await granted
        except asyncio.CancelledError:
            line.pop(granted, None)
            if granted.done() and not granted.cancelled():
                self.release(key)
            raise

    def release(self, key: object) -> None:
        line = self._waiting.get(key)
        while line:
            if not (granted := line.popitem(last=False)[0]).done():
                return granted.set_result(None)
        self._held[key] -= 1
        if not self._held[key]:
            del self._held[key]
            self._waiting.pop(key, None)
        return None
