"""`open`, `spawn` and `connect` for programs with no event loop, such as Flask's or Django's.

    runtime = tenure.sync.connect(home="data")
    session = runtime.session("customer-42")
    print(session.result(session.send("Hello").input_id).output)

Each runs the async runtime on a thread of its own, and any thread may call it.
"""

from __future__ import annotations

import asyncio
import atexit
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from concurrent.futures import CancelledError
from contextlib import AbstractAsyncContextManager, suppress
from copy import copy
from functools import partial, wraps
from typing import Concatenate, Generic, ParamSpec, Self, TypeVar

from tenure.api import runtime as _runtime
from tenure.api import session as _session
from tenure.bridge import LoopThread
from tenure.host import client, opening
from tenure.kernel.command_table import SessionMethods
from tenure.kernel.errors import Conflict, DependencyUnavailable

A = TypeVar("A")
P = ParamSpec("P")
R = TypeVar("R")

_Entry = AbstractAsyncContextManager[_runtime.Runtime]


class _Thread(LoopThread):
    """The thread of one runtime. It refuses the calls that could only hang."""

    def __init__(self) -> None:
        super().__init__("tenure-sync")
        self.pid = os.getpid()

    def run(self, work: Callable[[], Awaitable[R]]) -> R:
        async def run() -> R:
            return await work()

        if self.pid != os.getpid():
            raise Conflict(
                "This runtime was opened before the process forked.",
                "Open it in each worker, after the fork.",
            )
        if asyncio._get_running_loop() is self.loop:
            raise Conflict(
                "A blocking call from async agent code would wait for itself.",
                "Make the call in a sync function, through turn.step or turn.effect.",
            )
        with suppress(CancelledError):
            return self.wait_for(run())
        raise DependencyUnavailable("The runtime has stopped or been closed.", "Open it again.")


class _Facade(Generic[A]):
    """Wraps an async object whose methods are to run on a runtime's thread."""

    def __init__(self, inner: A, thread: _Thread) -> None:
        self._inner, self._thread = inner, thread

    def _wait_for(self, work: Callable[[], Awaitable[R]]) -> R:
        return self._thread.run(work)


def _blocking(
    method: Callable[Concatenate[A, P], Awaitable[R]],
) -> Callable[Concatenate[_Facade[A], P], R]:
    @wraps(method)
    def call(self: _Facade[A], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._wait_for(partial(method, self._inner, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[A, P], AsyncGenerator[R]],
) -> Callable[Concatenate[_Facade[A], P], Generator[R]]:
    @wraps(method)
    def iterate(self: _Facade[A], /, *args: P.args, **kwargs: P.kwargs) -> Generator[R]:
        # When the generator is dropped, the loop that ran it closes it.
        items = method(self._inner, *args, **kwargs)
        with suppress(StopAsyncIteration):
            while True:
                yield self._wait_for(items.__anext__)

    return iterate


def _with_blocking_rows(cls: type[A]) -> type[A]:
    """Overrides each method that the class has from the command table with one that blocks."""
    for name, method in vars(SessionMethods).items():
        if not name.startswith("_"):
            setattr(cls, name, _blocking(method))
    return cls


@_with_blocking_rows
class Session(_Facade[_session.Session], SessionMethods):
    """`tenure.Session`, with methods that block."""

    send = _blocking(_session.Session.send)
    steer = _blocking(_session.Session.steer)
    signal = _blocking(_session.Session.signal)
    create = _blocking(_session.Session.create)
    rewind = _blocking(_session.Session.rewind)
    upload = _blocking(_session.Session.upload)
    download = _blocking(_session.Session.download)
    history = _blocking(_session.Session.history)
    approve = _blocking(_session.Session.approve)
    deny = _blocking(_session.Session.deny)
    events = _iterating(_session.Session.events)
    stream = _iterating(_session.Session.stream)
    watch = _iterating(_session.Session.watch)

    @property
    def id(self) -> str:
        return self._inner.id

    def __repr__(self) -> str:
        return repr(self._inner)

    def top_up(self, **amounts: float) -> None:
        self._wait_for(partial(self._inner.top_up, **amounts))

    def fork(self, new_id: str | None = None, *, after_turn: int | None = None) -> Session:
        fork = self._wait_for(partial(self._inner.fork, new_id, after_turn=after_turn))
        return Session(fork, self._thread)


class Runtime(_Facade[_runtime.Runtime]):
    """`tenure.Runtime`, with methods that block. `with`, `close` or the program's end closes it."""

    sessions = _blocking(_runtime.Runtime.sessions)
    count_sessions = _blocking(_runtime.Runtime.count_sessions)
    pending = _blocking(_runtime.Runtime.pending)
    totals = _blocking(_runtime.Runtime.totals)
    tenants = _blocking(_runtime.Runtime.tenants)
    audit = _blocking(_runtime.Runtime.audit)
    app_versions = _blocking(_runtime.Runtime.app_versions)
    schedule = _blocking(_runtime.Runtime.schedule)
    schedules = _blocking(_runtime.Runtime.schedules)
    unschedule = _blocking(_runtime.Runtime.unschedule)
    delete_tenant = _blocking(_runtime.Runtime.delete_tenant)
    tree = _blocking(_runtime.Runtime.tree)
    kill = _blocking(_runtime.Runtime.kill)
    limits = _blocking(_runtime.Runtime.limits)
    reload = _blocking(_runtime.Runtime.reload)
    diagnostics = _blocking(_runtime.Runtime.diagnostics)

    def __init__(self, entry: _Entry) -> None:
        self._entry: _Entry | None = entry
        thread = _Thread()
        try:
            super().__init__(thread.run(entry.__aenter__), thread)
        except BaseException:
            thread.close()
            raise
        atexit.register(self.close)

    def tenant(self, name: str) -> Runtime:
        """This runtime for another tenant's sessions. Closing that leaves this one open."""
        other = copy(self)
        other._inner, other._entry = self._inner.tenant(name), None
        return other

    def session(
        self,
        id: str | None = None,
        *,
        agent: str | None = None,
        metadata: object = None,
        budget: Mapping[str, float] | None = None,
    ) -> Session:
        inner = self._inner.session(id, agent=agent, metadata=metadata, budget=budget)
        return Session(inner, self._thread)

    def close(self) -> None:
        atexit.unregister(self.close)
        thread = self._thread
        if self._entry and not thread.closed and thread.pid == os.getpid():
            try:
                thread.run(partial(self._entry.__aexit__, None, None, None))
            finally:
                thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _entering(entry: Callable[P, _Entry]) -> Callable[P, Runtime]:
    @wraps(entry)
    def enter(*args: P.args, **kwargs: P.kwargs) -> Runtime:
        return Runtime(entry(*args, **kwargs))

    return enter


open = _entering(opening.open)
spawn = _entering(client.spawn)
connect = _entering(client.connect)
