"""Ordered, once-only delivery to each other host, over a bus that promises neither."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import NamedTuple

from msgspec import convert
from pydantic_core import to_json

from tenure.actors.wiring import Cluster
from tenure.kernel.events import Json
from tenure.ports.runtime import Scheduler
from tenure.supervision.actor import Actor
from tenure.supervision.address import Address

GAP: Json = ["gap"]
UNACKNOWLEDGED_MAX = 100_000
FRAME_BYTES = 4 * 1024 * 1024
_Frame = tuple[str, int, int, int, list[Json] | None]
_FRAME_ITEMS = 2048
_RESEND_SECONDS = 0.4
_ACKNOWLEDGE_SECONDS = 0.05


@dataclass(slots=True)
class _Link:
    """Both directions between this host and one other. Items are numbered from 0 in each."""

    unacknowledged: deque[bytes] = field(default_factory=deque)
    base: int = 0
    """The number of the first unacknowledged item. What was before it will not be sent again."""
    sent: int = 0
    received: int = 0
    acknowledged: int = 0
    suspended: bool = False
    flush_due: bool = False

    def give_up(self) -> None:
        """An empty item takes their place, so that the receiver is sent the gap."""
        if self.unacknowledged:
            self.base = self.sent = self.base + len(self.unacknowledged)
            self.unacknowledged = deque([to_json(None)])


class _Flush(NamedTuple):
    """Tells the `FrameSender` that a link has items, or only an acknowledgement, to send."""

    host: str
    acknowledge_only: bool = False


class ReliableChannel:
    """The link to each other host: what is unacknowledged, and how far each end has counted.

    It outlives every actor, since the other end goes on counting through a restart here. Items
    given up on leave a gap in the numbers, which tells the receiver that it missed some.
    """

    def __init__(self, host: str, sender: Address[None]) -> None:
        self.host, self._sender = host, sender
        self.links: dict[str, _Link] = {}
        self.call_numbers = count()
        """Never repeated, so that a late answer cannot be taken for that of a newer call."""
        self._overflowed: list[str] = []

    def send(self, host: str, item: Json) -> None:
        link = self._link(host)
        if len(link.unacknowledged) >= UNACKNOWLEDGED_MAX:
            link.give_up()
            self._overflowed.append(host)
        link.unacknowledged.append(to_json(item))
        if not link.flush_due:
            link.flush_due = True
            self._sender.tell(_Flush(host))

    def suspend(self, host: str) -> None:
        """Drops what is waiting for a host that has gone, and sends it nothing until `resume`."""
        link = self._link(host)
        if not link.suspended:
            link.suspended = True
            link.give_up()

    def resume(self, host: str) -> None:
        self._link(host).suspended = False
        self._sender.tell(_Flush(host))

    def open_hosts(self) -> list[str]:
        return [host for host, link in self.links.items() if not link.suspended]

    def take_overflowed(self) -> list[str]:
        """The hosts whose items were dropped for being too many, since this was last called."""
        hosts, self._overflowed = self._overflowed, []
        return hosts

    def receive(self, frame: Json) -> Iterator[tuple[str, Json]]:
        """The new items of a frame, each with its host. `GAP` stands for any that were lost."""
        host, base, first, acknowledged, items = convert(frame, _Frame)
        if items is None:
            yield host, ["look"]
            return
        link = self._link(host)
        while link.base < acknowledged and link.unacknowledged:
            link.unacknowledged.popleft()
            link.base += 1
        link.sent = max(link.sent, link.base)
        if base > link.received:
            link.received = base
            yield host, GAP
        if items:
            link.acknowledged = -1  # Even a repeat is acknowledged, since the last one was lost.
            self._sender.tell(_Flush(host, acknowledge_only=True))
        for number, item in enumerate(items, first):
            if number == link.received:
                link.received += 1
                if item is not None:
                    yield host, item

    def goodbye(self) -> bytes:
        """A frame outside any link, which asks its receiver to look at the leases now."""
        return to_json([self.host, 0, 0, 0, None])

    def _link(self, host: str) -> _Link:
        return self.links.get(host) or self.links.setdefault(host, _Link())


class FrameSender(Actor):
    """Sends whatever has piled up for a host as one frame, and again until it is acknowledged.

    It owns only its timers. A restart sends again all that is unacknowledged.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        address: Address[None],
        cluster: Cluster,
        channel: ReliableChannel,
    ) -> None:
        super().__init__(scheduler)
        self._address, self._cluster, self._channel = address, cluster, channel
        self._sending: set[str] = set()
        self._due: dict[str, None] = {}
        self._timers: set[tuple[str, str]] = set()

    def on_start(self) -> None:
        self._address.bind(self)
        for host, link in self._channel.links.items():
            link.sent = link.base
            self.tell(_Flush(host))

    def on_receive(self, message: _Flush) -> None:
        host = message.host
        if message.acknowledge_only:
            self._once("acknowledge", host, _ACKNOWLEDGE_SECONDS, partial(self._flush, host))
        else:
            self._flush(host)

    def on_idle(self) -> None:
        due, self._due = self._due, {}
        for host in due:
            self._send(host)

    def backlog(self) -> int:
        links = self._channel.links.values()
        return sum(len(link.unacknowledged) for link in links if not link.suspended)

    def _flush(self, host: str) -> None:
        self._due[host] = None

    def _send(self, host: str) -> None:
        link = self._channel.links[host]
        link.flush_due = False
        if host in self._sending or link.suspended:
            return
        items, size, skip = [], 0, link.sent - link.base
        for item in islice(link.unacknowledged, skip, skip + _FRAME_ITEMS):
            items.append(item)
            if (size := size + len(item)) > FRAME_BYTES:
                break
        if not items and link.acknowledged == link.received:
            return
        head = to_json([self._channel.host, link.base, link.sent, link.received])
        frame = b"".join([head[:-1], b",[", b",".join(items), b"]]"])
        link.sent, link.acknowledged = link.sent + len(items), link.received
        self._sending.add(host)
        send = partial(self._cluster.bus.send, host, frame)
        self.offload(self._cluster.senders, send, partial(self._sent, host, size))

    def _sent(self, host: str, size: int, _: object, error: BaseException | None) -> None:
        self._sending.remove(host)
        self._expect_progress(host, _RESEND_SECONDS * (1 + size / FRAME_BYTES))
        self._flush(host)

    def _expect_progress(self, host: str, timeout: float) -> None:
        link = self._channel.links[host]

        def check(base: int) -> None:
            if link.base == base:
                link.sent = base
                self._flush(host)
            else:
                self._expect_progress(host, timeout)

        if link.unacknowledged and not link.suspended:
            self._once("resend", host, timeout, partial(check, link.base))

    def _once(self, purpose: str, host: str, delay: float, then: Callable[[], None]) -> None:
        def fire() -> None:
            self._timers.remove((purpose, host))
            then()

        if (purpose, host) not in self._timers:
            self._timers.add((purpose, host))
            self.after(delay, fire)
