"""The one module that leans on asyncio's internals.

Agent code is ordinary asyncio code on the caller's loop, and a replay has to know things about it
that asyncio offers no way to ask: which tasks and timeouts it makes, whether any of its callbacks
are still to run, and what a task is waiting for. Nor can a task be given a thread pool of its own.
So six methods of the loop object and one of anyio's are wrapped, and tasks' private fields and
frames are read. Code outside a turn passes straight through.
"""

from __future__ import annotations

import asyncio
import gc
import inspect
import math
import sys
import threading
from collections.abc import Callable, Collection, Coroutine, Generator, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import Context
from functools import partial
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from tenure.turn import pools
from tenure.turn.frames import Frame, current

if TYPE_CHECKING:
    from tenure.turn.attempt import Attempt

Task = asyncio.Task[Any]
Future = asyncio.Future[Any]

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
_AWAITED: dict[str, Callable[[dict[str, Any]], Collection[Future]]] = {
    "_wait": lambda names: names["fs"],
    "wait_for": lambda names: [names["fut"]],
    "_cancel_and_wait": lambda names: [names["fut"]],
    "TaskGroup.__aexit__": lambda names: names["self"]._tasks,
    "TaskGroup._aexit": lambda names: names["self"]._tasks,
    "as_completed.<locals>._wait_for_one": lambda names: _todo(names["done"]),
    "_AsCompletedIterator._wait_for_one": lambda names: names["self"]._todo,
}
_MAKE_SETS = frozenset({"wait", "_wait", "as_completed", "_AsCompletedIterator.__init__"})
_LOCKS = frozenset({"Lock.acquire", "Semaphore.acquire", "CapacityLimiter.acquire_on_behalf_of"})
_QUEUES = frozenset(
    {"Queue.get", "Queue.put", "Queue.join", "Condition.wait"}
    | {"MemoryObjectReceiveStream.receive", "MemoryObjectSendStream.send"}
)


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


class Hooks:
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
    def install(loop: asyncio.AbstractEventLoop) -> Hooks:
        hooks: Hooks = vars(loop).get("_tenure_hooks") or Hooks(loop)
        hooks._users += 1
        if hooks._users == 1:
            vars(loop)["_tenure_hooks"] = hooks
            hooks._wrap("create_task", hooks._on_task)
            hooks._wrap("call_at", hooks._on_call_at)
            hooks._wrap("call_later", hooks._on_call_later)
            hooks._wrap("time", hooks._on_time)
            hooks._wrap("run_in_executor", hooks._on_executor)
            with _installing:
                _installed.add(hooks)
                vars(asyncio.tasks)["set"] = _set
        return hooks

    def uninstall(self) -> None:
        self._users -= 1
        if not self._users:
            del self._loop._tenure_hooks
            for name in ("create_task", "call_at", "call_later", "time", "run_in_executor"):
                self._unwrap(name)
            with _installing:
                _installed.remove(self)
                if not _installed:
                    del vars(asyncio.tasks)["set"]

    def start(self, coro: Coroutine[Any, Any, Any], context: Context | None = None) -> Task:
        """Starts a task of Tenure's own, which has no place in a turn's tree and is never eager."""
        if not _anyio_is_wrapped and "anyio" in sys.modules:  # It is slow to import for nothing.
            _wrap_anyio()
        factory = self._loop.get_task_factory()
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

    def when_quiet(self, turn: Attempt, then: Callable[[], object]) -> None:
        """Calls `then` after a whole pass of the loop in which the turn scheduled no callback."""

        def probe(before: int, passes: int) -> None:
            limit = _PASSES_MAX_IN_CLEANUP if turn.cancelled else _PASSES_MAX
            if turn.callbacks != before and passes < limit:
                self.soon(probe, turn.callbacks, passes + 1)
                return
            self._probes -= 1
            if not self._probes:
                self._unwrap("call_soon")
            then()

        if not self._probes:
            self._wrap("call_soon", self._on_call_soon)
        self._probes += 1
        self.soon(probe, turn.callbacks, 0)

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
        pending = frame.attempt.runner.threads.pending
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
        return frame.attempt.timers.create(branch, when, callback, args, context, cancels)


_installed: WeakSet[Hooks] = WeakSet()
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
        members = sorted(members, key=lambda each: frame.seed_of(next(_parts(each, True), None)))
    return _OrderedSet(members)


def _sets_timers(frame: Frame) -> bool:
    return not frame.attempt.stopping and asyncio.current_task() is not None


