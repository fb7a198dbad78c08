"""Virtual time, and event loops on it that can be frozen or killed between any two callbacks."""

import asyncio
from collections import deque
from contextlib import suppress
from contextvars import copy_context
from heapq import heappop, heappush
from itertools import count

from tenure import bridge


class Timeline:
    def __init__(self):
        self.now = 0.0
        self.errors = []
        """What callbacks raised that no one caught."""
        self.returned = []
        """Each coroutine that a thread has returned, with the loop that is to run it."""
        self.ready, self._timers, self._order = deque(), [], count()
        self.loops, self._running = [], None

    def new_loop(self):
        self.loops.append(_Loop(self))
        return self.loops[-1]

    def at(self, when, handle):
        heappush(self._timers, (when, next(self._order), handle))

    def step(self):
        """Runs one callback. Returns False if there is none left."""
        while self.ready or self._timers:
            if self.ready:
                handle = self.ready.popleft()
            else:
                when, _, handle = heappop(self._timers)
                self.now = self.now if handle._cancelled else max(self.now, when)
            loop = handle._loop
            if handle._cancelled or loop.killed:
                continue
            if loop.held is not None:
                loop.held.append(handle)
                continue
            if loop is not self._running:
                asyncio._set_running_loop(loop)
                self._running = loop
            try:
                handle._context.run(handle._callback, *handle._args)
            except (Exception, asyncio.CancelledError) as error:
                self.errors.append(error)
            return True
        return False

    def failures(self):
        """The tasks that raised, and that no one has asked about it."""
        return [task for loop in self.loops for task in loop.tasks if task._log_traceback]

    def close(self):
        """Only now does a killed process's code unwind, when nothing that it does can matter."""
        self.errors = []
        for loop in self.loops:
            asyncio._set_running_loop(loop)
            for task in loop.tasks:
                task._log_destroy_pending = False
                with suppress(Exception, asyncio.CancelledError):
                    task.get_coro().close()
            bridge._bridges.pop(loop, None)  # The calls that it never got would keep it alive.
        asyncio._set_running_loop(None)
        for coroutine, loop in self.returned:
            if loop.killed:
                coroutine.close()  # A dead process gives no warning that it was never awaited.


class _Handle:
    """As asyncio's handles, without their cost. A run makes hundreds."""

    __slots__ = ("_args", "_callback", "_cancelled", "_context", "_loop", "_when")

    def __init__(self, callback, args, loop, context, when=None):
        self._callback, self._args, self._loop, self._when = callback, args, loop, when
        self._context = copy_context() if context is None else context
        self._cancelled = False

    def cancel(self):
        self._cancelled, self._callback, self._args = True, None, None

    def cancelled(self):
        return self._cancelled

    def when(self):
        return self._when


class _Loop(asyncio.AbstractEventLoop):
    def __init__(self, timeline):
        self._timeline = timeline
        self.tasks = []
        self.killed = False
        self.held = self._factory = None

    def freeze(self):
        self.held = self.held or []

    def thaw(self):
        held, self.held = self.held or [], None
        self._timeline.ready.extend(held)

    def time(self):
        return self._timeline.now

    def call_soon(self, callback, *args, context=None):
        handle = _Handle(callback, args, self, context)
        self._timeline.ready.append(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        # Never quite at once, as on a real clock, or a wait for a rounding error would not end.
        return self.call_at(self._timeline.now + delay + 1e-9, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = _Handle(callback, args, self, context, when)
        self._timeline.at(when, handle)
        return handle

    def run_in_executor(self, executor, fn, *args):
        future = self.create_future()
        self.call_later(0.001, lambda: future.done() or future.set_result(fn(*args)))
        return future

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, name=None, context=None):
        make = self._factory or (lambda loop, coro, **kw: asyncio.Task(coro, loop=loop, **kw))
        self.tasks.append(make(self, coro, name=name, context=context))
        return self.tasks[-1]

    def get_task_factory(self):
        return self._factory

    def set_task_factory(self, factory):
        self._factory = factory

    def call_exception_handler(self, context):
        # A future's own report comes whenever the collector runs, which no seed fixes.
        if "future" not in context and "task" not in context:
            self._timeline.errors.append(context.get("exception") or context["message"])

    def get_debug(self):
        return False
