"""Chooses an adapter for each port."""

from __future__ import annotations

from contextlib import ExitStack, closing
from random import Random

from tenure.actors.wiring import Ports
from tenure.adapters.dispatcher import Dispatcher
from tenure.adapters.files import FileBlobs
from tenure.adapters.home import HomeLock, make_home
from tenure.adapters.sqlite.store import SqliteStore
from tenure.adapters.threads import ThreadPool
from tenure.adapters.world import RandomIds, SystemClock
from tenure.host.settings import Settings

STORE_FILE = "tenure.db"


def assemble(settings: Settings, resources: ExitStack, *, lock: bool = True) -> Ports:
    """Opens everything, to be closed by `resources`. Without the `lock`, one may only read."""

    def pool(name: str, size: int) -> ThreadPool:
        return resources.enter_context(closing(ThreadPool(f"tenure-{name}", size)))

    make_home(settings.home)
    if lock:
        resources.enter_context(closing(HomeLock(settings.home)))
    return Ports(
        store=resources.enter_context(closing(SqliteStore(settings.home.absolute() / STORE_FILE))),
        blobs=FileBlobs(settings.home.absolute() / "blobs"),
        clock=SystemClock(),
        ids=RandomIds(),
        randomness=Random(),
        scheduler=resources.enter_context(closing(Dispatcher())),
        writers=pool("writer", 4),
        readers=pool("reader", 4),
        threads=pool("agent", max(1024, 2 * settings.max_active)),
    )
