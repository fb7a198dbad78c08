"""Ordered, once-only delivery to each other host, over a bus that promises neither."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from pydantic_core import to_json

from tenure.actors.wiring import Cluster
from tenure.kernel.events import Json
from tenure.ports.runtime import Scheduler
from tenure.supervision.actor import Actor

UNACKNOWLEDGED_MAX = 100_000
FRAME_BYTES = 4 * 1024 * 1024
_FRAME_ITEMS = 2048
_RESEND_SECONDS = 0.4
_ACKNOWLEDGE_SECONDS = 0.05


@dataclass(slots=True)
class _Link:
    unacknowledged: deque[bytes] = field(default_factory=deque)
    base: int = 0
    """The number of the first unacknowledged item. What was before it will not be sent again."""
    sent: int = 0
    heard: int = 0
    acknowledged: int = 0
    suspended: bool = False


class ReliableChannel:
    """The state of every link. It outlives the `Sender` that moves it along.

    Items given up on leave a gap in the numbers, which tells the receiver that it missed some.
    """

    def __init__(
        self, host: str, on_item: Callable[[str, Json], None], on_gap: Callable[[str], None]
    ) -> None:
        self.host, self._on_item, self._on_gap = host, on_item, on_gap
        self.by_host: dict[str, _Link] = {}
        self.courier: Sender | None = None

    def send(self, host: str, item: Json) -> None:
        link = self._link(host)
        if len(link.unacknowledged) >= UNACKNOWLEDGED_MAX:
            self.give_up(host)
        link.unacknowledged.append(to_json(item))
        if self.courier:
            self.courier.attend(host)

    def give_up(self, host: str) -> None:
        link = self._link(host)
        if link.unacknowledged:
            link.base = link.sent = link.base + len(link.unacknowledged)
            link.unacknowledged = deque([to_json(None)])
            self._on_gap(host)

    def suspend(self, host: str, suspended: bool) -> None:
        link = self._link(host)
        if suspended != link.suspended:
            link.suspended = suspended
            if suspended:
                self.give_up(host)
            elif self.courier:
                self.courier.attend(host)

    def hear(self, frame: Json) -> None:
        host, base, first, acknowledged, items = frame
        if items is None:
            return self._on_item(host, ["look"])
        link = self._link(host)
        while link.base < acknowledged and link.unacknowledged:
            link.unacknowledged.popleft()
            link.base += 1
        link.sent = max(link.sent, link.base)
        if base > link.heard:
            link.heard = base
            self._on_gap(host)
        if items:
            link.acknowledged = -1  # Even a repeat is acknowledged, since the last word was lost.
        for number, item in enumerate(items, first):
            if number == link.heard:
                link.heard += 1
                if item is not None:
                    self._on_item(host, item)
        if self.courier and items:
            self.courier.attend(host, acknowledge_only=True)
        return None

    def goodbye(self) -> bytes:
        """A frame outside any link, which asks its receiver to look at the leases now."""
        return to_json([self.host, 0, 0, 0, None])

    def _link(self, host: str) -> _Link:
        return self.by_host.get(host) or self.by_host.setdefault(host, _Link())


class Sender(Actor):
    """Sends whatever has piled up for a host as one frame, and again until it is acknowledged."""

    def __init__(self, scheduler: Scheduler, cluster: Cluster, links: ReliableChannel) -> None:
        super().__init__(scheduler)
        self._cluster, self._links = cluster, links
        self._sending: set[str] = set()
        self._due: dict[str, None] = {}
        self._timers: set[tuple[str, str]] = set()

    def on_start(self) -> None:
        self._links.courier = self
        for host, link in self._links.by_host.items():
            link.sent = link.base
            self.attend(host)

    def attend(self, host: str, *, acknowledge_only: bool = False) -> None:
        if acknowledge_only:
            self._once("acknowledge", host, _ACKNOWLEDGE_SECONDS, partial(self.attend, host))
        elif host not in self._due:
            self._due[host] = None
            self.tell(partial(self._send, host))

    def backlog(self) -> int:
        links = self._links.by_host.values()
        return sum(len(link.unacknowledged) for link in links if not link.suspended)

    def _send(self, host: str) -> None:
        del self._due[host]
        link = self._links.by_host[host]
        if host in self._sending or link.suspended:
            return
        items, size, skip = [], 0, link.sent - link.base
        for item in islice(link.unacknowledged, skip, skip + _FRAME_ITEMS):
            items.append(item)
            if (size := size + len(item)) > FRAME_BYTES:
                break
        if not items and link.acknowledged == link.heard:
            return
        head = to_json([self._links.host, link.base, link.sent, link.heard])
        frame = b"".join([head[:-1], b",[", b",".join(items), b"]]"])
        link.sent, link.acknowledged = link.sent + len(items), link.heard
        self._sending.add(host)
        send = partial(self._cluster.bus.send, host, frame)
        self.offload(self._cluster.couriers, send, partial(self._sent, host, size))

    def _sent(self, host: str, size: int, _: object, error: BaseException | None) -> None:
        self._sending.remove(host)
        self._expect_progress(host, _RESEND_SECONDS * (1 + size / FRAME_BYTES))
        self.attend(host)

    def _expect_progress(self, host: str, patience: float) -> None:
        link = self._links.by_host[host]

        def check(base: int) -> None:
            if link.base == base:
                link.sent = base
                self.attend(host)
            else:
                self._expect_progress(host, patience)

        if link.unacknowledged and not link.suspended:
            self._once("resend", host, patience, partial(check, link.base))

    def _once(self, purpose: str, host: str, delay: float, then: Callable[[], None]) -> None:
        def fire() -> None:
            self._timers.remove((purpose, host))
            then()

        if (purpose, host) not in self._timers:
            self._timers.add((purpose, host))
            self.after(delay, fire)
