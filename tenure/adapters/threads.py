"""A pool of daemon threads, so that code which never returns cannot keep the process alive."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from tenure import logs
from tenure.ports.runtime import Done

_IDLE_SECONDS = 10.0


class ThreadPool:
    """An `Executor` that grows on demand up to `size` threads.

    The thread that became idle last gets the next job, so that spare ones time out and end.
    """

    def __init__(self, name: str, size: int | None) -> None:
        self._name, self._size = name, size
        self._lock = threading.Lock()
        self._jobs: deque[tuple[Callable[[], object], Done]] = deque()
        self._idle: dict[threading.Thread, threading.Lock] = {}
        self._reporting: set[int] = set()
        """Threads that are in a `done` callback. One that submits a job there runs it itself."""
        self._count = 0
        self._closed = False

    def submit(self, work: Callable[[], object], done: Done) -> None:
        with self._lock:
            self._jobs.append(job := (work, done))
            if (me := threading.get_ident()) in self._reporting:
                self._reporting.remove(me)
                return
            if self._idle:
                self._idle.popitem()[1].release()
                return
            if self._count == self._size:
                return
            self._count += 1
        try:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        except RuntimeError as error:
            self._refuse(job, error)

    def close(self) -> None:
        """Ends the idle threads now, and each of the others when it runs out of work."""
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, {}
        for thread, wakeup in idle.items():
            wakeup.release()
            thread.join(timeout=1)

    def _refuse(self, job: tuple[Callable[[], object], Done], error: RuntimeError) -> None:
        """The system has no thread to give. The job fails, unless another thread has taken it."""
        with self._lock:
            self._count -= 1
            if job not in self._jobs:
                return
            self._jobs.remove(job)
        job[1](None, error)

    def _serve(self) -> None:
        wakeup = threading.Lock()
        wakeup.acquire()
        while job := self._next_job(wakeup):
            self._run(*job)
            del job

    def _next_job(self, wakeup: threading.Lock) -> tuple[Callable[[], object], Done] | None:
        """Waits for a job. None ends the thread, after the idle timeout or once the pool closes."""
        me, timed_out = threading.current_thread(), False
        while True:
            with self._lock:
                if timed_out and self._idle.pop(me, None) is None:
                    wakeup.acquire(blocking=False)  # It was woken just as the wait timed out.
                if self._jobs:
                    return self._jobs.popleft()
                if timed_out or self._closed:
                    self._count -= 1
                    return None
                self._idle[me] = wakeup
            timed_out = not wakeup.acquire(timeout=_IDLE_SECONDS)

    def _run(self, work: Callable[[], object], done: Done) -> None:
        value, failure, me = None, None, threading.get_ident()
        try:
            value = work()
        except BaseException as error:
            failure = error
        self._reporting.add(me)
        try:
            done(value, failure)
        except BaseException as error:
            logs.error("worker.callback_failed", exc_info=error)
        self._reporting.discard(me)
