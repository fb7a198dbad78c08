"""What a system is built from. The host fills these from settings, and a simulation with fakes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tenure.ports.blobs import Blobs
from tenure.ports.cluster import Bus, Leases
from tenure.ports.maintenance import Maintenance
from tenure.ports.runtime import Clock, Executor, Ids, Randomness, Scheduler
from tenure.ports.store import Store


class Cluster(NamedTuple):
    """What a host needs if its store has others."""

    leases: Leases
    bus: Bus
    couriers: Executor
    """For sending on the bus."""
    lease_ttl: float = 30.0
    name: str = ""
    """The host's place under `/hosts` in others' trees. It may hold slashes."""
    spread: bool = False
    """Spread sessions evenly over the hosts that say so, and move them as hosts come and go."""


@dataclass(frozen=True)
class Ports:
    store: Store
    blobs: Blobs
    clock: Clock
    ids: Ids
    randomness: Randomness
    scheduler: Scheduler
    writers: Executor
    """For commits, which must never queue behind reads."""
    readers: Executor
    threads: Executor
    """For users' sync functions."""
    cluster: Cluster | None = None
    maintenance: Maintenance | None = None


class Limits(NamedTuple):
    max_active: int = 500
    max_waiting: int = 1000
    backlog_max: int = 10_000
    cancel_timeout: float = 10.0
    shutdown_timeout: float = 30.0
    idle_timeout: float = 30.0
