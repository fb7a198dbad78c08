"""What a host depends on, whether each thing is up, and which features go when it is not."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from tenure import logs
from tenure.actors.registry import ignore
from tenure.actors.wiring import Ports
from tenure.host.settings import Settings
from tenure.kernel.errors import DependencyUnavailable, UnsupportedCapability
from tenure.kernel.events import SessionKey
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
    """It changes only on the scheduler, and any thread may read it."""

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
        for each in self.known.values():
            if not each.up and feature in each.features:
                raise UnsupportedCapability(
                    f"{feature} is off, because the capability {each.name!r} is down.",
                    "It comes back when a probe passes. `tenure doctor` shows the cause.",
                )

    def probe(self, name: str, done: Done = ignore) -> None:
        """A probe that hangs is not run again until it returns, so it holds one thread at most."""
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


def cause_of(error: BaseException | None) -> str:
    return logs.redact(str(error) or type(error).__name__)[:_CAUSE_MAX]


def built_in_probes(
    settings: Settings, ports: Ports, read_only: Callable[[], DependencyUnavailable | None]
) -> dict[str, Probe]:

    def store() -> None:
        """A nearly full disk can take the probe's small write, and still refuse the journal's."""
        if down := read_only():
            raise DependencyUnavailable(down.message, down.suggestion)
        ports.store.probe()

    probes = {STORE: Probe(store, required=True)}
    if settings.blobs:
        probes["blobs"] = Probe(partial(ports.blobs.names, SessionKey(PROBE_TENANT, "blobs")))
    if settings.redis and ports.cluster and (ping := getattr(ports.cluster.bus, "probe", None)):
        probes["redis"] = Probe(ping)
    for number, url in enumerate(settings.required_endpoints, 1):
        name = f"endpoint:{urlsplit(url).netloc}"
        check = partial(_reach, url, settings.probe_timeout)
        probes[f"{name}#{number}" if name in probes else name] = Probe(check, required=True)
    return probes


def _reach(url: str, timeout: float) -> None:
    """A 401 or 404 shows that the service is there. A redirect is not followed."""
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
