"""A real runtime in a temporary home, with a clock that can jump and a simulated crash."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, cast
from uuid import uuid4

from tenure.actors.wiring import Notice, Observer, Ports
from tenure.api.runtime import Runtime
from tenure.api.service import DEFAULT_TENANT, Service
from tenure.bridge import on_scheduler
from tenure.host.app_version import app_version_of
from tenure.host.apps import App, open_app
from tenure.host.host import Host
from tenure.host.settings import DEFAULTS, Settings, load_settings
from tenure.kernel.commands import CallerCommand
from tenure.kernel.errors import TenureError
from tenure.kernel.events import TurnResumed, TurnStarted
from tenure.ports.store import Append, Store
from tenure.testing.recorder import Recorder
from tenure.turn.port import Agents
from tenure.values import checks

if TYPE_CHECKING:
    from tenure.host.setting_keywords import SettingKeywords

_EXTERNAL_SETTINGS = (
    *("store", "redis", "blobs", "archives", "backend", "listen", "socket"),
    "notify_url",
)
_CLAIMS = (TurnStarted.TYPE, TurnResumed.TYPE)
_R = TypeVar("_R", bound="ThrowawayRuntime")


def throwaway(
    agent: App | str, **settings: Unpack[SettingKeywords]
) -> AbstractAsyncContextManager[ThrowawayRuntime]:
    """`tenure.open` for tests. It never uses the store or the home that your settings name."""
    return started(ThrowawayRuntime, agent, dict(settings))


@asynccontextmanager
async def started(
    make: Callable[[Agents, Settings], _R], agent: App | str, settings: dict[str, Any]
) -> AsyncIterator[_R]:
    """Runs the runtime that `make` gives, in a temporary home."""
    with TemporaryDirectory(prefix="tenure-") as home:
        async with open_app(agent) as agents:
            runtime = make(agents, scratch_settings(home, settings))
            await runtime._start()
            try:
                yield runtime
            finally:
                await runtime._current.stack.aclose()


def scratch_settings(home: str, given: dict[str, Any]) -> Settings:
    """The usual settings, less those that reach beyond `home`, unless they are in `given`."""
    local = {key: DEFAULTS[key] for key in _EXTERNAL_SETTINGS if key not in given}
    return replace(load_settings({"home": home} | given), **local)


class ThrowawayRuntime(Runtime):
    """A runtime for tests. Handles and waiting calls survive its crashes and restarts."""

    def __init__(self, agents: Agents, settings: Settings) -> None:
        super().__init__(cast(Service, _RetryingService(self)))
        self.recorder = Recorder()
        version = settings.app_version or app_version_of(agents)  # A restart is no deploy.
        self._agents, self._settings = agents, replace(settings, app_version=version)
        self._clock = JumpingClock()
        self._current: _Incarnation

    def now(self) -> float:
        return self._clock.now()

    async def advance(self, seconds: float) -> None:
        """Moves the clock on, so that sleeps, delays and the turns' timeouts fall due."""
        await self._clock.advance(self._current.host, checks.amount(seconds, "seconds"))

    async def restart(self) -> None:
        """Stops cleanly, and starts again on the same home."""
        run = self._current
        run.ended = True
        try:
            await run.stack.aclose()
            await self._start()
        finally:
            run.replaced.set()

    async def crash(self, grace: float = 1.0) -> None:
        """Starts again with only what was committed before this call, as after `kill -9`.

        An effect that is under way gets `grace` seconds to finish, as it might on a remote service.
        Its result is lost either way.
        """
        run = self._current
        run.ended = run.crashed = True
        run.host.shutdown_timeout = checks.amount(grace, "grace")
        restarting = asyncio.ensure_future(self.restart())
        try:
            while not run.host.system.ingress.refusal and not restarting.done():
                await asyncio.sleep(0.001)
            await on_scheduler(run.host.ports.scheduler, lambda: None)
        finally:
            run.fenced.set()
        await restarting

    def _observers(self) -> list[Observer]:
        """What watches each start of the host. Subclasses add to it."""
        return [self.recorder.observer(self._settings.cancel_timeout)]

    def _on_commit(self, appends: Sequence[Append], when: str) -> None:
        """For subclasses: runs `before` and `after` each commit, and may mark the host crashed."""

    async def _start(self) -> None:
        run = _Incarnation(self._on_commit)

        def adapt(ports: Ports) -> Ports:
            run.store = ports.store
            return replace(ports, store=cast(Store, run), clock=self._clock)

        run.host = Host(self._agents, self._settings, adapt, observers=self._observers())
        await run.stack.enter_async_context(run.host)
        run.service, self._current = run.host.runtime().service, run


class JumpingClock:
    """The wall clock, plus the time that a test has skipped."""

    def __init__(self) -> None:
        self._skipped = 0.0

    def now(self) -> float:
        return time.time() + self._skipped

    async def advance(self, host: Host, seconds: float) -> None:
        def jump() -> None:
            host.system.timers.tell(Notice.CLOCK_JUMPED)
            if host.system.shares:
                host.system.shares.skip(seconds)

        self._skipped += seconds
        await on_scheduler(host.ports.scheduler, jump)


class _Incarnation:
    """One run of the host, from a start to a stop or crash. It also wraps that host's store.

    Code in a process cannot be killed. So after a crash its writes go nowhere, and are answered
    only once every turn is fenced, and never so that one starts or resumes. From then on it can do
    no more than a dead process can.
    """

    host: Host
    store: Store
    service: Service

    def __init__(self, on_commit: Callable[[Sequence[Append], str], None]) -> None:
        self._on_commit = on_commit
        self.stack = AsyncExitStack()
        self.ended = self.crashed = False
        self.fenced, self.replaced = threading.Event(), asyncio.Event()
        self.lost: list[Append] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.store, name)

    def append(self, appends: Sequence[Append]) -> list[bool]:
        self._on_commit(appends, "before")
        if self.crashed:
            self.lost += appends
            written = [not any(v.type in _CLAIMS for v in each.events) for each in appends]
        else:
            written = self.store.append(appends)
            self._on_commit(appends, "after")
        if self.crashed:
            self.fenced.wait(timeout=10)
        return written


class _RetryingService:
    """Repeats a call after a restart, as a client does when its connection is lost."""

    def __init__(self, runtime: ThrowawayRuntime, tenant: str = DEFAULT_TENANT) -> None:
        self._runtime, self._tenant = runtime, tenant

    def for_tenant(self, tenant: str) -> _RetryingService:
        return _RetryingService(self._runtime, checks.tenant(tenant))

    def __getattr__(self, name: str) -> Any:
        if name in ("follow", "stream"):
            return getattr(self._runtime._current.service.for_tenant(self._tenant), name)
        return lambda *args: self._retry(lambda service: getattr(service, name)(*args))

    async def command(
        self, session_id: str, command: CallerCommand, request: str | None = None
    ) -> Any:
        request = request or uuid4().hex
        return await self._retry(lambda service: service.command(session_id, command, request))

    async def _retry(self, call: Callable[[Service], Awaitable[Any]]) -> Any:
        while True:
            run = self._runtime._current
            try:
                answer = await call(run.service.for_tenant(self._tenant))
                if not run.ended:
                    return answer
            except TenureError:
                if not run.ended:
                    raise
            await run.replaced.wait()
            if self._runtime._current is run:
                raise TenureError("The runtime did not start again.")
