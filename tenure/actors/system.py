"""The supervision tree and the plain objects that its actors share, on whatever ports it is given.

/
├── journal
├── cluster ── courier, lease          (only if the store has room for other hosts)
├── sessions ── <tenant> ── <session>
├── timers
├── recovery
└── the host's own branches, such as transports
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

from tenure import logs
from tenure.actors.hub import Hub
from tenure.actors.journal_writer import Journal, JournalWriter
from tenure.actors.recovery import Recovery
from tenure.actors.registry import Ask, Registry, SessionAddress, ignore
from tenure.actors.session import SessionActor, SessionParts
from tenure.actors.timers import Timers
from tenure.actors.turn_host import TurnHost
from tenure.actors.turn_limiter import TurnLimiter
from tenure.actors.wiring import Limits, Ports
from tenure.bridge import Reply, on_scheduler
from tenure.journal.reading import Reader
from tenure.kernel.commands import Confirm, Send
from tenure.kernel.errors import DependencyUnavailable, InternalError, RateLimited, TenureError
from tenure.kernel.events import SessionKey
from tenure.kernel.rules.admission import overloaded
from tenure.kernel.transaction import Rules
from tenure.ports.runtime import Done
from tenure.supervision.actor import Killed, Node, Ref, monitor
from tenure.supervision.supervisor import Child, Supervisor, describe, supervisor_of
from tenure.turn.port import Agents
from tenure.turn.runner import Runner

if TYPE_CHECKING:
    from tenure.cluster.peers import Peers

CALLS_MAX = 100_000
"""How many callers' calls may be unanswered at once, over all sessions."""


