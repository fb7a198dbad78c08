"""A real runtime in a folder that is thrown away, with a clock that jumps and a plug to pull."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any, cast
from uuid import uuid4

from tenure.actors.system import System
from tenure.actors.wiring import Ports
from tenure.api.runtime import Runtime
from tenure.api.service import Service
from tenure.bridge import on_scheduler
from tenure.host.host import Host, named_agents
from tenure.host.settings import DEFAULTS, Settings, load_settings
from tenure.kernel.commands import CallerCommand
from tenure.kernel.errors import TenureError
from tenure.kernel.events import TURN_RESUMED, TURN_STARTED
from tenure.ports.store import Append, Store
from tenure.testing.witness import Witness
from tenure.turn.port import Agent, Agents
from tenure.values import checks

_BEYOND_THE_HOME = ("store", "redis", "blobs", "archives", "backend", "listen", "socket")
_CLAIMS = (TURN_STARTED, TURN_RESUMED)


def throwaway(
    agent: Agent | Agents, **settings: Any
) -> AbstractAsyncContextManager[ThrowawayRuntime]:
    """`tenure.open` for tests. It never uses the store or the home that your settings name."""
    return prepared(agent, settings, lambda system: None)


@asynccontextmanager
async def prepared(
    agent: Agent | Agents, settings: dict[str, Any], prepare: Callable[[System], None]
) -> AsyncIterator[ThrowawayRuntime]:
    """A throwaway that calls `prepare` at each start, before any session is recovered."""
    with TemporaryDirectory(prefix="tenure-") as home:
        runtime = ThrowawayRuntime(named_agents(agent), scratch_settings(home, settings))
        runtime._prepare = prepare
        await runtime._start()
        try:
            yield runtime
        finally:
            await runtime._life.stack.aclose()


def scratch_settings(home: str, given: dict[str, Any]) -> Settings:
    """The usual settings, less those that reach beyond `home`, unless they are in `given`."""
    local = {key: DEFAULTS[key] for key in _BEYOND_THE_HOME if key not in given}
    return replace(load_settings({"home": home} | given), **local)


class ThrowawayRuntime(Runtime):
    """Its sessions' handles, and calls that wait on them, last through a crash or a restart."""

    def __init__(self, agents: Agents, settings: Settings) -> None:
        super().__init__(cast(Service, _Lasting(self)))
        self.witness = Witness()
        self._agents, self._settings = agents, settings
        self._clock = JumpingClock()
        self._prepare: Callable[[System], None] = lambda system: None
        self._life: _Life

    def now(self) -> float:
        return self._clock.now()

    async def advance(self, seconds: float) -> None:
        """Moves the clock on, so that sleeps, delays and the turns' timeouts fall due."""
        await self._clock.advance(self._life.host.system, checks.amount(seconds, "seconds"))

    async def restart(self) -> None:
        """Stops cleanly, and starts again on the same home."""
        life = self._life
        life.over = True
        try:
            await life.stack.aclose()
            await self._start()
        finally:
            life.replaced.set()

    async def crash(self, grace: float = 1.0) -> None:
        """Starts again with only what was committed before this call, as after `kill -9`.

        An effect that is under way gets `grace` seconds to finish, as it might on a remote service.
        Its result is lost either way.
        """
        life = self._life
        life.over = life.crashed = True
        system = life.host.system
        system.limits = system.limits._replace(shutdown_timeout=checks.amount(grace, "grace"))
        restarting = asyncio.ensure_future(self.restart())
        try:
            while not system.refusal and not restarting.done():
                await asyncio.sleep(0.001)
            await on_scheduler(system.ports.scheduler, lambda: None)
        finally:
            life.fenced.set()
        await restarting

    async def _start(self) -> None:
        life = _Life()

        def adapt(ports: Ports) -> Ports:
            life.store = ports.store
            return replace(ports, store=cast(Store, life), clock=self._clock)

        life.host = WitnessedHost(self._agents, self._settings, adapt, self.witness, self._prepare)
        await life.stack.enter_async_context(life.host)
        life.service, self._life = life.host.runtime().service, life


class WitnessedHost(Host):
    """A host whose system is watched from before it recovers its first session."""

    def __init__(
        self,
        agents: Agents,
        settings: Settings,
        adapt: Callable[[Ports], Ports],
        witness: Witness,
        prepare: Callable[[System], None] = lambda system: None,
    ) -> None:
        super().__init__(agents, settings, adapt)
        self._witness, self._prepare_more = witness, prepare

    def prepare(self, system: System) -> None:
        super().prepare(system)
        self._witness.watch(system)
        self._prepare_more(system)


class JumpingClock:
    def __init__(self) -> None:
        self._skipped = 0.0

    def now(self) -> float:
        return time.time() + self._skipped

    async def advance(self, system: System, seconds: float) -> None:
        self._skipped += seconds
        await on_scheduler(system.ports.scheduler, system.clock_jumped)


class _Life:
    """One run of the host, and the store as that host sees it.

    Code in a process cannot be killed. So after a crash its writes go nowhere, and are answered
    only once every turn is fenced, and never so that one starts or resumes. From then on it can do
    no more than a dead process can.
    """

    host: Host
    store: Store
    service: Service

    def __init__(self) -> None:
        self.stack = AsyncExitStack()
        self.over = self.crashed = False
        self.fenced, self.replaced = threading.Event(), asyncio.Event()
        self.lost: list[Append] = []
        self.trip: Callable[[Sequence[Append], str], None] = lambda appends, when: None
        """Hears of each commit, `before` and `after` it, and may set `crashed`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.store, name)

    def append(self, appends: Sequence[Append]) -> list[bool]:
        self.trip(appends, "before")
        if self.crashed:
            self.lost += appends
            written = [not any(v.type in _CLAIMS for v in each.events) for each in appends]
        else:
            written = self.store.append(appends)
            self.trip(appends, "after")
        if self.crashed:
            self.fenced.wait(timeout=10)
        return written


class _Lasting:
    """Asks again after a restart, as a client does when its connection is lost."""

    def __init__(self, runtime: ThrowawayRuntime) -> None:
        self._runtime = runtime

    def __getattr__(self, name: str) -> Any:
        if name in ("follow", "stream"):
            return getattr(self._runtime._life.service, name)
        return lambda *args: self._ask(lambda service: getattr(service, name)(*args))

    async def command(
        self, session_id: str, command: CallerCommand, request: str | None = None
    ) -> Any:
        request = request or uuid4().hex
        return await self._ask(lambda service: service.command(session_id, command, request))

    async def _ask(self, call: Callable[[Service], Awaitable[Any]]) -> Any:
        while True:
            life = self._runtime._life
            try:
                answer = await call(life.service)
                if not life.over:
                    return answer
            except TenureError:
                if not life.over:
                    raise
            await life.replaced.wait()
            if self._runtime._life is life:
                raise TenureError("The runtime did not start again.")
