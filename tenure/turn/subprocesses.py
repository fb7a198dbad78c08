"""The processes that a step or an effect starts, which end if it is cancelled or cut off.

While a runtime has turns, the functions that start a process are wrapped to note it. asyncio and
anyio start theirs through `Popen`. Code outside a step or an effect passes straight through.
"""

from __future__ import annotations

import _posixsubprocess
import asyncio
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from traceback import walk_stack
from typing import Any

from tenure.bridge import Reply
from tenure.turn.frames import Frame, current

GRACE_SECONDS = 1.0
"""How long a process has between SIGTERM and SIGKILL."""

Ending = asyncio.Future[tuple[list[int], list[int]]]
"""Gives the processes that were found, and those of them that could not be ended."""

_ENV_POSITION = 10
_SHARING = (
    *("concurrent.futures.process", "joblib.", "loky."),
    *(f"multiprocessing.{name}" for name in ("pool", "managers", "forkserver", "resource_tracker")),
)
"""Modules whose processes may serve other calls too. Those are reported, and never ended."""
_asker: ContextVar[Frame | None] = ContextVar("asker", default=None)
"""The run that an executor's thread is working for."""
_originals: list[tuple[object, str, object]] = []
_creating = threading.Lock()


class _Started:
    """The processes of one run of a function. Its lock is held while one starts."""

    def __init__(self, frame: Frame) -> None:
        from tenure.processes import ProcessGroup

        assert frame.call
        tenant, session = frame.attempt.spec.key
        about = {"tenant": tenant, "session": session, frame.call.kind: frame.call.name}
        self.group = ProcessGroup(frame.attempt.env.process_folder, about)
        self.lock = threading.RLock()  # `Popen` may call `os.posix_spawn`.

    def end(self) -> tuple[list[int], list[int]]:
        with self.lock:
            pass  # Any process that was starting is now in the group.
        return self.group.end(GRACE_SECONDS)


def end(frame: Frame) -> Ending | None:
    """Ends the processes of a run that is given up, if it has any, and lets it start no more."""
    frame.given_up = True
    started, frame.processes = frame.processes, None
    if started is None:
        return None
    reply, env = Reply(), frame.attempt.env
    env.ending.add(reply.future)
    env.hooks.when_done(reply.future, env.ending.discard)
    env.threads.submit(started.end, reply)
    return reply.future


def release(frame: Frame) -> None:
    """Leaves the processes of a run that has ended by itself, which may have started a server."""
    started, frame.processes = frame.processes, None
    if started:
        started.group.release()


def _owner() -> Frame | None:
    """The run that the calling code is in. A task that outlives it, as a client's does, is not."""
    frame = current.get() or _asker.get()
    if frame is None or frame.call is None:
        return None
    is_on_loop = threading.get_ident() == frame.attempt.env.thread
    return None if frame.over and (is_on_loop or not frame.given_up) else frame


def on_behalf(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, for another thread, where the processes that it starts are still the caller's."""
    if (frame := _owner()) is None:
        return fn

    def working(*args: Any, **kwargs: Any) -> Any:
        token = _asker.set(frame)
        try:
            return fn(*args, **kwargs)
        finally:
            _asker.reset(token)

    return working


@contextmanager
def _starting() -> Iterator[_Started | None]:
    """Gives the processes that a new one is to join, if it is a step's or an effect's.

    A function in a thread cannot be cancelled, and would take a killed process for a failed one.
    So it gets its cancel here, before it tries again or goes on to the next.
    """
    frame, is_cleaning_up = _owner(), isinstance(sys.exception(), asyncio.CancelledError)
    if frame and not frame.given_up:
        with _creating:
            started = frame.processes = frame.processes or _Started(frame)
        with started.lock:
            if not frame.given_up:
                yield started
                return
        if frame.processes is started:  # It was given up before this could be seen.
            release(frame)
    if frame and not is_cleaning_up:
        raise asyncio.CancelledError
    yield None


def _marking_popen(start: Callable[..., None]) -> Callable[..., None]:
    @wraps(start)
    def __init__(child: subprocess.Popen[Any], /, *args: Any, **options: Any) -> None:
        if len(args) > _ENV_POSITION:
            return start(child, *args, **options)
        with _starting() as started:
            if started is None:
                return start(child, *args, **options)
            start(child, *args, **options | {"env": started.group.marked(options.get("env"))})
            started.group.add(child.pid)
        return None

    return __init__


def _marking_system(run: Callable[[Any], int]) -> Callable[[Any], int]:
    @wraps(run)
    def system(command: Any) -> int:
        with _starting() as started:
            if started:
                command = started.group.marked_command(os.fsdecode(command))
        return run(command)

    return system


def _marking_spawn(start: Callable[..., int]) -> Callable[..., int]:
    @wraps(start)
    def spawn(path: Any, argv: Any, env: Any, /, **options: Any) -> int:
        with _starting() as started:
            pid = start(path, argv, started.group.marked(env) if started else env, **options)
            if started:
                started.group.add(pid)
            return pid

    return spawn


def _noting_fork(start: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that gives a pid, alone or first in a pair. In a forked child that is 0."""

    @wraps(start)
    def noting(*args: Any, **options: Any) -> Any:
        with _starting() as started:
            result = start(*args, **options)
            if started and (pid := result if isinstance(result, int) else result[0]):
                started.group.add(pid, shared=_is_for_sharing())
            elif started:
                uninstall()  # No turn runs here, and another thread may have held a lock.
                started.group.enter_fork(shared=_is_for_sharing())
            return result

    return noting


def _is_for_sharing() -> bool:
    callers = (at.f_globals.get("__name__") or "" for at, _ in walk_stack(sys._getframe()))
    return any(each.startswith(_SHARING) for each in callers)


def _submitting_on_behalf(submit: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(submit)
    def submitting(pool: object, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, on_behalf(fn), *args, **kwargs)

    return submitting


def marking_loop_method(start: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `subprocess_exec` or `subprocess_shell` of a loop that does without `Popen`: uvloop."""

    async def marking(*args: Any, env: Any = None, **options: Any) -> Any:
        with _starting() as started:
            env = started.group.marked(env) if started else env
        return await start(*args, env=env, **options)

    return marking


def install() -> None:
    from concurrent.futures import ThreadPoolExecutor

    wrappers: tuple[tuple[object, str, Callable[[Any], object]], ...] = (
        (subprocess.Popen, "__init__", _marking_popen),
        (os, "system", _marking_system),
        *((os, name, _marking_spawn) for name in ("posix_spawn", "posix_spawnp")),
        *((os, name, _noting_fork) for name in ("fork", "forkpty")),
        (_posixsubprocess, "fork_exec", _noting_fork),  # `multiprocessing` spawns with it.
        (ThreadPoolExecutor, "submit", _submitting_on_behalf),
    )
    for owner, name, wrap in wrappers:
        _originals.append((owner, name, original := getattr(owner, name)))
        setattr(owner, name, wrap(original))


def uninstall() -> None:
    while _originals:
        setattr(*_originals.pop())