class System:
    """Make it on the event loop that agents are to run on."""

    def __init__(
        self, ports: Ports, agents: Agents, rules: Rules, limits: Limits, host: str | None = None
    ) -> None:
        self.ports, self.limits = ports, limits
        self.rules = rules._replace(agents=tuple(agents))
        self.host = host or ports.ids.new()
        """This run of this process, as the owner of sessions."""
        self.reader = Reader(ports.store, ports.blobs)
        self.feed = Hub()
        self.directory = Registry(ports, self._session_actor)
        self.slots = TurnLimiter(limits.max_active, ports.scheduler, self.directory.wake)
        self.journal = Journal(
            self.host, self.feed, self.directory, lambda down: self.on_store_change(down)
        )
        self.peers: Peers | None = None
        if ports.cluster:
            from tenure.cluster import peers  # A host that is alone starts sooner.

            self.peers = peers.Peers(self, ports.cluster)
        self.turn_host = TurnHost(
            ports.scheduler,
            self.directory,
            self.feed,
            ports.readers,
            self.reader,
            limits.max_waiting,
            self.peers.roster if self.peers else None,
        )
        now = ports.scheduler.monotonic
        self.runner = Runner(
            self.turn_host,
            agents,
            ports.threads,
            ports.randomness,
            now,
            limits.cancel_timeout,
            limits.max_active,
        )
        self.branches: list[Child] = []
        """More children for the root, to be added before `start`. They stop first."""
        self.on_store_change: Callable[[DependencyUnavailable | None], None] = lambda down: None
        self.on_failure: Callable[[BaseException], None] = lambda cause: None
        self.on_restart: Callable[[str, BaseException], None] = lambda actor, cause: None
        """Told of a new incarnation of a `session`, or of a child of the root by its name."""
        self.refusal: TenureError | None = None
        """Why callers are turned away, once the system is stopping or has failed."""
        self.stopped = False
        self.root: Supervisor | None = None
        self._root_restarts = 0
        self._started_at = ports.scheduler.monotonic()
        self._calls = 0
        self._recovered: Done = ignore
        self._exited: Done = ignore

    async def start(self) -> int:
        """Returns how many sessions had unfinished work, once all have been recovered."""
        recovered = self._recovered = Reply()
        if self.peers:
            await self.peers.join()
        self.ports.scheduler.soon(self._start_root)
        return int(await recovered.future)

    async def stop(self) -> None:
        """Suspends every turn, lets running effects finish, and stops within the timeout."""
        scheduler, timeout = self.ports.scheduler, self.limits.shutdown_timeout
        deadline = scheduler.monotonic() + timeout
        exited = Reply()
        try:
            await on_scheduler(scheduler, self._wind_down)
            await self.runner.drain(timeout - min(1.0, timeout / 5))
            scheduler.soon(self._shut_down, exited)
            await asyncio.wait([exited.future], timeout=max(0.1, deadline - scheduler.monotonic()))
        finally:
            await on_scheduler(scheduler, self._halt)
            effects_ended = await self.runner.close()
            if self.peers:
                await self.peers.leave(certainly=effects_ended)

    # ---- On the scheduler ----

    def call(self, key: SessionKey, ask: Ask, reply: Done) -> None:
        """The door for callers, who are refused at once when they could only be kept waiting."""
        # While it stops, a host still serves others for the sessions that it cannot give up yet.
        refusal = self.journal.down if ask.forwarded else self.refusal or self.journal.down
        if ask.forwarded and self.stopped:
            return None
        if refusal and ask.from_caller:
            return reply(None, type(refusal)(refusal.message, refusal.suggestion))
        if self.slots.contended and self._beyond_backlog(key, ask):
            return reply(None, overloaded())
        if self._calls >= CALLS_MAX:
            full = f"{CALLS_MAX:,} calls are not answered yet."
            return reply(None, RateLimited(full, "Wait for their answers before you send more."))

        def answered(value: object, error: BaseException | None) -> None:
            self._calls -= 1
            reply(value, error)

        self._calls += 1
        return self.directory.ask(key, ask, answered)

    def _note_timer(self, wake_at: float) -> None:
        if isinstance(timers := self.root and self.root.child("timers"), Timers):
            timers.tell(partial(timers.note, wake_at))

    def reconsider(self, *, doubt: bool) -> None:
        """The hosts have changed. With `doubt`, this one may have lost sessions unawares."""
        for address in self.directory.addresses():
            if isinstance(address.actor, SessionActor):
                address.actor.tell(address.actor.on_idle)
                if doubt and (attempt := address.actor.attempt):
                    address.call(Ask(Confirm(attempt)), ignore)
        if self.root and not self.refusal:
            if isinstance(recovery := self.root.child("recovery"), Recovery):
                recovery.tell(recovery.scan)
            if isinstance(timers := self.root.child("timers"), Timers):
                timers.tell(timers.start_over)

    def clock_jumped(self) -> None:
        if isinstance(timers := self.root and self.root.child("timers"), Timers):
            timers.tell(timers.check)

    def tree(self, limit: int | None = None) -> Node:
        if self.root is None or not self.root.alive:
            return Node("/", "stopped", self._root_restarts)
        node = describe(self.root, "/", limit)
        node.restarts = self._root_restarts
        node.uptime = self.ports.scheduler.monotonic() - self._started_at
        node.status = "stopping" if self.refusal else node.status
        return node

    def kill(self, path: str) -> bool:
        if self.root is None or self.refusal:
            return False
        if path == "/":
            self.root.exit(Killed("It was killed by an operator."))
            return True
        return path.startswith("/") and self.root.kill(path[1:])

    def fail(self, cause: BaseException) -> None:
        if self.root and not self.refusal:
            self.root.exit(cause)

    def _beyond_backlog(self, key: SessionKey, ask: Ask) -> bool:
        """Saves starting an actor only to refuse. An input that may be a duplicate needs one."""
        new = isinstance(ask.command, Send) and ask.command.input_id is None and not ask.resent
        full = self.slots.backlog(key.tenant) >= self.limits.backlog_max
        return new and full and self.directory.address(key) is None

    def _children(self) -> Iterator[Child]:
        ports, wake = self.ports, self.directory.wake
        yield Child("journal", lambda cause: JournalWriter.start(ports, self.journal))
        if self.peers:
            yield Child("cluster", self.peers.branch)
        yield Child("sessions", self.directory.supervisor)
        yield Child("timers", lambda cause: Timers.start(ports, wake))
        yield Child("recovery", lambda cause: Recovery.start(ports, self.host, wake, self._scanned))
        yield from self.branches

    @cached_property
    def _session_parts(self) -> SessionParts:
        ports, placement = self.ports, None
        if self.peers:
            from tenure.cluster.placement import Placement

            placement = partial(Placement, self.peers.roster)
        return SessionParts(
            self.host,
            self.rules,
            self.limits,
            ports.scheduler,
            ports.clock,
            ports.randomness,
            ports.readers,
            self.reader,
            self.journal,
            self.feed,
            self.slots,
            self.directory,
            self.runner,
            self.turn_host,
            self._note_timer,
            placement,
        )

    def _session_actor(self, address: SessionAddress, cause: BaseException | None) -> Ref:
        if cause:
            self.on_restart("session", cause)
        if not address.owner:
            return SessionActor.start(self._session_parts, address, cause)
        from tenure.cluster.proxy import SessionProxy

        return SessionProxy.start(self, address)

    def _start_root(self) -> None:
        def make(child: Child, cause: BaseException | None) -> Ref:
            if cause:
                self.on_restart(child.name, cause)
            return child.start(cause)

        def children() -> list[Child]:
            return [child._replace(start=partial(make, child)) for child in self._children()]

        root = Supervisor.start(self.ports.scheduler, self.ports.randomness, children)
        self.root = supervisor_of(root)
        monitor(root, self._root_exited)

    def _root_exited(self, cause: BaseException | None) -> None:
        if self.refusal:
            self._exited(None, None)
        elif isinstance(cause, Killed):
            self._root_restarts += 1
            self._start_root()
        else:
            logs.error("system.failed", exc_info=cause)
            self.refusal = InternalError(f"The runtime has failed: {cause}", "Start it again.")
            self._recovered(None, self.refusal)
            self._halt()
            self.on_failure(cause or self.refusal)

    def _scanned(self, sessions: int) -> None:
        recovered, self._recovered = self._recovered, ignore
        recovered(sessions, None)

    def _wind_down(self) -> None:
        self.refusal = self.refusal or DependencyUnavailable(
            "The runtime has stopped.", "Unfinished turns go on at its next start."
        )
        self.slots.closed = True
        if self.peers:
            self.peers.drain()
        for address in self.directory.addresses():
            if isinstance(address.actor, SessionActor):
                address.actor.tell(address.actor.wind_down)

    def _shut_down(self, exited: Done) -> None:
        self._exited = exited
        if self.root and self.root.alive:
            self.root.stop()
        else:
            exited(None, None)

    def _halt(self) -> None:
        assert self.refusal
        self.stopped = self.slots.closed = True
        if self.root:
            self.root.exit(Killed("The runtime has stopped."))
        for address in self.directory.addresses():
            address.refuse_callers(self.refusal)
        for key in self.feed.followed():
            self.feed.invalidate(key)
