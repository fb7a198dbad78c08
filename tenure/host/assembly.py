"""Chooses an adapter for each port, and describes that choice as the assembly plan."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic_core import to_jsonable_python

from tenure import extras
from tenure.actors.journal_writer import COMMITS_MAX
from tenure.actors.wiring import Cluster, Ports
from tenure.adapters.clock import RandomIds, SystemClock
from tenure.adapters.dispatcher import Dispatcher
from tenure.adapters.home import HomeLock, make_home
from tenure.adapters.threads import ThreadPool
from tenure.api.service import ServiceParts
from tenure.host.plugins import Plugin, find_plugins, plugged
from tenure.host.settings import PREFIX, Settings
from tenure.host.storage.stores import open_stores
from tenure.host.system import System
from tenure.kernel.events import Payload, SessionKey
from tenure.observability.probes import PROBE_TENANT, Probe, reach_endpoint
from tenure.ports.secrets import is_reference

if TYPE_CHECKING:
    from tenure.api.search import Indexer
    from tenure.observability.tracing import Tracer

_MAY_HOLD_A_PASSWORD = "store", "redis"
_SECRET = "notify_url", "notify_secret"


def assemble(
    settings: Settings,
    resources: ExitStack,
    *,
    lock: bool = True,
    plugins: Sequence[Plugin] | None = None,
) -> Ports:
    """Opens everything, to be closed by `resources`. Without the `lock`, one may only read."""
    chosen = find_plugins(settings) if plugins is None else plugins
    bound = partial(plugged, chosen, settings, resources)
    if lock:
        make_home(settings.home)
    if lock and not settings.store:
        resources.enter_context(closing(HomeLock(settings.home)))
    stores = open_stores(settings, resources, access="own" if lock else "read", plugins=chosen)
    cluster = None
    if stores.leases and stores.bus:
        senders = pool("sender", 4, resources)
        cluster = Cluster(stores.leases, stores.bus, senders, settings.lease_ttl)
    return Ports(
        store=stores.store,
        blobs=stores.blobs,
        clock=bound("clock", SystemClock()),
        ids=bound("ids", RandomIds()),
        randomness=Random(),
        scheduler=resources.enter_context(closing(Dispatcher())),
        writers=pool("writer", COMMITS_MAX + 2, resources),
        readers=pool("reader", 4, resources),
        threads=pool("agent", None, resources),  # The runner limits each session and each agent.
        cluster=cluster,
        maintenance=stores.maintenance,
        indexer=pool("indexer", 1, resources),
    )


def built_in_probes(settings: Settings, ports: Ports) -> dict[str, Probe]:
    """A probe for each dependency that the settings name, besides the store."""
    probes = {}
    if settings.blobs:
        probes["blobs"] = Probe(partial(ports.blobs.names, SessionKey(PROBE_TENANT, "blobs")))
    if settings.redis and ports.cluster and (ping := getattr(ports.cluster.bus, "probe", None)):
        probes["redis"] = Probe(ping)
    for number, url in enumerate(settings.required_endpoints, 1):
        name = f"endpoint:{urlsplit(url).netloc}"
        check = partial(reach_endpoint, url, settings.probe_timeout)
        probes[f"{name}#{number}" if name in probes else name] = Probe(check, required=True)
    return probes


def open_tracer(settings: Settings, resources: ExitStack) -> Tracer | None:
    """A program that has not imported OpenTelemetry has set up no tracer."""
    if not (settings.otlp_endpoint or "opentelemetry.trace" in sys.modules):
        return None
    with extras.importing("otel", "The setting 'otlp_endpoint' needs"):
        from tenure.observability.tracing import make_tracer

        return make_tracer(settings.otlp_endpoint, resources)


def service_parts(system: System, **from_host: Any) -> ServiceParts:
    """Picks out the parts of a system that serve callers, and adds those of the host."""

    @cache
    def indexer() -> Indexer:
        from tenure.api.search import Indexer

        return Indexer(system.ports, system.ingress)

    return ServiceParts(
        system.ports,
        system.ingress,
        system.registry,
        system.journal,
        system.hub,
        system.reader,
        system.tree,
        system.peers,
        system.runner.stack,
        system.describe_limits,
        system.limits.cancel_timeout,
        indexer=indexer,
        **from_host,
    )


def pool(name: str, size: int | None, resources: ExitStack) -> ThreadPool:
    return resources.enter_context(closing(ThreadPool(f"tenure-{name}", size)))


def adapters_of(ports: Ports) -> dict[str, str]:
    adapters = {"store": ports.store, "blobs": ports.blobs, "clock": ports.clock, "ids": ports.ids}
    if ports.cluster:
        adapters |= {"leases": ports.cluster.leases, "bus": ports.cluster.bus}
    return {port: type(adapter).__name__ for port, adapter in adapters.items()}


def settings_of(settings: Settings, plugins: Sequence[Plugin]) -> Payload:
    """The settings that make this plan again in any folder: absolute paths, and listed plugins.

    A URL that may hold a password becomes a reference. Left out, it would quietly mean SQLite.
    """
    given = {key: value for key, value in vars(settings).items() if value is not None}
    values: Payload = to_jsonable_python(given)
    values["plugins"] = sorted({plugin.distribution for plugin in plugins}) or ["none"]
    for key, value in given.items():
        if isinstance(value, Path) or (key == "blobs" and value and "://" not in value):
            values[key] = str(Path(value).expanduser().absolute())
        elif key in _MAY_HOLD_A_PASSWORD and value and not is_reference(value):
            values[key] = f"env:{PREFIX}{key.upper()}" if {*"@?"} & {*value} else value
        # A secret may have the form of a plugin's reference, so only the built-in kinds are shown.
        elif key in _SECRET and value and not value.startswith(("env:", "file:", "keyring:")):
            values[key] = f"env:{PREFIX}{key.upper()}"
    return values


def as_toml(plan: Payload) -> str:
    lines = [f"# {port}: {adapter}" for port, adapter in plan["ports"].items()]
    for key, value in plan["settings"].items():
        lines.append(f"{key} = {_toml_value(value)}")
    return "\n".join(lines)


def _toml_value(value: object) -> str:
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    pairs = (f"{_toml_value(key)} = {_toml_value(each)}" for key, each in value.items())
    return f"{{{', '.join(pairs)}}}"
