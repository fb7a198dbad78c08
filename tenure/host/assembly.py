"""Chooses an adapter for each port."""

from __future__ import annotations

from contextlib import ExitStack, closing
from random import Random

from tenure.actors.wiring import Cluster, Ports
from tenure.adapters.dispatcher import Dispatcher
from tenure.adapters.home import HomeLock, make_home
from tenure.adapters.threads import ThreadPool
from tenure.adapters.world import RandomIds, SystemClock
from tenure.host.settings import Settings
from tenure.host.stores import open_stores


def assemble(settings: Settings, resources: ExitStack, *, lock: bool = True) -> Ports:
    """Opens everything, to be closed by `resources`. Without the `lock`, one may only read."""

    def pool(name: str, size: int) -> ThreadPool:
        return resources.enter_context(closing(ThreadPool(f"tenure-{name}", size)))

    make_home(settings.home)
    if lock and not settings.store:
        resources.enter_context(closing(HomeLock(settings.home)))
    stores = open_stores(settings, resources, writable=lock)
    cluster = None
    if stores.leases and stores.bus:
        cluster = Cluster(stores.leases, stores.bus, pool("courier", 4), settings.lease_ttl)
    return Ports(
        store=stores.store,
        blobs=stores.blobs,
        clock=SystemClock(),
        ids=RandomIds(),
        randomness=Random(),
        scheduler=resources.enter_context(closing(Dispatcher())),
        writers=pool("writer", 4),
        readers=pool("reader", 4),
        threads=pool("agent", max(1024, 2 * settings.max_active)),
        cluster=cluster,
    )
