"""Observes a host's actors and commands, and keeps its state and its meters up to date."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import monotonic
from typing import TYPE_CHECKING

from tenure.actors.wiring import Observer
from tenure.bridge import Reply
from tenure.kernel import commands as c
from tenure.kernel.errors import CannotStart, DependencyUnavailable
from tenure.kernel.events import SessionKey
from tenure.kernel.transaction import AttemptSpec
from tenure.observability import lifecycle as events
from tenure.observability.lifecycle import HostState, Lifecycle
from tenure.observability.meters import Histogram, Meters
from tenure.observability.probes import STORE, Capabilities, Capability, Probe
from tenure.ports.runtime import Executor, Scheduler
from tenure.ports.store import EventLog
from tenure.protocol.trace import callers_trace_id

if TYPE_CHECKING:
    from tenure.observability.tracing import Tracer

_SECONDS_BETWEEN_BUNDLES = 60.0


class Monitor:
    """Turns probes, restarts and failures into the host's state, events and diagnostics bundle."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        meters: Meters,
        store: EventLog,
        built_in_probes: Mapping[str, Probe],
        plugin_probes: Mapping[str, Probe],
        probe_timeout: float,
        scheduler: Scheduler,
        workers: Executor,
        tracer: Tracer | None,
        save_bundle: Callable[[], None],
    ) -> None:
        self._lifecycle, self._meters = lifecycle, meters
        self._tracer, self._save_bundle = tracer, save_bundle
        self._needed_to_start = [name for name, probe in plugin_probes.items() if probe.required]
        self._gated = any(probe.features for probe in plugin_probes.values())
        self._next_bundle = 0.0
        self._admission = meters.latency["admission"]
        self._read_only: DependencyUnavailable | None = None
        self._store, self._scheduler = store, scheduler
        probes = {STORE: Probe(self._probe_store, True), **built_in_probes, **plugin_probes}
        self.capabilities = Capabilities(probes, scheduler, workers, probe_timeout, self._changed)
        self.observers = [
            Observer(meters.tap, meters.forget, self._store_changed, self._restarted, self._failed),
            Observer(
                on_commit=tracer.tap if tracer else None,
                around_code=self._observe if tracer or self._gated else None,
            ),
        ]

    async def probe_at_start(self) -> None:
        """Runs every probe but the store's, which has just been opened. That saves a commit."""
        capabilities = self.capabilities
        replies = {name: Reply() for name in capabilities.known if name != STORE}
        for name, reply in replies.items():
            self._scheduler.soon(capabilities.probe, name, reply)
        await asyncio.gather(*(reply.future for reply in replies.values()))
        for each in capabilities.known.values():
            if each.up:
                self._lifecycle.record(events.PROBED, each._asdict())
            elif each.name in self._needed_to_start:
                raise CannotStart(
                    f"The required capability {each.name!r} is missing: {each.cause}",
                    "Provide it. If a plugin requires it, the setting plugins can leave that out.",
                )

    def settle(self) -> None:
        """On the scheduler, moves the host to `Ready` or `Degraded`, as its capabilities stand."""
        down = [each.name for each in self.capabilities.down()]
        starting = self._lifecycle.state is HostState.STARTING
        moved = self._lifecycle.move(HostState.DEGRADED if down else HostState.READY)
        if moved and (starting or not down):
            self._lifecycle.record(events.READY, {"pid": os.getpid(), "down": down})

    def command(self, key: SessionKey, command: c.Command) -> AbstractContextManager[str | None]:
        """Wraps a caller's command: refuses a feature that is off, and times and traces it."""
        if self._gated:
            self.capabilities.require(verb_of(command))
        timer = _CommandTimer(self._admission if type(command) is c.Send else None)
        if self._tracer:
            return self._tracer.command(key, command, verb_of(command), timer)
        return timer

    @contextmanager
    def _observe(self, kind: str, name: str, spec: AttemptSpec) -> Iterator[None]:
        with self._tracer.observe(kind, name, spec) if self._tracer else nullcontext():
            self.capabilities.require(f"{kind}:{name}")
            yield

    def _probe_store(self) -> None:
        """A nearly full disk can take the probe's small write, and still refuse the journal's."""
        if down := self._read_only:
            raise DependencyUnavailable(down.message, down.suggestion)
        self._store.probe()

    def _changed(self, capability: Capability) -> None:
        kind = events.PROBED if capability.up else events.DEGRADED
        self._lifecycle.record(kind, capability._asdict())
        if self._lifecycle.state is not HostState.STARTING:
            self.settle()

    def _restarted(self, actor: str, cause: BaseException) -> None:
        """Counts a restart. An actor runs no user's code, so a failed assertion is Tenure's bug.

        A session's actor has ended before it committed anything, and starts afresh from its log.
        In any other actor it ends the tree, and is recorded then.
        """
        self._meters.restarts[actor] += 1
        if actor == "session" and isinstance(cause, AssertionError):
            self._violated(actor, cause)

    def _store_changed(self, down: DependencyUnavailable | None) -> None:
        self._read_only = down
        self.capabilities.note(STORE, down)

    def _failed(self, cause: BaseException) -> None:
        self._lifecycle.move(HostState.FAILED)
        self._next_bundle = 0.0
        self._violated("root", cause)

    def _violated(self, actor: str, cause: BaseException) -> None:
        from tenure.observability.bundle import raised_at

        self._meters.violations += 1
        if monotonic() >= self._next_bundle:
            self._next_bundle = monotonic() + _SECONDS_BETWEEN_BUNDLES
            payload = {"actor": actor, "error": type(cause).__name__, "at": raised_at(cause)}
            self._lifecycle.record(events.INVARIANT_VIOLATED, payload)
            self._save_bundle()


class _CommandTimer:
    """Times an admission, and gives the caller's trace id even if this host has no tracer."""

    __slots__ = ("_histogram", "_start")

    def __init__(self, histogram: Histogram | None) -> None:
        self._histogram, self._start = histogram, monotonic()

    def __enter__(self) -> str | None:
        return callers_trace_id()

    def __exit__(self, *error: object) -> None:
        if self._histogram:
            self._histogram.add(monotonic() - self._start)


def verb_of(command: c.Command) -> str:
    if isinstance(command, c.Send) and command.policy == "steer":
        return "steer"
    return type(command).__name__.lower()
