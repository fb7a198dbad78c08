"""Makes the actors and the state that they share, gives each its collaborators, and runs the tree.

It names no adapter, so a simulation runs it on fake ports. architecture.md shows the whole tree.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec

from tenure import logs
from tenure.actors.hub import Hub
from tenure.actors.ingress import Ingress
from tenure.actors.journal_writer import Journal, JournalWriter
from tenure.actors.recovery import Recovery
from tenure.actors.registry import Registry, SessionAddress, ignore
from tenure.actors.session import SessionActor
from tenure.actors.session_parts import SessionParts
from tenure.actors.timers import TimerService
from tenure.actors.turn_host import TurnHost
from tenure.actors.turn_limiter import TurnLimiter
from tenure.actors.wiring import Cluster, Limits, Notice, Observer, Ports
from tenure.bridge import Reply, on_scheduler
from tenure.journal.reading import Reader
from tenure.kernel.errors import DependencyUnavailable, InternalError
from tenure.kernel.events import Payload, SessionKey
from tenure.kernel.transaction import AttemptSpec, Rules
from tenure.ports.runtime import Done
from tenure.supervision.actor import Ref
from tenure.supervision.address import Address
from tenure.supervision.supervisor import Child
from tenure.supervision.tree import SupervisionTree
from tenure.turn.port import Agents, AttemptRunner, HostPort, Observe
from tenure.turn.runner import Runner

if TYPE_CHECKING:
    from tenure.actors.shares import Shares
    from tenure.cluster.peers import Peers
    from tenure.turn.turn import ToolProvider
    from tenure.workers.pool import Pool

P = ParamSpec("P")


class System:
    """The assembled parts of one host, and the order in which they start and stop.

    No part is given this object. Make it on the event loop that agents are to run on.
    """

    def __init__(
        self,
        ports: Ports,
        agents: Agents,
        rules: Rules,
        limits: Limits,
        *,
        observers: Sequence[Observer] = (),
        reader: Reader | None = None,
        toolbox: Callable[[], ToolProvider] | None = None,
        host: str | None = None,
        app_version: str | None = None,
        process_folder: Path | None = None,
        make_pool: Callable[[HostPort, SupervisionTree], Pool] | None = None,
    ) -> None:
        """With `make_pool`, workers run the agents, and `set_agents` says which they have."""
        self.ports, self.limits, self._observers = ports, limits, observers
        self.rules = rules._replace(agents=tuple(agents), next_cron_time=_next_cron_time)
        self.host = host or ports.ids.new()
        """This run of this process, as the owner of sessions."""
        self.app_versions = [app_version] if app_version else []
        """The versions of the app that this host can run, newest first."""
        self.reader = reader or Reader(ports.store, ports.blobs)
        self.hub = Hub()
        for each in observers:
            if each.on_commit:
                self.hub.observe_commits(each.on_commit, each.on_release)
            agents = each.wrap_agents(agents) if each.wrap_agents else agents
        self._on_restart = _all(each.on_restart for each in observers)
        self.tree = SupervisionTree(
            ports.scheduler, ports.randomness, self._restarted, self._failed
        )
        self.timers: Address[None] = Address()
        self._recovery: Address[None] = Address()
        self.registry = Registry(ports.scheduler, ports.randomness, self._start_session)
        self.limiter = TurnLimiter(limits.max_active, ports.scheduler, self.registry.wake)
        store_changed = _all(each.on_store_change for each in observers)
        self.journal = Journal(self.host, self.hub, self.registry, store_changed)
        self.ingress = Ingress(self.registry, self.limiter, self.journal, limits.backlog_max)
        self._quotas = limits.limits if agents or make_pool else None
        self.peers = self._make_peers(ports.cluster) if ports.cluster else None
        membership = self.peers.membership if self.peers else None
        self.shares = self._make_shares(self._quotas) if self._quotas else None
        self.turn_host = TurnHost(
            ports.scheduler,
            self.registry,
            self.hub,
            ports.readers,
            self.reader,
            limits.max_waiting,
            membership,
            self.shares,
        )
        after_claim = [each.after_claim for each in observers if each.after_claim]
        self._pool = make_pool(self.turn_host, self.tree) if make_pool else None
        self.runner: AttemptRunner = self._pool or Runner(
            self.turn_host,
            agents,
            ports.threads,
            ports.randomness,
            ports.scheduler.monotonic,
            limits.cancel_timeout,
            limits.max_active,
            nested([each.around_code for each in observers if each.around_code]),
            _all(after_claim) if after_claim else None,
            toolbox,
            app_version,
            process_folder,
        )
        self._session_parts = SessionParts(
            self.host,
            self.rules,
            limits,
            ports.scheduler,
            ports.clock,
            ports.randomness,
            ports.readers,
            self.reader,
            self.journal,
            self.hub,
            self.limiter,
            self.registry,
            self.runner,
            self.turn_host,
            self.app_versions,
            self.timers.tell,
            self.peers.placement if self.peers else None,
            self.shares,
        )
        self._recovered: Done = ignore

    async def start(self, branches: Sequence[Child] = ()) -> int:
        """Returns how many sessions had unfinished work, once all have been recovered.

        `branches` are more children for the root. They start last, and so stop first.
        """
        recovered = self._recovered = Reply()
        if self.peers:
            await self.peers.join()
        self.ports.scheduler.soon(self.tree.start, [*self._children(), *branches])
        return int(await recovered.future)

    async def stop(self, within: float | None = None) -> None:
        """Suspends every turn, lets running effects finish, and stops within the timeout."""
        scheduler = self.ports.scheduler
        timeout = self.limits.shutdown_timeout if within is None else within
        deadline = scheduler.monotonic() + timeout
        exited = Reply()
        try:
            await on_scheduler(scheduler, self._wind_down)
            await self.runner.drain(timeout - min(1.0, timeout / 5))
            scheduler.soon(self.tree.shut_down, exited)
            await asyncio.wait([exited.future], timeout=max(0.1, deadline - scheduler.monotonic()))
        finally:
            await on_scheduler(scheduler, self._halt)
            effects_ended = await self.runner.close()
            if self.peers:
                await self.peers.leave(effects_ended=effects_ended)

    def _make_peers(self, cluster: Cluster) -> Peers:
        # A host that is alone starts sooner without these.
        from tenure.cluster.membership import HostProfile, Membership
        from tenure.cluster.peers import Peers

        name, rules = cluster.name or self.host[:8], self.rules
        profile = HostProfile(name, list(rules.agents), cluster.spread, aliases=list(rules.aliases))
        membership = Membership(self.host, profile._replace(limits=self._quotas), cluster.lease_ttl)
        membership.set_app_versions(self.app_versions, self.ports.clock.now())
        running = self.ports.scheduler, self.ports.writers, self.ports.randomness
        return Peers(*running, cluster, membership, self.hub, self.registry)

    def _make_shares(self, quotas: Mapping[str, Mapping[str, int]]) -> Shares:
        # A host with no limits starts sooner without these.
        from tenure.actors.rate_notes import RateNotes
        from tenure.actors.shares import Shares

        ports, wake = self.ports, self.registry.wake
        notes = RateNotes(ports.store, ports.readers, ports.scheduler, ports.clock, self.host)
        return Shares(quotas, self.host, ports.scheduler, notes, self.peers, self._standing, wake)

    def _children(self) -> Iterator[Child]:
        ports, wake = self.ports, self.registry.wake
        writing = ports.scheduler, ports.writers, ports.store, ports.blobs, ports.randomness
        yield Child("journal", lambda cause: JournalWriter.start(*writing, self.journal))
        if self.peers:
            from tenure.cluster.rpc import serve

            yield self.peers.branch(
                partial(serve, self.ingress, self.tree, self.runner.stack, self.describe_limits),
                self._announce,
                self.shares,
            )
        if self._pool:
            yield Child("workers", self._pool.fleet.start_branch)
        yield Child("sessions", self.registry.start_branch)
        scanning = ports.scheduler, ports.readers, ports.store
        timers = partial(TimerService.start, *scanning, ports.clock, self.timers, wake)
        yield Child("timers", lambda cause: timers())
        recovery = partial(
            Recovery.start, *scanning, self._recovery, self.host, wake, self._scanned
        )
        yield Child("recovery", lambda cause: recovery())

    # ---- On the scheduler ----

    def set_agents(self, agents: Sequence[str], aliases: Mapping[str, str]) -> None:
        self.rules = self.rules._replace(agents=tuple(agents), aliases=aliases)
        self._session_parts.rules = self.rules
        if self.peers:
            self.peers.membership.describe(agents=list(agents), aliases=list(aliases))

    def set_app_versions(self, versions: Sequence[str]) -> None:
        """Says which versions of the app can be run here, newest first, as one comes or goes."""
        self.app_versions[:] = versions
        if self.peers:
            self.peers.membership.set_app_versions(versions, self.ports.clock.now())
        self._announce(Notice.HOSTS_CHANGED)

    def describe_limits(self) -> dict[str, Payload] | None:
        return self.shares.describe() if self.shares else None

    def _standing(self, key: SessionKey) -> tuple[int, int, bool]:
        address = self.registry.address(key)
        actor = address and address.actor
        return actor.standing() if isinstance(actor, SessionActor) else (0, 0, False)

    def _restarted(self, path: str, cause: BaseException) -> None:
        """Tells observers what kind of actor it was, and never a name that a user chose."""
        match path.split("/")[1:]:
            case ["sessions", _]:
                kind = "tenant"
            case ["sessions", _, *_]:
                kind = "session"
            case ["workers", _]:
                kind = "worker"
            case _:
                kind = path[1:] or "root"
        self._on_restart(kind, cause)

    def _start_session(self, address: SessionAddress, cause: BaseException | None) -> Ref:
        if self.peers and address.owner:
            return self.peers.start_proxy(address, self.limits.idle_timeout)
        return SessionActor.start(self._session_parts, address, cause)

    def _announce(self, notice: Notice) -> None:
        """Passes on a change of the hosts."""
        self.registry.notify(notice)
        if not self.ingress.refusal:
            self._recovery.tell(notice)
            self.timers.tell(notice)

    def _failed(self, cause: BaseException) -> None:
        logs.error("system.failed", exc_info=cause)
        self.ingress.close(InternalError(f"The runtime has failed: {cause}", "Start it again."))
        self._recovered(None, self.ingress.refusal)
        self._halt()
        _all(each.on_failure for each in self._observers)(cause)

    def _scanned(self, sessions: int) -> None:
        recovered, self._recovered = self._recovered, ignore
        recovered(sessions, None)

    def _wind_down(self) -> None:
        hint = "Unfinished turns go on at its next start."
        self.ingress.close(DependencyUnavailable("The runtime has stopped.", hint))
        self.tree.begin_stop()
        self.limiter.closed = True
        if self.peers:
            self.peers.drain()
        self.registry.notify(Notice.WIND_DOWN)

    def _halt(self) -> None:
        self.limiter.closed = True
        if self.shares:
            self.shares.notes.closed = True
        self.tree.halt()
        self.ingress.stop()
        for key in self.hub.followed():
            self.hub.invalidate(key)


def _next_cron_time(expression: str, tz: str, after: float) -> float:
    from tenure.values import cron  # A host with no schedule starts sooner without it.

    return cron.next_time(expression, tz, after)


def _all(callbacks: Iterable[Callable[P, None] | None]) -> Callable[P, None]:
    """One callback that calls each of those that are set."""
    wanted = [callback for callback in callbacks if callback]

    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        for callback in wanted:
            callback(*args, **kwargs)

    return call


def nested(wrappers: Sequence[Observe]) -> Observe | None:
    """One wrapper for users' code that enters each of these in turn."""

    @contextmanager
    def around(kind: str, name: str, spec: AttemptSpec) -> Iterator[None]:
        with ExitStack() as stack:
            for wrapper in wrappers:
                stack.enter_context(wrapper(kind, name, spec))
            yield

    return around if len(wrappers) > 1 else next(iter(wrappers), None)
