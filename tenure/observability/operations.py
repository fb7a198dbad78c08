"""What a host says of itself. Any thread's event loop may ask, and the store may be down."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, TypeVar

from tenure.bridge import in_worker, on_scheduler
from tenure.host.plan import settings_of
from tenure.kernel.errors import TenureError, UnsupportedCapability
from tenure.kernel.events import Payload
from tenure.kernel.states import State
from tenure.observability import bundle
from tenure.observability.lifecycle import EVENTS_KEPT, HostState
from tenure.observability.meters import BOUNDS

if TYPE_CHECKING:
    from tenure.host.host import Host

T = TypeVar("T")

_CENSUS_REST = 20
"""A count of the sessions stands for this many times as long as it took."""

_UNCOUNTED: Payload = dict.fromkeys(("sessions", "queued", "pending", "missing_agents"))


class HostOperations:
    def __init__(self, host: Host) -> None:
        self._host, self._system = host, host.system
        self._census, self._census_due = _UNCOUNTED, 0.0

    async def health(self) -> tuple[bool, Payload]:
        """A host that drains stops its writer last, and must not be killed for that."""
        system = self._system

        def alive() -> bool:
            if self._host.lifecycle.state is HostState.DRAINING:
                return True
            return system.tree.is_running("journal")

        try:
            async with asyncio.timeout(self._host.settings.probe_timeout):
                ok = await self._look(alive)
        except TimeoutError:
            ok = False
        return ok, {"status": "alive" if ok else "failed"}

    async def readiness(self, smoke: bool) -> tuple[bool, Payload]:
        """Anyone may ask for the plain answer, so it comes from memory and names nothing."""
        host, start = self._host, time.monotonic()
        serving = host.lifecycle.state in (HostState.READY, HostState.DEGRADED)
        ready = serving and not any(each.required for each in host.monitor.capabilities.down())
        details = {}
        if not smoke:
            host.meters.latency["readiness"].add(time.monotonic() - start)
        elif host.settings.probe_smoke:
            from tenure.observability.smoke import smoke_test

            details["probes"] = probes = await smoke_test(host)
            ready = ready and all(probe["status"] != "failed" for probe in probes)
        else:
            raise UnsupportedCapability(
                "This host's smoke probes are off.", "Start it with the setting probe_smoke."
            )
        return ready, {"status": "ready" if ready else "not ready", **details}

    async def diagnostics(self) -> Payload:
        await self._count_sessions()
        return await self._look(self._snapshot)

    async def metrics(self) -> bytes:
        from tenure.observability.metrics import exposition

        return exposition(await self.diagnostics())

    async def bundle(self) -> Payload:
        host, read = self._host, partial(self._system.ports.store.host_log, EVENTS_KEPT)
        stored: list[Payload] = []
        with suppress(TimeoutError, TenureError):
            async with asyncio.timeout(host.settings.probe_timeout):
                rows = await in_worker(host.workers, read)
                stored = [{"seq": seq} | json.loads(body) for seq, body in rows]
        await self._count_sessions()
        return await self._look(partial(self._bundle, stored))

    def save_bundle(self) -> None:
        """On the scheduler, and at once: the host may be about to end."""
        bundle.save(self._bundle([]), self._host.settings.home / bundle.FAILURE_FILE)

    async def _look(self, look: Callable[[], T]) -> T:
        """A stopped system changes no more, and its scheduler may be gone."""
        system = self._system
        return (
            look() if system.ingress.stopped else await on_scheduler(system.ports.scheduler, look)
        )

    def _bundle(self, stored: list[Payload]) -> Payload:
        ours = {event["time"] for event in stored if event["host"] == self._system.host}
        unwritten = [
            event for event in list(self._host.lifecycle.recent) if event["time"] not in ours
        ]
        tree = self._system.tree.describe(bundle.CHILDREN_SHOWN)
        return bundle.make(self._snapshot(), tree, stored + unwritten)

    def _snapshot(self) -> Payload:
        host, system, meters = self._host, self._system, self._host.meters
        settings = settings_of(host.settings, host.plugins)
        return {
            "host": system.host,
            "version": _version(),
            "state": host.lifecycle.state.value,
            "uptime": time.time() - host.lifecycle.began,
            "agents": list(host.agents),
            "read_only": system.journal.down is not None,
            "stages": {name: stage.seconds for name, stage in host.lifecycle.stages.items()},
            "plan": {"ports": dict(host.adapters), "settings": settings},
            "plugins": [plugin._asdict() for plugin in host.plugins],
            "capabilities": [
                each._asdict() | {"features": list(each.features)}
                for each in host.monitor.capabilities.known.values()
            ],
            "store": {"adapter": host.adapters["store"], "commits": system.journal.commits}
            | self._census,
            "recovery": meters.recovery | {"classes": dict(meters.recovery["classes"])},
            "queues": {
                "turns_running": system.slots.active,
                "max_active": system.limits.max_active,
                "backlog": system.slots.backlog(),
                "journal": len(system.journal.writes),
                "sessions_in_memory": system.directory.size,
                "connections": host.serving.gateway.connections if host.serving else 0,
            },
            "counters": {
                "turns": dict(meters.turns),
                "inputs": dict(meters.inputs),
                "rejections": dict(meters.rejections),
                "restarts": dict(meters.restarts),
                "events": dict(meters.events),
                "violations": meters.violations,
            },
            "latency": {"bounds": list(BOUNDS)}
            | {name: histogram.describe() for name, histogram in meters.latency.items()},
        }

    async def _count_sessions(self) -> None:
        """It reads every session's row. So it rests between counts, and few wait for a slow one."""
        now = time.monotonic()
        if now >= self._census_due and not self._system.ingress.stopped:
            self._census_due = float("inf")
            counting: Future[None] = Future()
            self._host.workers.submit(self._count, self._counted(now, counting))
            patience = self._host.settings.probe_timeout if self._census is _UNCOUNTED else 0.1
            await asyncio.wait([asyncio.wrap_future(counting)], timeout=patience)

    def _count(self) -> Payload:
        census = _census(self._system.ports.store.census())
        return census | {"missing_agents": self._host.missing_agents()}

    def _counted(self, start: float, counting: Future[None]) -> Callable[..., None]:
        def done(census: Payload, error: BaseException | None) -> None:
            now = time.monotonic()
            self._census_due = now + min(60.0, _CENSUS_REST * (now - start))
            self._census = _UNCOUNTED if error else census
            counting.set_result(None)

        return done


def _census(rows: list[tuple[str, int, int, int]]) -> Payload:
    return {
        "sessions": {state.value: 0 for state in State} | {row[0]: row[1] for row in rows},
        "queued": sum(row[2] for row in rows),
        "pending": sum(row[3] for row in rows),
    }


@cache
def _version() -> str:
    try:
        return version("tenure")
    except PackageNotFoundError:  # It is run from a checkout.
        return "unknown"