def _caller(depth: int) -> str:
    return sys._getframe(depth).f_code.co_qualname


def _todo(queue: object) -> Collection[Future]:
    generator = getattr(queue, "generator", None)
    return generator.f_locals.get("todo", ()) if generator else ()


def _closed_over(future: Future) -> Iterator[object]:
    for callback, _ in future._callbacks or ():
        yield from (cell.cell_contents for cell in getattr(callback, "__closure__", None) or ())


def fire_timeout(callback: Any, args: tuple[object, ...], now: float) -> None:
    """Fires a timeout now, even early. anyio would look at the clock and ignore that."""
    if getattr(callback, "__qualname__", "") == "CancelScope._timeout":
        scope = callback.__self__
        scope._deadline = min(now, scope.deadline)
        scope.cancel()
    else:
        callback(*args)


def frames_of(task: Task) -> Iterator[FrameType]:
    """The frames of a task that is not running, outermost first."""
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def waiter_of(task: Task) -> Future | None:
    """The future that the task is blocked on, or None if it is about to run."""
    waiter: Future | None = task._fut_waiter  # type: ignore[attr-defined]
    return None if waiter is None or waiter.done() else waiter


def has_started(task: Task) -> bool:
    coroutine: Any = task.get_coro()
    native = hasattr(coroutine, "cr_suspended")
    return not native or inspect.getcoroutinestate(coroutine) != "CORO_CREATED"


def cancel_is_pending(task: Task) -> bool:
    return bool(task._must_cancel)  # type: ignore[attr-defined]


def awaited_by(task: Task, *, shielded: bool = True) -> list[Future]:
    """The futures that a task waits for, seen through `gather`, `wait`, task groups and so on."""
    waiter = waiter_of(task)
    if waiter is None:
        return []
    found: Collection[Future] = [waiter]
    for frame in [*frames_of(task)][:-3:-1]:
        read = _AWAITED.get(frame.f_code.co_qualname)
        if read and _is_library(frame) and not isinstance(waiter, asyncio.Task):
            awaited = read(frame.f_locals)
            found = awaited if all(map(asyncio.isfuture, awaited)) else found
            break
    if not all(isinstance(future, asyncio.Task) for future in found):
        found = [each for future in found for each in _parts(future, shielded)]
    return [future for future in found if not future.done()]


def _parts(future: Future, shielded: bool) -> Iterator[Future]:
    parts = getattr(future, "_children", None)
    if parts is None and shielded and type(future) is asyncio.Future:
        names = (getattr(callback, "__qualname__", "") for callback, _ in future._callbacks or ())
        if "shield.<locals>._outer_done_callback" in names:
            parts = [each for each in _closed_over(future) if asyncio.isfuture(each)][:1]
    if parts is None:
        yield future
    for part in parts or ():
        yield from _parts(part, shielded)


def waits_for_lock(task: Task) -> bool:
    return _is_in(task, _LOCKS)


def waits_for_queue(task: Task) -> bool:
    return _is_in(task, _QUEUES)


def waits_for_event(task: Task) -> bool:
    """One that is a library's way of waiting for a socket does not count."""
    ours = (f.f_code.co_qualname in ("Event.wait", "wait_for") for f in _library_frames(task))
    return _is_in(task, frozenset({"Event.wait"})) and all(ours)


def _is_in(task: Task, functions: frozenset[str]) -> bool:
    return any(frame.f_code.co_qualname in functions for frame in _library_frames(task))


def _library_frames(task: Task) -> Iterator[FrameType]:
    own = (frame for frame in frames_of(task) if frame.f_code.co_name != "_run_coro")
    return filter(_is_library, own)


def shares_cancels(task: Task) -> bool:
    """Whether a cancel of whoever waits for the task reaches it. `shield` keeps one off."""
    names = [getattr(callback, "__qualname__", "") for callback, _ in task._callbacks or ()]
    waiters = [name for name in names if not name.startswith("Activity.")]
    return bool(waiters) and not any(name.startswith(("shield.", "_wait.")) for name in waiters)


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("asyncio.", "anyio."))


def divert_cancels(task: Task, divert: Callable[[object], bool]) -> None:
    """Each cancel's message goes to `divert` first, which says whether it has taken the cancel.

    `asyncio.shield` protects an awaitable, but nothing public protects a block of a running task.
    """

    def cancel(msg: object = None) -> bool:
        return divert(msg) or type(task).cancel(task, msg)

    task.cancel = cancel  # type: ignore[method-assign]


def restore_cancels(task: Task) -> None:
    del task.cancel
