"""A host's reports on itself. Any thread's event loop may ask, and the store may be down."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TypeVar

from tenure.actors.ingress import Ingress
from tenure.bridge import in_worker, on_scheduler
from tenure.journal import access
from tenure.kernel.errors import TenureError, UnsupportedCapability
from tenure.kernel.events import Payload
from tenure.kernel.results import LimitUse
from tenure.kernel.states import State
from tenure.observability import bundle
from tenure.observability.lifecycle import EVENTS_KEPT, SMOKE_TESTED, HostState, Lifecycle
from tenure.observability.meters import Meters
from tenure.observability.probes import Capabilities
from tenure.ports.runtime import Executor, Scheduler
from tenure.ports.store import Store
from tenure.supervision.tree import SupervisionTree

T = TypeVar("T")

_CENSUS_REST = 20
"""A count of the sessions stands for this many times as long as it took."""

_UNCOUNTED: Payload = dict.fromkeys(("sessions", "queued", "pending", "missing_agents"))


@dataclass
class HostOperations:
    """Answers the health, readiness, diagnostics, metrics and bundle requests of one host."""

    lifecycle: Lifecycle
    meters: Meters
    capabilities: Capabilities
    tree: SupervisionTree
    ingress: Ingress
    records: Store
    scheduler: Scheduler
    workers: Executor
    timeout: float
    describe: Callable[[], Payload]
    """Gives the host's id, agents, plan, store and queues. It is called on the scheduler."""
    missing_agents: Callable[[], dict[str, int]]
    limits: Callable[[], Awaitable[list[LimitUse]]] | None
    smoke_test: Callable[[], Awaitable[list[Payload]]] | None

    def __post_init__(self) -> None:
        self._census, self._census_due = _UNCOUNTED, 0.0

    async def health(self) -> tuple[bool, Payload]:
        """Whether the journal runs. A host that drains stops it last, and is healthy until gone."""

        def alive() -> bool:
            return self.lifecycle.state is HostState.DRAINING or self.tree.is_running("journal")

        try:
            async with asyncio.timeout(self.timeout):
                ok = await self._on_scheduler(alive)
        except TimeoutError:
            ok = False
        return ok, {"status": "alive" if ok else "failed"}

    async def readiness(self, smoke: bool) -> tuple[bool, Payload]:
        """Whether the host takes work. Anyone may ask without `smoke`, so that names nothing."""
        start = time.monotonic()
        serving = self.lifecycle.state in (HostState.READY, HostState.DEGRADED)
        ready = serving and not any(each.required for each in self.capabilities.down())
        details = {}
        if not smoke:
            self.meters.latency["readiness"].add(time.monotonic() - start)
        elif self.smoke_test:
            details["probes"] = probes = await self.smoke_test()
            self.lifecycle.record(SMOKE_TESTED, {"probes": probes})
            ready = ready and all(probe["status"] != "failed" for probe in probes)
        else:
            raise UnsupportedCapability(
                "This host's smoke probes are off.", "Start it with the setting probe_smoke."
            )
        return ready, {"status": "ready" if ready else "not ready", **details}

    async def diagnostics(self) -> Payload:
        await self._count_sessions()
        return await self._on_scheduler(self._snapshot)

    async def metrics(self) -> bytes:
        from tenure.observability.metrics import exposition

        limits = await self.limits() if self.limits and not self.ingress.stopped else []
        return exposition(await self.diagnostics() | {"limits": limits})

    async def bundle(self) -> Payload:
        stored: list[Payload] = []
        with suppress(TimeoutError, TenureError):
            async with asyncio.timeout(self.timeout):
                rows = await in_worker(self.workers, partial(self.records.host_log, EVENTS_KEPT))
                stored = [{"seq": seq} | json.loads(body) for seq, body in rows]
        await self._count_sessions()
        return await self._on_scheduler(partial(self._bundle, stored))

    async def changes(self) -> list[Payload]:
        return await in_worker(self.workers, partial(access.changes, self.records))

    def save_bundle(self, home: Path) -> None:
        """Writes a bundle at once, on the scheduler, since the host may be about to end."""
        bundle.save(self._bundle([]), home / bundle.FAILURE_FILE)

    async def _on_scheduler(self, read: Callable[[], T]) -> T:
        """Reads the actors' state. Once they have stopped it is fixed, and read from here."""
        return read() if self.ingress.stopped else await on_scheduler(self.scheduler, read)

    def _bundle(self, stored: list[Payload]) -> Payload:
        snapshot = self._snapshot()
        ours = {event["time"] for event in stored if event["host"] == snapshot["host"]}
        unwritten = [event for event in list(self.lifecycle.recent) if event["time"] not in ours]
        return bundle.make(snapshot, self.tree.describe(bundle.CHILDREN_SHOWN), stored + unwritten)

    def _snapshot(self) -> Payload:
        described, lifecycle = self.describe(), self.lifecycle
        return {
            **described,
            "version": _version(),
            "state": lifecycle.state.value,
            "uptime": time.time() - lifecycle.began,
            "stages": {name: seconds for name, (_, seconds) in lifecycle.stages.items()},
            "capabilities": [
                each._asdict() | {"features": list(each.features)}
                for each in self.capabilities.known.values()
            ],
            "store": described["store"] | self._census,
            **self.meters.describe(),
        }

    async def _count_sessions(self) -> None:
        """Refreshes the census. It reads every session's row, so few wait for a slow one."""
        start, counting = time.monotonic(), Future[None]()

        def counted(census: Payload, error: BaseException | None) -> None:
            now = time.monotonic()
            self._census_due = now + min(60.0, _CENSUS_REST * (now - start))
            self._census = _UNCOUNTED if error else census
            counting.set_result(None)

        if start >= self._census_due and not self.ingress.stopped:
            self._census_due = float("inf")
            self.workers.submit(self._count, counted)
            timeout = self.timeout if self._census is _UNCOUNTED else 0.1
            await asyncio.wait([asyncio.wrap_future(counting)], timeout=timeout)

    def _count(self) -> Payload:
        rows = self.records.census()
        return {
            "sessions": {state.value: 0 for state in State} | {row[0]: row[1] for row in rows},
            "queued": sum(row[2] for row in rows),
            "pending": sum(row[3] for row in rows),
            "missing_agents": self.missing_agents(),
        }


@cache
def _version() -> str:
    try:
        return version("tenure")
    except PackageNotFoundError:  # It is run from a checkout.
        return "unknown"
