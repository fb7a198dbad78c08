"""Calls between hosts: the actor that makes them and takes them, and how each is answered."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from tenure import logs
from tenure.actors.ingress import Ingress
from tenure.actors.shares import Shares
from tenure.actors.wiring import Notice
from tenure.cluster import wire
from tenure.cluster.channel import GAP, ReliableChannel
from tenure.cluster.membership import Membership
from tenure.cluster.subscriptions import RemoteSubscriptions
from tenure.kernel.commands import OutboxMessage
from tenure.kernel.errors import UnsupportedCapability
from tenure.kernel.events import Json, SessionKey
from tenure.ports.runtime import Done, Scheduler
from tenure.supervision.actor import Actor
from tenure.supervision.address import Address, OpenRequest
from tenure.supervision.tree import SupervisionTree

RemoteCall: TypeAlias = tuple[str, Json]
"""A host, and what to ask it. The answer is None if the host was lost first."""
_Answer: TypeAlias = Callable[[Json], None]
Serve: TypeAlias = Callable[[Json, _Answer], None]

_UNSEEN_LOOKS = 4
"""A host that is written to is given up on if this many reads of the leases do not list it."""
_RESCAN_SECONDS_MIN = 5
_MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class RpcEndpoint(Actor):
    """Sends this host's calls, serves those of other hosts, and notices who comes and goes.

    It owns the calls that are out and the list of hosts that it has greeted. A restart answers
    those calls with None, as the loss of their host would, and greets every host again.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        address: Address[RemoteCall],
        lease_keeper: Address[None],
        channel: ReliableChannel,
        membership: Membership,
        subscriptions: RemoteSubscriptions,
        shares: Shares | None,
        serve: Serve,
        announce: Callable[[Notice], None],
    ) -> None:
        """`announce` tells this host's other actors that the hosts have changed."""
        super().__init__(scheduler)
        self._address, self._lease_keeper, self._channel = address, lease_keeper, channel
        self._membership, self._subscriptions = membership, subscriptions
        self._shares, self._serve, self._announce = shares, serve, announce
        self._calls: dict[str, dict[int, OpenRequest[RemoteCall]]] = {}
        self._greeted: set[str] = set()
        self._unseen: dict[str, int] = {}
        """Hosts whose link is open, though no lease shows them alive, with a count of looks."""
        self._version = self._lapses = 0
        self._rescan_at = 0.0

    def on_start(self) -> None:
        self._address.bind(self)

    def on_stop(self) -> None:
        for host in list(self._calls):
            self._fail_calls(host)

    def on_receive(self, message: OpenRequest[RemoteCall] | Notice | list[Json]) -> None:
        """Takes a call to send, the notice that the leases were read, or a frame from the bus."""
        if isinstance(message, OpenRequest):
            (host, call), number = message.message, next(self._channel.call_numbers)
            self._calls.setdefault(host, {})[number] = message
            self._expect(host)
            self._channel.send(host, ["call", number, *call])
        elif isinstance(message, Notice):
            self._review_hosts()
        else:
            with _dropping_if_unreadable():
                for host, item in self._channel.receive(message):
                    with _dropping_if_unreadable():
                        self._take(host, item)

    def _take(self, host: str, item: Json) -> None:
        match item:
            case _ if item is GAP:
                self._missed(host)
            case ["hello"] if host in self._greeted:
                self._subscriptions.greet(host)
            case ["hello" | "look"]:
                self._lease_keeper.tell(Notice.HOSTS_CHANGED)
            case ["call", number, *call]:
                self._expect(host)
                self._serve(call, lambda value: self._channel.send(host, ["answer", number, value]))
            case ["answer", number, value]:
                if request := self._calls.get(host, {}).pop(number, None):
                    request.answer(value)
            case ["limit", name, *message]:
                if self._shares:
                    self._shares.receive(host, name, wire.unpack_limit(message))
            case _:
                self._subscriptions.receive(host, *item)

    def _expect(self, host: str) -> None:
        """Opens the link to a host that is not known to be alive, until the leases tell."""
        if host not in self._greeted and host not in self._unseen:
            self._unseen[host] = 0
            self._channel.resume(host)
            self._lease_keeper.tell(Notice.HOSTS_CHANGED)

    def _review_hosts(self) -> None:
        membership, alive = self._membership, self._membership.others
        unseen = (host for host in self._channel.open_hosts() if host not in alive)
        self._unseen = {host: self._unseen.get(host, 0) + 1 for host in unseen}
        never_seen = [host for host, looks in self._unseen.items() if looks > _UNSEEN_LOOKS]
        for host in [*sorted(self._greeted - alive.keys()), *never_seen]:
            self._greeted.discard(host)
            self._unseen.pop(host, None)
            self._channel.suspend(host)
            self._missed(host)
        for host in self._channel.take_overflowed():
            self._missed(host)
        for host in sorted(alive.keys() - self._greeted):
            self._greeted.add(host)
            self._channel.resume(host)
            self._subscriptions.greet(host)
            self._channel.send(host, ["hello"])
            if self._shares:
                self._shares.resync(host)
        if self._shares:
            self._shares.review_hosts()
        self._subscriptions.sweep()
        now, lapsed = self.scheduler.monotonic(), self._lapses != membership.lapses
        changed = self._version != membership.version
        if lapsed or changed or now > self._rescan_at:
            self._version, self._lapses = membership.version, membership.lapses
            self._rescan_at = now + max(membership.lease_ttl, _RESCAN_SECONDS_MIN)
            notice = Notice.HOSTS_CHANGED if changed else Notice.RESCAN
            self._announce(Notice.LEASE_LAPSED if lapsed else notice)

    def _missed(self, host: str) -> None:
        """Messages to or from the host have been lost for good."""
        self._fail_calls(host)
        self._subscriptions.lose(host)
        if host in self._greeted:
            self._channel.send(host, ["hello"])
            if self._shares:
                self._shares.resync(host)

    def _fail_calls(self, host: str) -> None:
        for request in self._calls.pop(host, {}).values():
            request.answer(None)


