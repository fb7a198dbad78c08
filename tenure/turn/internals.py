"""Reads what asyncio keeps private about a task: what it waits for, and whether it is cancelled.

A replay has to know these things, and asyncio offers no way to ask. Only this module and `hooks`
lean on asyncio's internals.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

Task = asyncio.Task[Any]
Future = asyncio.Future[Any]

_AWAITED: dict[str, Callable[[dict[str, Any]], Collection[Future]]] = {
    "_wait": lambda names: names["fs"],
    "wait_for": lambda names: [names["fut"]],
    "_cancel_and_wait": lambda names: [names["fut"]],
    "TaskGroup.__aexit__": lambda names: names["self"]._tasks,
    "TaskGroup._aexit": lambda names: names["self"]._tasks,
    "as_completed.<locals>._wait_for_one": lambda names: _todo(names["done"]),
    "_AsCompletedIterator._wait_for_one": lambda names: names["self"]._todo,
}
_LOCKS = frozenset({"Lock.acquire", "Semaphore.acquire", "CapacityLimiter.acquire_on_behalf_of"})
_QUEUES = frozenset(
    {"Queue.get", "Queue.put", "Queue.join", "Condition.wait"}
    | {"MemoryObjectReceiveStream.receive", "MemoryObjectSendStream.send"}
)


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
        found = [each for future in found for each in parts_of(future, shielded)]
    return [future for future in found if not future.done()]


def parts_of(future: Future, shielded: bool) -> Iterator[Future]:
    """The futures that a `gather` or a `shield` is made of, or else the future itself."""
    parts = getattr(future, "_children", None)
    if parts is None and shielded and type(future) is asyncio.Future:
        names = (getattr(callback, "__qualname__", "") for callback, _ in future._callbacks or ())
        if "shield.<locals>._outer_done_callback" in names:
            parts = [each for each in _closed_over(future) if asyncio.isfuture(each)][:1]
    if parts is None:
        yield future
    for part in parts or ():
        yield from parts_of(part, shielded)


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
