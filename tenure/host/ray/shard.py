"""What runs in a shard: an ordinary host, among which sessions are spread."""

from __future__ import annotations

import logging
import os
import pickle
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from tenure.actors.system import System
from tenure.actors.wiring import Ports
from tenure.adapters.ray.bus import RayBus
from tenure.adapters.ray.sources import Sources, import_from
from tenure.host.gc_tuning import tune_gc
from tenure.host.host import Host
from tenure.host.settings import Settings
from tenure.kernel.errors import CannotStart
from tenure.turn.port import Agents


class ShardPlan(NamedTuple):
    code: bytes
    """The pickled agents, and what is to prepare their system."""
    path: list[str]
    sources: Sources
    settings: Settings
    takes_tool_calls: bool

    @asynccontextmanager
    async def open(self, name: str, bus: RayBus) -> AsyncIterator[Callable[[float], None]]:
        def adapt(ports: Ports) -> Ports:
            assert ports.cluster
            changes = {"name": name, "spread": True, "bus": bus.before(ports.cluster.bus)}
            return replace(ports, cluster=ports.cluster._replace(**changes))  # type: ignore[arg-type]

        def allow(seconds: float) -> None:
            host.system.limits = host.system.limits._replace(shutdown_timeout=seconds)

        logging.getLogger("tenure").addHandler(logging.StreamHandler(sys.stderr))
        agents, prepare = self._load()
        tune_gc()
        host = _ShardHost(agents, self.settings, adapt, takes_tool_calls=self.takes_tool_calls)
        host.also_prepare = prepare
        async with host:
            yield allow

    def _load(self) -> tuple[Agents, Callable[[System], None] | None]:
        sys.path[:0] = map(os.path.abspath, self.path)
        import_from(self.sources)
        try:
            agents, prepare = pickle.loads(self.code)
        except Exception as error:
            raise CannotStart(
                f"The agent cannot be imported there: {type(error).__name__}: {error}.",
                "Only the gateway's current folder is sent along. Start in the folder of the "
                "agent's code, and install the packages that it needs on every node.",
            ) from error
        return agents, prepare


class _ShardHost(Host):
    also_prepare: Callable[[System], None] | None

    def prepare(self, system: System) -> None:
        note_failure = system.on_failure

        def failed(cause: BaseException) -> None:
            note_failure(cause)
            os._exit(1)  # Ray starts it again.

        system.on_failure = failed
        if self.also_prepare:
            self.also_prepare(system)