@contextmanager
def _dropping_if_unreadable() -> Iterator[None]:
    """A restart would not help with what has the wrong shape, and would put every call in doubt."""
    try:
        yield
    except (*_MISFITS, UnsupportedCapability) as error:
        logs.error("cluster.unreadable", exc_info=error)


def serve(
    ingress: Ingress,
    tree: SupervisionTree,
    stack: Callable[[SessionKey, Done], None],
    describe_limits: Callable[[], Json],
    call: Json,
    answer: _Answer,
) -> None:
    """Answers another host's call."""
    match call:
        case ["asks", key, asks]:
            _serve_asks(ingress, SessionKey(*key), asks, answer)
        case ["tree", *extent]:
            answer(tree.describe(*extent))
        case ["kill", *target]:
            # Later, since the endpoint may be the target, and must first take the whole frame.
            tree.scheduler.soon(lambda: answer(tree.kill(*target)))
        case ["stack", key]:
            stack(SessionKey(*key), lambda lines, error: answer(lines))
        case ["limits"]:
            answer(describe_limits())
        case _:
            answer(None)


def _serve_asks(ingress: Ingress, key: SessionKey, asks: Json, answer: _Answer) -> None:
    answers: dict[int, Json] = {}

    def answered(index: int, public: bool, value: Any, error: BaseException | None) -> None:
        """Replies to callers and to an outbox are data. The kernel's own may be its state."""
        answers[index] = wire.pack_answer(value if public else None, error)
        if len(answers) == len(asks):
            answer([answers[each] for each in range(len(asks))])

    for index, packed in enumerate(asks):
        try:
            ask = wire.unpack_ask(packed)
        except UnsupportedCapability as refusal:
            answered(index, False, None, refusal)
        else:
            public = ask.from_caller or isinstance(ask.command, OutboxMessage)
            ingress.call(key, ask, partial(answered, index, public))
