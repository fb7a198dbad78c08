"""What the actors are given: the host fills these from settings, and a simulation with fakes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from random import Random
from typing import Any, NamedTuple

from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import Event, SessionKey
from tenure.ports.blobs import Blobs
from tenure.ports.cluster import Bus, Leases
from tenure.ports.maintenance import Maintenance
from tenure.ports.runtime import Clock, Executor, Ids, Scheduler
from tenure.ports.store import Store
from tenure.turn.port import Agents, Observe


class Cluster(NamedTuple):
    """The ports and settings of a host that shares its store with others."""

    leases: Leases
    bus: Bus
    senders: Executor
    """For sending on the bus."""
    lease_ttl: float
    name: str = ""
    """The host's place under `/hosts` in others' trees. It may hold slashes."""
    spread: bool = False
    """Spread sessions evenly over the hosts that say so, and move them as hosts come and go."""


@dataclass(frozen=True)
class Ports:
    """The outside world: an adapter for each port."""

    store: Store
    blobs: Blobs
    clock: Clock
    ids: Ids
    randomness: Random
    scheduler: Scheduler
    writers: Executor
    """For commits, which must never queue behind reads."""
    readers: Executor
    threads: Executor
    """For users' sync functions."""
    cluster: Cluster | None = None
    maintenance: Maintenance | None = None
    indexer: Executor | None = None
    """For keeping the search index current, which must hold up no read."""


class Limits(NamedTuple):
    """The settings that actors and workers read. Each has the name and meaning of its setting."""

    max_active: int = 500
    max_waiting: int = 1000
    backlog_max: int = 10_000
    cancel_timeout: float = 10.0
    shutdown_timeout: float = 30.0
    idle_timeout: float = 30.0
    limits: Mapping[str, Mapping[str, int]] | None = None
    workers: int = 0
    worker_memory_max: int | None = None
    worker_block_timeout: float = 90.0
    reload_timeout: float = 300.0


class Observer(NamedTuple):
    """Callbacks through which metrics, tracing and tests watch a host.

    Those named `on_` run on the scheduler, and must be quick.
    """

    on_commit: Callable[[SessionKey, Sequence[Event]], None] | None = None
    on_release: Callable[[SessionKey], None] | None = None
    """A session has left memory. Only an observer with `on_commit` is told."""
    on_store_change: Callable[[DependencyUnavailable | None], None] | None = None
    """The store has stopped taking writes, or with None, takes them again."""
    on_restart: Callable[[str, BaseException], None] | None = None
    """Told of a restart of a `session`, `tenant`, `worker` or `root`, or of another by its path."""
    on_failure: Callable[[BaseException], None] | None = None
    """The root supervisor has given up."""
    around_code: Observe | None = None
    after_claim: Callable[[Any], None] | None = None
    """Is given each recorded call, on the agent's loop, once the call has claimed its id."""
    wrap_agents: Callable[[Agents], Agents] | None = None


class Notice(Enum):
    """A message that tells an actor to look again at something that it does not own."""

    CLOCK_JUMPED = auto()
    LEASES_READ = auto()
    HOSTS_CHANGED = auto()
    RESCAN = auto()
    """No change of the hosts was seen, but one may have come and gone between two looks."""
    LEASE_LAPSED = auto()
    """The hosts have changed, and this one may have lost sessions without hearing of it."""
    WIND_DOWN = auto()
    """The host is stopping."""
