"""This host as a member of a cluster: joining and leaving it, and its branch of the tree."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from random import Random

from pydantic_core import from_json, to_json

from tenure.actors.hub import Hub
from tenure.actors.registry import Registry, SessionAddress
from tenure.actors.shares import Shares
from tenure.actors.wiring import Cluster, Notice
from tenure.bridge import Reply, in_worker, on_scheduler
from tenure.cluster import wire
from tenure.cluster.channel import FrameSender, ReliableChannel
from tenure.cluster.membership import LeaseKeeper, Membership
from tenure.cluster.placement import Placement
from tenure.cluster.proxy import SessionProxy
from tenure.cluster.rpc import RemoteCall, RpcEndpoint, Serve
from tenure.cluster.subscriptions import RemoteSubscriptions
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import Json
from tenure.ports.runtime import Executor, Scheduler
from tenure.supervision.actor import Node, Ref
from tenure.supervision.address import Address
from tenure.supervision.supervisor import Child, Strategy, Supervisor

HOSTS = "/hosts"
INSPECT_SECONDS = 2.0


class Peers:
    """The way to the other hosts. It holds the addresses and state that outlive their actors."""

    def __init__(
        self,
        scheduler: Scheduler,
        writers: Executor,
        randomness: Random,
        cluster: Cluster,
        membership: Membership,
        hub: Hub,
        registry: Registry,
    ) -> None:
        self._scheduler, self._writers, self._randomness = scheduler, writers, randomness
        self._cluster, self._registry = cluster, registry
        self._rpc: Address[RemoteCall] = Address()
        self._sender: Address[None] = Address()
        self._keeper: Address[None] = Address()
        self._channel = ReliableChannel(membership.host, self._sender)
        self.membership = membership
        self._subscriptions = RemoteSubscriptions(scheduler, hub, self._channel, membership)

    async def join(self) -> None:
        """Takes the lease before any session, so that none is ever owned by an unknown host."""
        cluster, membership = self._cluster, self.membership
        # A frame that finds the endpoint down is not acknowledged, and so comes again.
        cluster.bus.listen(membership.host, lambda frame: self._rpc.tell(from_json(frame)))
        info = to_json(membership.profile._asdict())
        renew = partial(cluster.leases.renew, membership.host, cluster.lease_ttl, info)
        await in_worker(self._writers, renew)
        members = await in_worker(self._writers, cluster.leases.members)
        await on_scheduler(self._scheduler, partial(membership.update, members))

    async def leave(self, *, effects_ended: bool) -> None:
        """Gives up the lease at once. If an effect may still land, it only lets it expire."""

        def goodbye() -> None:
            with suppress(DependencyUnavailable):
                if effects_ended:
                    leases.leave(membership.host)
                else:
                    leases.renew(membership.host, 0, to_json(membership.profile._asdict()))
                for host in others:
                    self._cluster.bus.send(host, self._channel.goodbye())

        leases, membership = self._cluster.leases, self.membership
        others = list(membership.others)
        with suppress(TimeoutError):
            await asyncio.wait_for(in_worker(self._writers, goodbye), INSPECT_SECONDS)

    async def trees(self, limit: int | None) -> Node:
        """The other hosts' trees. One that does not answer is marked, and holds nothing up."""
        profiles = self.membership.silent | self.membership.others
        answers = await self.ask_all(["tree", limit])
        top = Node(HOSTS, "running")
        branches = {HOSTS: top}
        for host, profile in sorted(profiles.items(), key=lambda item: item[1].name):
            path = f"{HOSTS}/{profile.name}"
            if answers.get(host):
                _graft(wire.unpack_node(answers[host], path), branches)
            elif host in answers or profile.name not in map(self.membership.name_of, answers):
                _graft(Node(path, "unreachable"), branches)
        return top

    async def ways_to(self, path: str) -> Node:
        """Of the other hosts' trees, only the actors on the way to a path."""
        top = Node(HOSTS, "running")
        branches = {HOSTS: top}
        for inner, hosts in self._targets(path).items():
            for host, answer in (await self.ask_all(["tree", None, inner], hosts)).items():
                at = f"{HOSTS}/{self.membership.name_of(host)}"
                _graft(
                    wire.unpack_node(answer, at) if answer else Node(at, "unreachable"), branches
                )
        return top

    async def kill(self, path: str, incarnation: str | None) -> bool:
        named = [incarnation] if incarnation else []  # An older release knows no incarnation.
        targets = self._targets(path).items()
        answers = [await self.ask_all(["kill", inner, *named], hosts) for inner, hosts in targets]
        return any(killed for each in answers for killed in each.values())

    def _targets(self, path: str) -> dict[str, list[str]]:
        """The hosts that a path may be on, by what they call it. A session may be on any."""
        targets: dict[str, list[str]] = {}
        for host, profile in self.membership.others.items():
            prefix = f"{HOSTS}/{profile.name}"
            if f"{prefix}/".startswith(f"{path}/") and path.startswith(HOSTS):
                targets.setdefault("/", []).append(host)
            elif path.startswith(f"{prefix}/"):
                targets.setdefault(path[len(prefix) :], []).append(host)
            elif path.startswith("/sessions/") and path.count("/") > 2:
                targets.setdefault(path, []).append(host)
        return targets

    async def ask_all(self, call: Json, hosts: list[str] | None = None) -> dict[str, Json]:
        """Each host's answer, or None if it gave none in time."""
        replies = {host: Reply() for host in hosts or list(self.membership.others)}
        for host, reply in replies.items():
            self._scheduler.soon(self._rpc.call, (host, call), reply)
        futures = {host: reply.future for host, reply in replies.items()}
        if futures:
            await asyncio.wait(futures.values(), timeout=INSPECT_SECONDS)
        return {
            host: future.result() if future.done() else None for host, future in futures.items()
        }

    # ---- On the scheduler ----

    def branch(
        self, serve: Serve, announce: Callable[[Notice], None], shares: Shares | None
    ) -> Child:
        """`/cluster`. A new endpoint has greeted no one, so it needs the leases read again."""
        scheduler, cluster, membership = self._scheduler, self._cluster, self.membership
        channel, rpc, keeper, sender = self._channel, self._rpc, self._keeper, self._sender
        endpoint = partial(RpcEndpoint.start, scheduler, rpc, keeper, channel, membership)
        lease = partial(LeaseKeeper.start, scheduler, self._writers, keeper, cluster.leases)
        children = (
            Child("rpc", lambda _: endpoint(self._subscriptions, shares, serve, announce)),
            Child("sender", lambda _: FrameSender.start(scheduler, sender, cluster, channel)),
            Child("lease", lambda _: lease(membership, rpc, self._cut_off)),
        )
        start = partial(Supervisor.start, scheduler, self._randomness, lambda: children)
        return Child("cluster", lambda cause: start(Strategy.REST_FOR_ONE))

    def send(self, host: str, message: Json) -> None:
        """Sends a message that has no answer."""
        self._channel.send(host, message)

    def start_proxy(self, address: SessionAddress, idle_timeout: float) -> Ref:
        """Starts the actor of a session that another host owns."""
        start = partial(SessionProxy.start, self._scheduler, self._randomness, self._registry)
        return start(self._rpc, self._keeper, self.membership, address, idle_timeout)

    def placement(self, address: SessionAddress) -> Placement:
        return Placement(self.membership, address)

    def drain(self) -> None:
        """Tells the others at once that this host takes no more sessions."""
        self.membership.drain()
        self._keeper.tell(Notice.HOSTS_CHANGED)

    def _cut_off(self, error: DependencyUnavailable) -> None:
        """A proxy would wait for word from its session's owner, and none can come."""
        for address in self._registry.addresses():
            if address.owner:
                address.refuse_callers(error)


def _graft(node: Node, branches: dict[str, Node]) -> None:
    """A name with slashes, such as a Ray shard's, gets a branch for each of its parts."""
    above = node.path.rpartition("/")[0]
    if above not in branches:
        branches[above] = Node(above, "unreachable")
        _graft(branches[above], branches)
    branches[above].children.append(node)
    if node.status != "unreachable":
        branches[above].status = "running"
