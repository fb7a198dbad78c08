"""A host's state, the stages of its start, and the `system.*` events that tell of both."""

from __future__ import annotations

import asyncio
import json
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from typing import NamedTuple

from tenure import logs
from tenure.actors.registry import ignore
from tenure.actors.wiring import Ports
from tenure.bridge import in_worker
from tenure.kernel.events import Payload
from tenure.ports.runtime import Executor

STARTED = "system.started"
PLAN_CREATED = "system.assembly.plan.created"
PROBED = "system.capability.probed"
READY = "system.ready"
DEGRADED = "system.capability.degraded"
SMOKE_TESTED = "system.probe.synthetic"
INVARIANT_VIOLATED = "system.invariant.violated"
STOPPED = "system.stopped"

EVENTS_KEPT = 200

_WRITE_AFTER_SECONDS = 0.25
_LAST_WRITE_SECONDS = 2.0
_LOG = {DEGRADED: logs.warning, INVARIANT_VIOLATED: logs.error}


class HostState(StrEnum):
    STARTING = "Starting"
    READY = "Ready"
    DEGRADED = "Degraded"
    DRAINING = "Draining"
    STOPPED = "Stopped"
    FAILED = "Failed"


_MOVES = {
    HostState.STARTING: (HostState.READY, HostState.DEGRADED, HostState.FAILED),
    HostState.READY: (HostState.DEGRADED, HostState.DRAINING, HostState.FAILED),
    HostState.DEGRADED: (HostState.READY, HostState.DRAINING, HostState.FAILED),
    HostState.DRAINING: (HostState.STOPPED,),
}


class _Stage(NamedTuple):
    began: float
    seconds: float


class Lifecycle:
    """Any thread may use it. In a payload, text that Tenure did not write goes under `cause`.

    Events reach the store a moment late and from a thread of their own, so that neither the start
    nor the first input waits for their commits. While the store is down they wait in memory.
    """

    def __init__(self) -> None:
        self.state = HostState.STARTING
        self.began = time.time()
        self.stages: dict[str, _Stage] = {}
        self.recent: deque[Payload] = deque(maxlen=EVENTS_KEPT)
        self._unwritten: deque[Payload] = deque(maxlen=EVENTS_KEPT)
        self._moving, self._writing = threading.Lock(), threading.Lock()
        self._log: tuple[str, Ports, Executor] | None = None

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        began, start = time.time(), time.monotonic()
        yield
        self.stages[name] = stage = _Stage(began, time.monotonic() - start)
        logs.info("host.stage", stage=name, seconds=round(stage.seconds, 4))

    def move(self, target: HostState) -> bool:
        """News can come late, as a probe's does after a stop. It then moves nothing."""
        with self._moving:
            source = self.state
            if target not in _MOVES.get(source, ()):
                return False
            self.state = target
        logs.info("host.state.changed", source=source, target=target)
        return True

    def record(self, type: str, payload: Payload) -> None:
        event = {"type": type, "time": time.time(), "payload": payload}
        self.recent.append(event)
        self._unwritten.append(event)
        _LOG.get(type, logs.info)(type, **payload)
        self._write_soon()

    def keep_in(self, host: str, ports: Ports, workers: Executor) -> None:
        self._log = host, ports, workers
        self._write_soon()

    async def close(self) -> None:
        """A store that is down must not hold up the stop."""
        log, self._log = self._log, None
        if log:
            host, ports, workers = log
            with suppress(Exception):
                async with asyncio.timeout(_LAST_WRITE_SECONDS):
                    await in_worker(workers, lambda: self._write(host, ports))

    def _write_soon(self) -> None:
        def write() -> None:
            if self._log and self._unwritten:
                workers.submit(lambda: self._write(host, ports), ignore)

        if log := self._log:
            host, ports, workers = log
            ports.scheduler.later(_WRITE_AFTER_SECONDS, write)

    def _write(self, host: str, ports: Ports) -> None:
        with self._writing:
            while self._unwritten:
                body = json.dumps({"host": host} | self._unwritten[0])
                ports.store.log_host(body.encode())
                self._unwritten.popleft()
