"""Chooses an adapter for each port."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from random import Random
from typing import TypeVar
from urllib.parse import urlsplit

from tenure.actors.journal_writer import COMMITS_MAX
from tenure.actors.wiring import Cluster, Ports
from tenure.adapters.clock import RandomIds, SystemClock
from tenure.adapters.dispatcher import Dispatcher
from tenure.adapters.home import HomeLock, make_home
from tenure.adapters.threads import ThreadPool
from tenure.host.plugins import Plugin, find_plugins, plugged
from tenure.host.settings import Settings
from tenure.host.storage.stores import open_stores
from tenure.kernel.events import SessionKey
from tenure.observability.probes import PROBE_TENANT, Probe, reach_endpoint

T = TypeVar("T")


def assemble(
    settings: Settings,
    resources: ExitStack,
    *,
    lock: bool = True,
    plugins: Sequence[Plugin] | None = None,
) -> Ports:
    """Opens everything, to be closed by `resources`. Without the `lock`, one may only read."""
    chosen = find_plugins(settings) if plugins is None else plugins

    def bound(port: str, built_in: T) -> T:
        return plugged(port, built_in, chosen, settings, resources)

    if lock:
        make_home(settings.home)
    if lock and not settings.store:
        resources.enter_context(closing(HomeLock(settings.home)))
    stores = open_stores(settings, resources, access="own" if lock else "read", plugins=chosen)
    cluster = None
    if stores.leases and stores.bus:
        couriers = pool("courier", 4, resources)
        cluster = Cluster(stores.leases, stores.bus, couriers, settings.lease_ttl)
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


def pool(name: str, size: int | None, resources: ExitStack) -> ThreadPool:
    return resources.enter_context(closing(ThreadPool(f"tenure-{name}", size)))
