"""Wraps the event loop, so that an attempt sees the tasks, timeouts and threads of its agent.

Agent code is ordinary asyncio code on the caller's loop. A replay has to know which tasks and
timeouts it makes and whether any of its callbacks are still to run, and a task cannot be given a
thread pool of its own. So six methods of the loop object and one of anyio's are wrapped. Code
outside a turn passes straight through.
"""

from __future__ import annotations

import asyncio
import gc
import inspect
import math
import sys
import threading
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import Context
from functools import partial
from importlib import import_module
from typing import Any, cast
from weakref import WeakSet

from tenure.turn import pools, subprocesses
from tenure.turn.attempt import Attempt
from tenure.turn.base import BaseAttempt
from tenure.turn.frames import Frame, current, reconciling
from tenure.turn.internals import Future, Task, parts_of

_PASSES_MAX = 1000
"""A task that spins on `sleep(0)` never goes quiet, and is waited for this many loop passes."""
_PASSES_MAX_IN_CLEANUP = 50
"""anyio spins while it cancels a task that waits for another's clean-up, which has a deadline."""

_ANYIO_THREADS = 40
"""The size of anyio's default limiter, unless the program has changed it."""

_TIMEOUTS = frozenset(
    {
        "Timeout._on_timeout",
        "CancelScope._timeout",
        "_release_waiter",
        "as_completed.<locals>._on_timeout",
        "_AsCompletedIterator._handle_timeout",
    }
)
_READ_THE_CLOCK_FIRST = frozenset({"Timeout.reschedule", "CancelScope._timeout"})
_MAKE_SETS = frozenset({"wait", "_wait", "as_completed", "_AsCompletedIterator.__init__"})


class _OrderedTask(asyncio.Task[Any]):
    """A task with the same hash on every replay, so that a set of tasks has the same order."""

    def __init__(self, hash: int, coro: Coroutine[Any, Any, Any], **options: Any) -> None:
        self._hash = hash
        super().__init__(coro, **options)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other


def _without_exit(coro: Any) -> Any:
    """The same coroutine, but that a `SystemExit` leaves it inside a `BaseExceptionGroup`.

    A task hands that to whoever awaits it, where it would raise a bare one out of the loop.
    """
    return _NoExit(coro) if inspect.iscoroutine(coro) else coro


class _NoExit(Coroutine[Any, Any, Any]):
    """An `async def` wrapper would hide the coroutine's name and state, which libraries read."""

    __slots__ = ("_coro",)

    def __init__(self, coro: Coroutine[Any, Any, Any]) -> None:
        self._coro = coro

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coro, name)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coro.__await__()

    def send(self, value: Any) -> Any:
        try:
            return self._coro.send(value)
        except SystemExit as exit:
            raise _exit_group(exit) from None

    def throw(self, *error: Any) -> Any:
        try:
            return self._coro.throw(*error)
        except SystemExit as exit:
            raise _exit_group(exit) from None

    def close(self) -> None:
        self._coro.close()


def _exit_group(exit: SystemExit) -> BaseExceptionGroup[SystemExit]:
    return BaseExceptionGroup("A task called sys.exit", [exit])


