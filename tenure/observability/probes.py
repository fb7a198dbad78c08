"""What a host depends on, whether each thing is up, and which features go when it is not."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from tenure import logs
from tenure.actors.registry import ignore
from tenure.kernel.errors import DependencyUnavailable, UnsupportedCapability
from tenure.ports.runtime import Done, Executor, Scheduler
from tenure.supervision.actor import Actor

STORE = "store"
PROBE_TENANT = "tenure-probes"
COMMAND_FEATURES = "send", "steer", "retry", "fork"
CALL_FEATURES = "step:", "effect:"

_CAUSE_MAX = 500


class Probe(NamedTuple):
    """A check of something that the host depends on, offered by a plugin."""

    check: Callable[[], object]
    """It may block. The capability is down if it raises, returns False or takes too long."""
    required: bool = False
    """The host neither starts nor is ready without it."""
    features: tuple[str, ...] = ()
    """Refused while it is down: send, steer, retry, fork, step:NAME or effect:NAME."""


class Capability(NamedTuple):
    """One thing that the host depends on, as its last probe found it."""

    name: str
    up: bool
    required: bool
    features: tuple[str, ...]
    since: float
    seconds: float = 0.0
    """How long its last probe took."""
    error: str | None = None
    """The exception's class."""
    cause: str | None = None


class Capabilities:
    """Runs probes, and holds what they found. It changes on the scheduler; any thread may read."""

    def __init__(
        self,
        probes: Mapping[str, Probe],
        scheduler: Scheduler,
        workers: Executor,
        timeout: float,
        on_change: Callable[[Capability], None],
    ) -> None:
        self._probes, self._scheduler, self._workers = probes, scheduler, workers
        self._timeout, self._on_change = timeout, on_change
        self._running: set[str] = set()
        self.known = {
            name: Capability(name, True, probe.required, probe.features, time.time())
            for name, probe in probes.items()
        }

    def down(self) -> list[Capability]:
        return [each for each in self.known.values() if not each.up]

    def require(self, feature: str) -> None:
        """Raises `UnsupportedCapability` if a capability that the feature needs is down."""
        for each in self.known.values():
            if not each.up and feature in each.features:
                raise feature_off(feature, each.name)

    def probe(self, name: str, done: Done = ignore) -> None:
        """Runs a probe. One that hangs is not run again until it returns, so holds one thread."""
        start, late = self._scheduler.monotonic(), False

        def settle(error: BaseException | None) -> None:
            self.note(name, error, self._scheduler.monotonic() - start)
            done(None, None)

        def returned(answer: object, error: BaseException | None) -> None:
            self._running.remove(name)
            if not late:
                limit.cancel()
                settle(DependencyUnavailable("Its probe said no.") if answer is False else error)

        def overdue() -> None:
            nonlocal late
            late = True
            settle(TimeoutError(f"No answer within probe_timeout, {self._timeout:g} s."))

        if name in self._running:
            return done(None, None)
        self._running.add(name)
        limit = self._scheduler.later(self._timeout, overdue)
        return self._workers.submit(
            self._probes[name].check, partial(self._scheduler.soon, returned)
        )

    def note(self, name: str, error: BaseException | None, seconds: float = 0.0) -> None:
        before, up = self.known[name], error is None
        self.known[name] = after = before._replace(
            up=up,
            since=before.since if up == before.up else time.time(),
            seconds=seconds,
            error=None if up else type(error).__name__,
            cause=None if up else cause_of(error),
        )
        if up != before.up:
            self._on_change(after)


class Prober(Actor):
    """The actor that runs every probe at an interval."""

    def __init__(self, scheduler: Scheduler, capabilities: Capabilities, interval: float) -> None:
        super().__init__(scheduler)
        self._capabilities, self._interval = capabilities, interval

    def on_start(self) -> None:
        self.after(self._interval, self._probe_all)

    def detail(self) -> dict[str, object]:
        return {"down": [each.name for each in self._capabilities.down()]}

    def _probe_all(self) -> None:
        for name in self._capabilities.known:
            self._capabilities.probe(name)
        self.after(self._interval, self._probe_all)


def feature_off(feature: str, capability: str) -> UnsupportedCapability:
    return UnsupportedCapability(
        f"{feature} is off, because the capability {capability!r} is down.",
        "It comes back when a probe passes. `tenure doctor` shows the cause.",
    )


def cause_of(error: BaseException | None) -> str:
    """An error's text, redacted and cut short."""
    return logs.redact(str(error) or type(error).__name__)[:_CAUSE_MAX]


def reach_endpoint(url: str, timeout: float) -> None:
    """Probes a URL. A 401 or 404 shows that the service is there. No redirect is followed."""
    from contextlib import closing
    from http.client import HTTPConnection, HTTPSConnection

    parts = urlsplit(url)
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    with closing(kind(parts.netloc, timeout=timeout)) as connection:
        connection.connect()
        if parts.scheme != "tcp":
            connection.request("GET", parts.path or "/")
            if (status := connection.getresponse().status) >= 500:
                raise DependencyUnavailable(f"It answers with status {status}.")
