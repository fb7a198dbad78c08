"""Counts and times what a host does. It is on the path of every commit, so it does little else."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from tenure import logs
from tenure.kernel import events as e
from tenure.kernel.events import Event, Payload, SessionKey
from tenure.kernel.results import Receipt
from tenure.kernel.rules.effects import RecoveryClass
from tenure.ports.runtime import Clock, Done, Executor

BOUNDS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 300.0),
)
"""Seconds. Each latency budget is one of them, so that the share within it is exact."""

LATENCIES = {
    "turn": "From the start of a turn, or its last resume, to its end.",
    "admission": "From a send to its receipt.",
    "append": "One durable commit, of all that was waiting.",
    "load": "Restoring a session from the store, to take ownership of it.",
    "request": "The host's part of a JSON-RPC round trip.",
    "readiness": "Answering /readyz.",
}

_SAME_RECOVERY_SECONDS = 10.0
_NOTABLE_STATES = "FAILED", "PAUSED"


class Histogram:
    """Counts latencies in buckets. It takes no lock, so two threads at once may lose a sample."""

    __slots__ = ("buckets", "sum")

    def __init__(self) -> None:
        self.buckets, self.sum = [0] * (len(BOUNDS) + 1), 0.0

    def add(self, seconds: float) -> None:
        self.buckets[bisect_left(BOUNDS, seconds)] += 1
        self.sum += seconds

    def describe(self) -> Payload:
        buckets = self.buckets[:]
        quantiles = {f"p{share}": _quantile(buckets, share / 100) for share in (50, 95, 99)}
        return {"count": sum(buckets), "sum": self.sum, **quantiles, "buckets": buckets}


def _quantile(buckets: list[int], share: float) -> float | None:
    """Interpolates within a bucket, as Prometheus does."""
    rank = share * sum(buckets)
    if not rank:
        return None
    for low, high, count in zip((0.0, *BOUNDS), BOUNDS, buckets, strict=False):
        if rank <= count:
            return low + (high - low) * rank / count
        rank -= count
    return BOUNDS[-1]


class Meters:
    """A host's counters and latencies, most of which it takes from committed events."""

    def __init__(self) -> None:
        self.events: defaultdict[str, int] = defaultdict(int)
        self.turns = dict.fromkeys(("succeeded", "failed", "cancelled"), 0)
        self.inputs = dict.fromkeys(("admitted", "queued", "coalesced", "rejected"), 0)
        self.rejections: Counter[str] = Counter()
        self.restarts = Counter({"session": 0, "journal": 0})
        self.violations = 0
        self.latency = {name: Histogram() for name in LATENCIES}
        self.recovery = _no_recovery()
        """The recovery at the start, or else the latest takeover or restart of an actor."""
        self._starting = True
        self._running: dict[SessionKey, float] = {}
        self._on: dict[str, Callable[[SessionKey, Event], None]] = {
            e.TurnStarted.TYPE: self._turn_began,
            e.TurnResumed.TYPE: self._turn_began,
            e.TurnSuspended.TYPE: lambda key, event: self.forget(key),
            e.TurnHeld.TYPE: self._turn_held,
            e.TurnEnded.TYPE: self._turn_ended,
            e.StateChanged.TYPE: _log_move,
            e.OrphanDetected.TYPE: self._orphaned,
            e.RecoveryScanned.TYPE: self._recovered,
        }

    def describe(self) -> Payload:
        """A copy of every figure, as the diagnostics give them."""
        counters = "turns", "inputs", "rejections", "restarts", "events"
        return {
            "recovery": self.recovery | {"classes": dict(self.recovery["classes"])},
            "counters": {name: dict(getattr(self, name)) for name in counters}
            | {"violations": self.violations},
            "latency": {"bounds": list(BOUNDS)}
            | {name: histogram.describe() for name, histogram in self.latency.items()},
        }

    @contextmanager
    def recovery_at_start(self, clock: Clock) -> Iterator[Payload]:
        report, start = self.recovery, monotonic()
        report["at"] = clock.now()
        yield report
        report["seconds"], self._starting = monotonic() - start, False

    def count_receipt(self, receipt: Receipt) -> None:
        if not receipt.duplicate:
            self.inputs[receipt.status] += 1
        if receipt.code:
            self.rejections[str(receipt.code)] += 1

    def tap(self, key: SessionKey, events: Sequence[Event]) -> None:
        counts, on = self.events, self._on
        for event in events:
            counts[event.type] += 1
            if event.type in on:
                on[event.type](key, event)

    def forget(self, key: SessionKey) -> None:
        """Drops the start time of a session's turn, as when the session leaves this host."""
        self._running.pop(key, None)

    def _turn_began(self, key: SessionKey, event: Event) -> None:
        self._running[key] = event.time

    def _turn_held(self, key: SessionKey, event: Event) -> None:
        self.forget(key)
        version = event.payload["app_version"]
        logs.warning(event.type, tenant=key.tenant, session=key.id, app_version=version)

    def _turn_ended(self, key: SessionKey, event: Event) -> None:
        self.turns[outcome := event.payload["outcome"]] += 1
        if outcome == "failed":
            _log_failure(key, e.TurnEnded.from_json(event.payload))
        if began := self._running.pop(key, None):
            self.latency["turn"].add(max(0.0, event.time - began))

    def _orphaned(self, key: SessionKey, event: Event) -> None:
        self.forget(key)
        logs.warning(event.type, tenant=key.tenant, session=key.id, turn=event.payload["turn"])

    def _recovered(self, key: SessionKey, event: Event) -> None:
        report = self.recovery
        ended = (report["at"] or 0) + report["seconds"]
        is_another = not report["resumed"] or event.time - ended > _SAME_RECOVERY_SECONDS
        if is_another and not self._starting:
            report = self.recovery = _no_recovery()
        report["at"] = report["at"] or event.time
        report["seconds"] = max(report["seconds"], event.time - report["at"])
        report["sessions"] += 1
        report["resumed"] = max(report["resumed"], report["sessions"])
        for kind, count in event.payload.items():
            report["classes"][kind] += count


def _no_recovery() -> Payload:
    classes = {kind.value: 0 for kind in RecoveryClass} | {"orphan": 0}
    return {"at": None, "seconds": 0.0, "resumed": 0, "sessions": 0, "classes": classes}


def _log_failure(key: SessionKey, ended: e.TurnEnded) -> None:
    """Logs a failed turn with only its error's class, since the message may quote the user."""
    kind = str(ended.error).partition(":")[0]
    error = kind if ended.traceback is not None and kind.isidentifier() else None
    logs.warning("turn.failed", tenant=key.tenant, session=key.id, turn=ended.turn, error=error)


def _log_move(key: SessionKey, event: Event) -> None:
    """Logs a change of state. Every turn makes two, so most are at the debug level."""
    move = event.payload
    notable = move["to"] in _NOTABLE_STATES
    if notable or logs.enabled(logging.DEBUG):
        log = logs.info if notable else logs.debug
        log(event.type, tenant=key.tenant, session=key.id, source=move["from"], target=move["to"])


class TimedExecutor:
    """An `Executor` that times its work."""

    def __init__(self, workers: Executor, histogram: Histogram) -> None:
        self._workers, self._histogram = workers, histogram

    def submit(self, work: Callable[[], object], done: Done) -> None:
        def timed() -> object:
            start = monotonic()
            value = work()
            self._histogram.add(monotonic() - start)
            return value

        self._workers.submit(timed, done)