class LoopHooks:
    """Shows the tasks, timeouts and threads that a turn makes on one loop to its attempt."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop: Any = loop
        self._users = self._probes = 0
        self._replaced: dict[str, object] = {}
        self._outside = Context()
        self._create_task, self._call_soon = loop.create_task, loop.call_soon
        self._call_at, self._call_later = loop.call_at, loop.call_later
        self._time: Callable[[], float] = loop.time
        self._run_in_executor = loop.run_in_executor

    @staticmethod
    def install(loop: asyncio.AbstractEventLoop) -> LoopHooks:
        hooks: LoopHooks = vars(loop).get("_tenure_hooks") or LoopHooks(loop)
        hooks._users += 1
        if hooks._users == 1:
            vars(loop)["_tenure_hooks"] = hooks
            hooks._wrap("create_task", hooks._on_task)
            hooks._wrap("call_at", hooks._on_call_at)
            hooks._wrap("call_later", hooks._on_call_later)
            hooks._wrap("time", hooks._on_time)
            hooks._wrap("run_in_executor", hooks._on_executor)
            if not isinstance(loop, asyncio.BaseEventLoop):
                for name in ("subprocess_exec", "subprocess_shell"):
                    hooks._wrap(name, subprocesses.marking_loop_method(getattr(loop, name)))
            with _installing:
                if not _installed:
                    subprocesses.install()
                _installed.add(hooks)
                vars(asyncio.tasks)["set"] = _set
        return hooks

    def uninstall(self) -> None:
        self._users -= 1
        if not self._users:
            del self._loop._tenure_hooks
            for name in self._replaced.keys() - {"call_soon"}:
                self._unwrap(name)
            with _installing:
                _installed.remove(self)
                if not _installed:
                    del vars(asyncio.tasks)["set"]
                    subprocesses.uninstall()

    def start(self, coro: Coroutine[Any, Any, Any], context: Context | None = None) -> Task:
        """Starts a task of Tenure's own, which has no place in a turn's tree and is never eager."""
        if not _anyio_is_wrapped and "anyio" in sys.modules:  # It is slow to import for nothing.
            _wrap_anyio()
        if (factory := self._loop.get_task_factory()) is None:
            return self._create_task(coro, context=context)
        self._loop.set_task_factory(None)
        try:
            return self._create_task(coro, context=context)
        finally:
            self._loop.set_task_factory(factory)

    def soon(self, callback: Callable[..., object], *args: object) -> asyncio.Handle:
        return self._call_soon(callback, *args, context=self._outside)

    def later(self, delay: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return self._call_later(max(delay, 0), callback, context=self._outside)

    def when_done(self, future: Future, callback: Callable[[Future], object]) -> None:
        future.add_done_callback(callback, context=self._outside)

    def when_quiet(self, attempt: BaseAttempt, then: Callable[[], object]) -> None:
        """Calls `then` after a whole pass of the loop in which the turn scheduled no callback."""

        def probe(before: int, passes: int) -> None:
            limit = _PASSES_MAX_IN_CLEANUP if attempt.cancelled else _PASSES_MAX
            if attempt.callbacks != before and passes < limit:
                self.soon(probe, attempt.callbacks, passes + 1)
                return
            self._probes -= 1
            if not self._probes:
                self._unwrap("call_soon")
            then()

        if not self._probes:
            self._wrap("call_soon", self._on_call_soon)
        self._probes += 1
        self.soon(probe, attempt.callbacks, 0)

    def _wrap(self, name: str, wrapper: Callable[..., object]) -> None:
        self._replaced[name] = vars(self._loop).get(name)
        setattr(self._loop, name, wrapper)

    def _unwrap(self, name: str) -> None:
        delattr(self._loop, name)
        if replaced := self._replaced.pop(name):
            setattr(self._loop, name, replaced)

    def _on_call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:
        if frame := current.get() if context is None else context.get(current):
            frame.attempt.callbacks += 1
        return self._call_soon(callback, *args, context=context)

    def _on_task(self, coro: Any, **options: Any) -> Task:
        context = options.get("context")
        frame = (context is not None and context.get(current)) or current.get()
        if frame is None:
            return self._create_task(coro, **options)
        coro = _without_exit(coro)
        if frame.attempt.stopping:
            return self._create_task(coro, **options)

        def create(hash: int) -> Task:
            loop = self._loop
            if loop.get_task_factory():
                return self._create_task(coro, **options)
            loop.set_task_factory(lambda loop, coro, **kw: ordered(hash, coro, loop, kw))
            try:
                return self._create_task(coro, **options)
            finally:
                loop.set_task_factory(None)

        def ordered(hash: int, coro: Any, loop: Any, options: dict[str, Any]) -> Task:
            loop.set_task_factory(None)  # An eager task runs, and may start others, in here.
            return _OrderedTask(hash, coro, loop=loop, **options)

        return frame.spawn(coro, create)

    def _on_executor(self, executor: Executor | None, func: Any, *args: Any) -> Future:
        frame = pools.asking_frame()
        if executor is not None or frame is None:
            return self._run_in_executor(executor, func, *args)
        share = pools.executor(frame, _chosen_executor(self._loop))
        future = self._run_in_executor(share, func, *args)
        pending = frame.attempt.env.threads.pending
        pending.add(future)
        self.when_done(future, pending.discard)
        return future

    def _on_time(self) -> float:
        """A timeout that finds its time already up would fire with no timer, and so unrecorded."""
        frame = current.get()
        if frame and _caller(2) in _READ_THE_CLOCK_FIRST and _sets_timers(frame):
            return -math.inf
        return self._time()

    def _on_call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        timer = self._timer(when, callback, args, context)
        return timer or self._call_at(when, callback, *args, context=context)

    def _on_call_later(self, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        timer = self._timer(self._time() + delay, callback, args, context)
        return timer or self._call_later(delay, callback, *args, context=context)

    def _timer(self, when: float, callback: Any, args: tuple[Any, ...], context: Any) -> Any:
        frame = current.get()
        if frame is None or not _sets_timers(frame):
            return None
        name = getattr(callback, "__qualname__", "")
        watchdog = name.endswith(".cancel") and asyncio.isfuture(getattr(callback, "__self__", 0))
        if name not in _TIMEOUTS and not watchdog:
            return None
        # Python 3.11's `wait_for` has the callback of `wait`, but unlike that it cancels.
        cancels = name.startswith(("Timeout", "Cancel")) or _caller(3) == "wait_for"
        scope = getattr(callback, "__self__", None) if cancels else None
        owner = getattr(scope, "_task", None) or getattr(scope, "_host_task", None)
        branch = frame.branch_around(owner)  # Any task may reschedule a timeout.
        timers = cast(Attempt, frame.attempt).timers
        return timers.create(branch, when, callback, args, context, cancels)


_installed: WeakSet[LoopHooks] = WeakSet()
_installing = threading.Lock()
_anyio_is_wrapped = False


def _chosen_executor(loop: Any) -> Executor | None:
    """The loop's default executor, if the program has set one up. uvloop has no field for it."""
    fields = [loop._default_executor] if hasattr(loop, "_default_executor") else None
    found = (each for each in fields or gc.get_referents(loop) if isinstance(each, Executor))
    executor = next(found, None)
    if type(executor) is not ThreadPoolExecutor:
        return executor
    if executor._thread_name_prefix in ("asyncio", "uvloop"):
        return None
    # An older uvloop gives its own pool no name.
    is_stock = not fields and _settings_of(executor) == _settings_of(ThreadPoolExecutor())
    return None if is_stock else executor


