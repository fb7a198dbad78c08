"""The diagnostics, as Prometheus reads them. No label names a session or a tenant."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from tenure.kernel.events import Payload
from tenure.kernel.results import LimitUse
from tenure.observability.lifecycle import HostState
from tenure.observability.meters import BOUNDS, LATENCIES

_LEVELS = {
    "turns_running": "Turns that hold a slot on this host.",
    "max_active": "The slots that this host has.",
    "backlog": "Sessions that wait for a slot.",
    "journal": "Writes that wait to be committed.",
    "sessions_in_memory": "Sessions that have an actor on this host.",
    "connections": "Open sockets and event streams.",
}
_LEVEL_NAMES = {"journal": "journal_queue", "backlog": "backlog_sessions"}
_LIMIT_LEVELS: dict[str, tuple[str, Callable[[LimitUse], Any]]] = {
    "concurrency": ("The calls that may run at once.", lambda use: use.concurrency),
    "per_minute": ("The calls that may begin in a minute.", lambda use: use.per_minute),
    "in_use": ("Shares that are taken, on all hosts.", lambda use: use.in_use),
    "last_minute": ("Calls begun in the last minute, on all hosts.", lambda use: use.last_minute),
    "waiting": ("Calls that wait for a share, on all hosts.", lambda use: use.waiting),
    "held_seconds": ("What is left of a Retry-After.", lambda use: use.held_for),
    "longest_wait_seconds": (
        "How long the oldest of the waiting calls has waited.",
        lambda use: use.waiters[0].seconds if use.waiters else 0,
    ),
}
_COUNTERS = {
    "turns": ("outcome", "Turns that have ended."),
    "inputs": ("status", "Receipts given, duplicates apart."),
    "rejections": ("code", "Inputs rejected."),
    "restarts": ("actor", "Restarts of sessions' actors, of workers and of the root's children."),
    "events": ("type", "Events committed."),
}
_WORKER_PHASES = "starting", "serving", "draining", "leaving", "stopping"
_OF_A_WORKER: dict[str, tuple[type[Gauge | Counter], str, str]] = {
    "memory": (Gauge, "memory_bytes", "A worker's resident memory."),
    "turns": (Gauge, "turns_running", "Turns that a worker is running."),
    "blocked_seconds": (Gauge, "blocked_seconds", "How long a worker's loop has been blocked."),
    "cpu_seconds": (Counter, "cpu_seconds", "CPU time that a worker has used."),
}


def exposition(diagnostics: Payload) -> bytes:
    """Prometheus's text format. It uses no registry, so an application's own is left alone."""
    return generate_latest(_Snapshot(diagnostics))


class _Snapshot(Collector):
    def __init__(self, diagnostics: Payload) -> None:
        self._diagnostics = diagnostics

    def collect(self) -> Iterator[Metric]:
        for part in (_host, _work, _workers, _limits, _store, _latencies):
            yield from part(self._diagnostics)
        yield from ProcessCollector(namespace="tenure", registry=None).collect()


def _host(found: Payload) -> Iterator[Metric]:
    states = {state.value: state == found["state"] for state in HostState}
    yield _by(Gauge, "build_info", "Tenure's version.", "version", {found["version"]: 1})
    yield _by(Gauge, "host_state", "1 for the state that the host is in.", "state", states)
    yield _by(Gauge, "start_seconds", "Each stage of the start.", "stage", found["stages"])
    recovered = found["recovery"]["classes"]
    yield _by(Gauge, "recovery_items", "What the last recovery found.", "class", recovered)
    up = Gauge("tenure_capability_up", "1 if its last probe passed.", labels=["name", "required"])
    gates: dict[str, bool] = {}
    for each in found["capabilities"]:
        up.add_metric([each["name"], str(each["required"]).lower()], each["up"])
        gates |= {name: each["up"] and gates.get(name, True) for name in each["features"]}
    yield up
    yield _by(Gauge, "feature_enabled", "0 while a lost capability bars it.", "feature", gates)


def _work(found: Payload) -> Iterator[Metric]:
    for key, meaning in _LEVELS.items():
        yield Gauge(f"tenure_{_LEVEL_NAMES.get(key, key)}", meaning, found["queues"][key])
    counters = found["counters"]
    for key, (label, meaning) in _COUNTERS.items():
        yield _by(Counter, key, meaning, label, counters[key])
    yield Counter("tenure_invariant_violations", "Broken invariants.", counters["violations"])


def _limits(found: Payload) -> Iterator[Metric]:
    for name, (meaning, read) in _LIMIT_LEVELS.items():
        values = {use.name: read(use) for use in found["limits"] if read(use) is not None}
        yield _by(Gauge, f"limit_{name}", meaning, "limit", values)


def _workers(found: Payload) -> Iterator[Metric]:
    """Only a serving worker has figures of its own, since others may share its name."""
    if workers := found["workers"]:
        phases = [each["phase"] for each in workers]
        counts = {phase: phases.count(phase) for phase in _WORKER_PHASES}
        yield _by(Gauge, "workers", "Worker processes.", "phase", counts)
        serving = [each for each in workers if each["phase"] == "serving"]
        for key, (kind, name, meaning) in _OF_A_WORKER.items():
            values = {each["name"]: each[key] or 0 for each in serving}
            yield _by(kind, f"worker_{name}", meaning, "worker", values)


def _store(found: Payload) -> Iterator[Metric]:
    store = found["store"]
    yield Counter("tenure_commits", "Transactions of the journal.", store["commits"])
    if store["sessions"] is not None:
        yield _by(Gauge, "sessions", "Sessions in the whole store.", "state", store["sessions"])
        yield Gauge("tenure_queued_inputs", "Inputs waiting, in the whole store.", store["queued"])
        meaning = "Approvals and confirmations that wait for a person, in the whole store."
        yield Gauge("tenure_pending_decisions", meaning, store["pending"])


def _latencies(found: Payload) -> Iterator[Metric]:
    for name, meaning in LATENCIES.items():
        latency = found["latency"][name]
        buckets = zip([*map(str, BOUNDS), "+Inf"], accumulate(latency["buckets"]), strict=True)
        yield HistogramMetricFamily(f"tenure_{name}_seconds", meaning, [*buckets], latency["sum"])


def _by(
    kind: type[Gauge | Counter], name: str, meaning: str, label: str, values: Mapping[str, float]
) -> Metric:
    family = kind(f"tenure_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
