"""A home that no host is serving, as an operator's command sees it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from tenure.actors.system import System
from tenure.actors.wiring import Limits
from tenure.api.local import LocalService
from tenure.api.runtime import Runtime
from tenure.api.service import Caller, Service
from tenure.host.assembly import assemble
from tenure.host.host import Host
from tenure.host.settings import Settings
from tenure.kernel.commands import CallerCommand
from tenure.kernel.errors import Conflict
from tenure.kernel.results import Deletion
from tenure.kernel.transaction import Rules
from tenure.supervision.actor import Node

_LOOK_SECONDS = 0.2
_LOCK_SECONDS = 2.0


@asynccontextmanager
async def visit(settings: Settings, caller: Caller) -> AsyncIterator[Runtime]:
    """Reads take no lock, so they work beside a process that holds the home, and keep none out."""
    settings = replace(settings, listen=None, socket=None)
    if settings.store:  # There it can be one more host, which runs no agent.
        async with Host({}, settings) as host:
            yield host.runtime(caller)
        return
    with suppress(Conflict):
        async with Host({}, settings):
            pass  # Its recovery turns what a crash cut off into questions that can be listed.
    with ExitStack() as resources:
        system = System(assemble(settings, resources, lock=False), {}, Rules(), Limits())
        resources.callback(asyncio.create_task(_keep_looking(system)).cancel)
        yield Runtime(_Visitor(system, caller, settings))


async def _keep_looking(system: System) -> None:
    """No one tells this process what another commits."""
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        for key in system.feed.followed():
            system.feed.nudge(key)


class _Visitor(LocalService):
    """For anything but a read, it runs a host with no agents for the length of the call."""

    def __init__(self, system: System, caller: Caller, settings: Settings) -> None:
        super().__init__(system, caller)
        self._settings = settings

    async def command(
        self, session_id: str, command: CallerCommand, request: str | None = None
    ) -> Any:
        async with self._hosted() as service:
            return await service.command(session_id, command, request)

    async def delete_tenant(self, tenant: str) -> Deletion:
        async with self._hosted() as service:
            return await service.delete_tenant(tenant)

    async def tree(self, limit: int | None) -> Node:
        async with self._hosted() as service:
            return await service.tree(limit)

    async def kill(self, path: str) -> None:
        async with self._hosted() as service:
            await service.kill(path)

    async def diagnostics(self) -> dict[str, Any]:
        async with self._hosted() as service:
            return await service.diagnostics()

    @asynccontextmanager
    async def _hosted(self) -> AsyncIterator[Service]:
        give_up = time.monotonic() + _LOCK_SECONDS  # The holder may be just another command.
        async with AsyncExitStack() as stack:
            while True:
                try:
                    host = await stack.enter_async_context(Host({}, self._settings))
                    break
                except Conflict as held:
                    if time.monotonic() > give_up:
                        raise Conflict(
                            f"{held.message} It is not listening, so it can only be read.",
                            "Start it with the setting listen, such as TENURE_LISTEN=127.0.0.1:0.",
                        ) from None
                await asyncio.sleep(_LOOK_SECONDS / 4)
            yield host.runtime(self.caller).service