def _settings_of(pool: Any) -> tuple[object, ...]:
    context = getattr(pool, "_create_worker_context", None)  # Python 3.14 has this.
    initializer = context().initializer if context else pool._initializer
    return pool._max_workers, pool._thread_name_prefix.rstrip("0123456789"), initializer


def _wrap_anyio() -> None:
    """anyio's pool has no limit but its default limiter, for which a turn's share then stands in.

    The threads are still anyio's, so `from_thread` and cancel scopes need no help.
    """
    global _anyio_is_wrapped
    with _installing:
        was_wrapped, _anyio_is_wrapped = _anyio_is_wrapped, True
    backend = getattr(import_module("anyio._backends._asyncio"), "AsyncIOBackend", None)
    if was_wrapped or backend is None:
        return
    run = backend.run_sync_in_worker_thread

    def run_sync(func: Any, args: Any, *rest: Any, **options: Any) -> Any:
        frame = pools.asking_frame()
        if frame is None or rest or options.get("limiter") is not None:
            return run(func, args, *rest, **options)
        is_lowered = backend.current_default_thread_limiter().total_tokens < _ANYIO_THREADS
        options["limiter"] = None if is_lowered else backend.create_capacity_limiter(1)
        in_worker = partial(run, args=(), **options)
        return pools.run_through(frame, in_worker, partial(func, *args), queues=is_lowered)

    backend.run_sync_in_worker_thread = staticmethod(run_sync)


class _OrderedSet(set[Any]):
    """A set that gives its members in the order in which they were added."""

    def __init__(self, members: Iterable[Any] = ()) -> None:
        self._order = dict.fromkeys(members)
        super().__init__(self._order)

    def __iter__(self) -> Iterator[Any]:
        if len(self) < 2:
            return iter([*super().__iter__()])
        self._order |= dict.fromkeys(super().__iter__())
        return (each for each in list(self._order) if each in self)

    def add(self, member: Any) -> None:
        self._order[member] = None
        super().add(member)

    def pop(self) -> Any:
        first = next(iter(self)) if self else super().pop()
        self.remove(first)
        return first


def _set(members: Iterable[Any] = ()) -> set[Any]:
    """Stands for `set` in `asyncio.tasks`, where `wait` and `as_completed` would otherwise give
    their tasks in the order of their addresses."""
    caller, frame = sys._getframe(1), current.get()
    name = caller.f_code.co_qualname
    if frame is None or name not in _MAKE_SETS:
        return set(members)
    if name == "as_completed":  # Before Python 3.13, only this generator has its tasks.
        caller.f_locals["done"].generator = caller
    if type(members) in (set, frozenset):
        members = sorted(members, key=lambda each: frame.seed_of(next(parts_of(each, True), None)))
    return _OrderedSet(members)


def _sets_timers(frame: Frame) -> bool:
    return not (frame.attempt.stopping or reconciling.get()) and asyncio.current_task() is not None


def _caller(depth: int) -> str:
    return sys._getframe(depth).f_code.co_qualname
