"""This host among the others: its calls to them, and its answers to theirs."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json, to_json

from tenure.actors.wiring import Cluster
from tenure.bridge import Reply, in_worker, on_scheduler
from tenure.cluster import wire
from tenure.cluster.channel import ReliableChannel, Sender
from tenure.cluster.membership import LeaseKeeper, Membership, Profile
from tenure.cluster.subscriptions import RemoteSubscriptions
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import Json, SessionKey
from tenure.supervision.actor import Node, Ref
from tenure.supervision.supervisor import Child, Supervisor

if TYPE_CHECKING:
    from tenure.actors.system import System

HOSTS = "/hosts"
INSPECT_SECONDS = 2.0
_STRANGER_LOOKS = 4


class Peers:
    def __init__(self, system: System, cluster: Cluster) -> None:
        self._system, self._cluster, self._ports = system, cluster, system.ports
        name = cluster.name or system.host[:8]
        agents, aliases = list(system.rules.agents), list(system.rules.aliases)
        self.roster = Membership(
            system.host, Profile(name, agents, cluster.spread, aliases=aliases)
        )
        self._links = ReliableChannel(system.host, self._hear, self._missed)
        self.watching = RemoteSubscriptions(
            system.ports.scheduler, system.feed, self._links, self.roster
        )
        self._calls: dict[str, dict[int, Callable[[Json], None]]] = {}
        self._numbers = count()
        self._known: set[str] = set()
        self._strangers: dict[str, int] = {}
        """Hosts that this one has written to before seeing them alive, and for how many looks."""
        self._keeper: Ref | None = None
        self._scan_at = 0.0
        self._lapses = 0

    async def join(self) -> None:
        """Takes the lease before any session, so that none is ever owned by an unknown host."""
        cluster, roster, soon = self._cluster, self.roster, self._ports.scheduler.soon
        cluster.bus.listen(roster.host, lambda message: soon(self._links.hear, from_json(message)))
        info = to_json(roster.profile._asdict())
        renew = partial(cluster.leases.renew, roster.host, cluster.lease_ttl, info)
        await in_worker(self._ports.writers, renew)
        members = await in_worker(self._ports.writers, cluster.leases.members)
        await on_scheduler(self._ports.scheduler, partial(roster.update, members))

    async def leave(self, *, certainly: bool) -> None:
        """Hands over at once. Unless `certainly`, an effect of this host's may yet land."""

        def goodbye() -> None:
            with suppress(DependencyUnavailable):
                if certainly:
                    leases.leave(roster.host)
                else:
                    leases.renew(roster.host, 0, to_json(roster.profile._asdict()))
                for host in others:
                    self._cluster.bus.send(host, self._links.goodbye())

        leases, roster, others = self._cluster.leases, self.roster, list(self.roster.others)
        with suppress(TimeoutError):
            await asyncio.wait_for(in_worker(self._ports.writers, goodbye), INSPECT_SECONDS)

    async def trees(self, limit: int | None) -> Node:
        """The other hosts' trees. One that does not answer is marked, and holds nothing up."""
        profiles = self.roster.silent | self.roster.others
        answers = await self.ask_all(["tree", limit])
        top = Node(HOSTS, "running")
        branches = {HOSTS: top}
        for host, profile in sorted(profiles.items(), key=lambda item: item[1].name):
            path = f"{HOSTS}/{profile.name}"
            if answers.get(host):
                _graft(wire.unpack_node(answers[host], path), branches)
            elif host in answers or profile.name not in map(self.name_of, answers):
                _graft(Node(path, "unreachable"), branches)
        return top

    async def kill(self, path: str) -> bool:
        """Kills at or below `/hosts/<name>`, or else a session's actor wherever it is."""
        targets: dict[str, list[str]] = {}
        for host, profile in self.roster.others.items():
            prefix = f"{HOSTS}/{profile.name}"
            if f"{prefix}/".startswith(f"{path}/") and path.startswith(HOSTS):
                targets.setdefault("/", []).append(host)
            elif path.startswith(f"{prefix}/"):
                targets.setdefault(path[len(prefix) :], []).append(host)
            elif path.startswith("/sessions/") and path.count("/") > 2:
                targets.setdefault(path, []).append(host)
        answers = [await self.ask_all(["kill", inner], hosts) for inner, hosts in targets.items()]
        return any(killed for each in answers for killed in each.values())

    async def ask_all(self, call: Json, hosts: list[str] | None = None) -> dict[str, Json]:
        """Each host's answer, or None if it gave none in time."""
        replies = {host: Reply() for host in hosts or list(self.roster.others)}
        for host, reply in replies.items():
            self._ports.scheduler.soon(self.call, host, call, partial(reply, error=None))
        futures = {host: reply.future for host, reply in replies.items()}
        if futures:
            await asyncio.wait(futures.values(), timeout=INSPECT_SECONDS)
        return {
            host: future.result() if future.done() else None for host, future in futures.items()
        }

    # ---- On the scheduler ----

    def branch(self, cause: BaseException | None) -> Ref:
        return Supervisor.start(self._ports.scheduler, self._ports.randomness, self._children)

    def name_of(self, host: str) -> str:
        profile = self.roster.others.get(host) or self.roster.silent.get(host)
        return profile.name if profile else host

    def drain(self) -> None:
        """From now on sessions move away, each as soon as it is safe, and none moves here."""
        self.roster.profile = self.roster.profile._replace(draining=True)
        self.roster.version += 1
        self.look_soon()

    def look_soon(self) -> None:
        if self._keeper and self._keeper.is_alive():
            self._keeper.tell("look")

    def call(self, host: str, call: Json, then: Callable[[Json], None]) -> None:
        """`then` gets the answer, or None if the host was lost first."""
        number = next(self._numbers)
        self._calls.setdefault(host, {})[number] = then
        self._send(host, ["call", number, *call])

    def _send(self, host: str, item: Json) -> None:
        if host not in self._known and host not in self._strangers:
            self._strangers[host] = 0
            self._links.suspend(host, False)
            self.look_soon()
        self._links.send(host, item)

    def _children(self) -> Iterator[Child]:
        yield Child(
            "courier", lambda cause: Sender.start(self._ports.scheduler, self._cluster, self._links)
        )
        yield Child("lease", self._make_keeper)

    def _make_keeper(self, cause: BaseException | None) -> Ref:
        leases, ttl = self._cluster.leases, self._cluster.lease_ttl
        self._keeper = LeaseKeeper.start(
            self._ports, leases, ttl, self.roster, self._looked, self._cut_off
        )
        return self._keeper

    def _cut_off(self, error: DependencyUnavailable) -> None:
        """A relay would wait for news of its owner, and none can come."""
        for address in self._system.directory.addresses():
            if address.owner:
                address.refuse_callers(error)

    def _looked(self, changed: bool) -> None:
        alive, now = self.roster.others, self._ports.scheduler.monotonic()
        self._strangers = {host: n + 1 for host, n in self._strangers.items() if host not in alive}
        unheard_of = [host for host, looks in self._strangers.items() if looks > _STRANGER_LOOKS]
        for host in [*sorted(self._known - alive.keys()), *unheard_of]:
            self._known.discard(host)
            self._strangers.pop(host, None)
            self._links.suspend(host, True)
            self._missed(host)
        for host in sorted(alive.keys() - self._known):
            self._known.add(host)
            self._links.suspend(host, False)
            self.watching.greet(host)
            self._links.send(host, ["hello"])
        self.watching.sweep()
        # The slow scan finds the sessions of a host that came and went between two looks.
        if changed or now > self._scan_at:
            self._scan_at = now + max(self._cluster.lease_ttl, 5)
            self._system.reconsider(doubt=self._lapses != self.roster.lapses)
            self._lapses = self.roster.lapses

    def _missed(self, host: str) -> None:
        """Messages to or from the host have been lost for good."""
        for then in self._calls.pop(host, {}).values():
            then(None)
        self.watching.lose(host)
        if host in self._known:
            self._links.send(host, ["hello"])

    def _hear(self, host: str, item: Json) -> None:
        match item:
            case ["look"]:
                self.look_soon()
            case ["hello"]:
                if host in self._known:
                    self.watching.greet(host)
                else:
                    self.look_soon()
            case ["call", number, *call]:
                self._serve(call, lambda answer: self._send(host, ["answer", number, answer]))
            case ["answer", number, answer]:
                if then := self._calls.get(host, {}).pop(number, None):
                    then(answer)
            case _:
                self.watching.hear(host, *item)

    def _serve(self, call: Json, answer: Callable[[Json], None]) -> None:
        system = self._system
        match call:
            case ["asks", key, asks]:
                self._serve_asks(SessionKey(*key), asks, answer)
            case ["tree", limit]:
                answer(system.tree(limit))
            case ["kill", path]:
                answer(system.kill(path))
            case ["stack", key]:
                answer(system.runner.stack(SessionKey(*key)))
            case _:
                answer(None)

    def _serve_asks(self, key: SessionKey, asks: Json, answer: Callable[[Json], None]) -> None:
        answers: dict[int, Json] = {}

        def answered(index: int, value: Any, error: BaseException | None) -> None:
            answers[index] = wire.pack_answer(value, error)
            if len(answers) == len(asks):
                answer([answers[each] for each in range(len(asks))])

        for index, packed in enumerate(asks):
            self._system.call(key, wire.unpack_ask(packed), partial(answered, index))


def _graft(node: Node, branches: dict[str, Node]) -> None:
    """A name with slashes, such as a Ray shard's, gets a branch for each of its parts."""
    above = node.path.rpartition("/")[0]
    if above not in branches:
        branches[above] = Node(above, "unreachable")
        _graft(branches[above], branches)
    branches[above].children.append(node)
    if node.status != "unreachable":
        branches[above].status = "running"
