"""A host's state, the stages of its start, and the `system.*` events that tell of both."""

from __future__ import annotations

import asyncio
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from functools import partial

from tenure import logs
from tenure.actors.registry import ignore
from tenure.bridge import in_worker
from tenure.kernel.events import Payload
from tenure.ports.runtime import Executor, Scheduler
from tenure.ports.store import HostRecords

STARTED = "system.started"
PLAN_CREATED = "system.assembly.plan.created"
PROBED = "system.capability.probed"
LOADED = "system.app.loaded"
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


class Lifecycle:
    """Holds a host's state, and records its `system.*` events. Any thread may use it.

    Events reach the store a moment late and from a thread of their own, so that neither the start
    nor the first input waits for their commits. While the store is down they wait in memory. In a
    payload, text that Tenure did not write goes under `cause`, which the bundle leaves out.
    """

    def __init__(self) -> None:
        self.state = HostState.STARTING
        self.began = time.time()
        self.stages: dict[str, tuple[float, float]] = {}
        """When each stage of the start began, and how many seconds it took."""
        self.recent: deque[Payload] = deque(maxlen=EVENTS_KEPT)
        self._unwritten: deque[Payload] = deque(maxlen=EVENTS_KEPT)
        self._moving, self._writing = threading.Lock(), threading.Lock()
        self._writer: tuple[Callable[[], None], Scheduler, Executor] | None = None

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        began, start = time.time(), time.monotonic()
        yield
        self.stages[name] = began, (seconds := time.monotonic() - start)
        logs.info("host.stage", stage=name, seconds=round(seconds, 4))

    def move(self, target: HostState) -> bool:
        """Changes the state if that is allowed. A probe's result after a stop changes nothing."""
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

    def keep_in(self, log: HostRecords, host: str, scheduler: Scheduler, workers: Executor) -> None:
        """Writes the events so far, and all later ones, to the store's host log."""
        self._writer = partial(self._write, log, host), scheduler, workers
        self._write_soon()

    async def close(self) -> None:
        """Writes the last events, but does not let a store that is down hold up the stop."""
        writer, self._writer = self._writer, None
        if writer:
            write, _, workers = writer
            with suppress(Exception):
                async with asyncio.timeout(_LAST_WRITE_SECONDS):
                    await in_worker(workers, write)

    def _write_soon(self) -> None:
        def submit() -> None:
            if self._writer and self._unwritten:
                workers.submit(write, ignore)

        if writer := self._writer:
            write, scheduler, workers = writer
            scheduler.later(_WRITE_AFTER_SECONDS, submit)

    def _write(self, log: HostRecords, host: str) -> None:
        with self._writing:
            while self._unwritten:
                log.log_host(json.dumps({"host": host} | self._unwritten[0]).encode())
                self._unwritten.popleft()
