"""Threads that a turn's code asks of asyncio's and anyio's pools, which the process shares.

They count against the turn's own share instead, and a function that was asked for before the fence
does not start after it. One that is asked for later does, since that is how code closes files and
connections as it unwinds.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from tenure.turn.frames import Frame, current
from tenure.turn.jobs import enter_thread
from tenure.turn.subprocesses import on_behalf


def asking_frame() -> Frame | None:
    """The frame of the calling code, if that is a turn's and runs on the turn's own loop."""
    frame = current.get()
    return frame if frame and frame.attempt.env.loop is asyncio._get_running_loop() else None


def executor(frame: Frame, chosen: Executor | None = None) -> Executor:
    """Runs functions in the frame's share, on Tenure's threads or those of a `chosen` executor."""
    return _Share(frame, chosen)


async def run_through(
    frame: Frame,
    in_worker: Callable[[Callable[[], object]], Awaitable[Any]],
    fn: Callable[[], object],
    *,
    queues: bool,
) -> Any:
    """Runs `fn` in the frame's share, on a library's thread, for which it may have to queue."""
    job = _Job(frame, queues)

    def run() -> object:
        if not job.start():
            raise asyncio.CancelledError
        try:
            enter_thread()
            return fn()
        finally:
            job.set_result(None)

    try:
        if not job.try_reserve():
            await job.reserve()
        return await in_worker(run)
    finally:
        job.cancel()


class _Job(Future[Any]):
    """One call of a function. It keeps its place in the share until it ends or is withdrawn."""

    def __init__(self, frame: Frame, queues: bool) -> None:
        super().__init__()
        self._frame, self._env, self._queued = frame, frame.attempt.env, False
        self._is_late = self._is_fenced()
        self._queued = queues

    def try_reserve(self) -> bool:
        if release := self._env.threads.try_reserve(self._frame.attempt.spec):
            self.on_end(release)
        return release is not None

    async def reserve(self) -> None:
        self._queued = True
        self.on_end(await self._env.threads.reserve(self._frame.attempt.spec))

    def start(self) -> bool:
        """Says, in the function's own thread, whether it may run."""
        if self._is_fenced() and not self._is_late:
            self.cancel()
        return self.set_running_or_notify_cancel()

    def cancel(self) -> bool:
        if self.running() and (tell := self._env.threads.on_abandoned):
            ended = self._env.loop.create_future()
            self.on_end(partial(ended.set_result, None))
            self._env.bridge.call(tell, self._frame.attempt.spec, ended)
        return super().cancel()

    def on_end(self, callback: Callable[[], object]) -> None:
        """The callback runs on the loop, unless that has closed."""
        loop = self._env.loop

        def ended(_: object) -> None:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(callback, context=Context())

        self.add_done_callback(ended)

    def _is_fenced(self) -> bool:
        """A turn that ends by itself calls nothing off. An effect outlives its attempt, as when a
        host stops, but after a wait in a queue another host may have settled it."""
        frame, attempt = self._frame, self._frame.attempt
        if frame.cut is None:
            return attempt.stopping and (attempt.fenced or attempt.cancelled)
        stale = attempt.cancelling or (self._queued and not frame.over)
        return frame.cut.done() or (attempt.fenced and stale)


class _Share(Executor):
    def __init__(self, frame: Frame, chosen: Executor | None) -> None:
        self._frame, self._env, self._chosen = frame, frame.attempt.env, chosen

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        job = _Job(self._frame, self._chosen is not None)
        work = on_behalf(partial(_run_nested, copy_context(), partial(fn, *args, **kwargs)))
        if job.try_reserve():
            self._start(job, work)
        else:
            waiting = self._env.hooks.start(self._start_when_free(job, work))
            job.on_end(waiting.cancel)
        return job

    async def _start_when_free(self, job: _Job, work: Callable[[], object]) -> None:
        try:
            await job.reserve()
        except asyncio.CancelledError:
            job.cancel()
            raise
        self._start(job, work)

    def _start(self, job: _Job, work: Callable[[], object]) -> None:
        def run() -> object:
            return work() if job.start() else None

        def done(value: object, error: BaseException | None) -> None:
            with suppress(InvalidStateError):  # It was withdrawn.
                if error is None:
                    job.set_result(value)
                else:
                    job.set_exception(error)

        def relay(future: Future[object]) -> None:
            if future.cancelled():
                job.cancel()
            else:
                error = future.exception()
                done(future.result() if error is None else None, error)

        if self._chosen is None:
            return self._env.threads.submit(run, done)
        try:
            return self._chosen.submit(run).add_done_callback(relay)
        except RuntimeError as error:  # It has been shut down.
            return done(None, error)


def _run_nested(asker: Context, work: partial[object]) -> object:
    """Marks the context that `work` runs in. `asyncio.to_thread` and its like bring their own."""
    if isinstance(context := getattr(work.func, "__self__", None), Context):
        context.run(enter_thread, asker)
        return work()
    context = copy_context()
    context.run(enter_thread, asker)
    return context.run(work)
