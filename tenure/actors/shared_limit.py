"""One limit of the setting `limits`, which all the hosts on a store keep together.

Each host keeps the tickets of its own calls. The host with the lowest id is the *coordinator*: it
has every host's tickets in one queue, and grants them. Nothing is stored. A host that takes over as
coordinator grants nothing until every live host has reported its tickets, and it forgets those of
a host whose lease has ended. A host that is alone is its own coordinator.

| Message | From, to | Meaning |
|---|---|---|
| `report` | a host, the coordinator | All its tickets, in place of what it has said before. |
| `ask`, `end` | a host, the coordinator | A ticket waits, with this priority; it is over. |
| `start`, `hold` | a host, every host | A call has begun; a provider has asked for a wait. |
| `grant` | the coordinator, a host | The ticket may start, unless the host has reported since. |
| `poll` | the coordinator, a host | Its report is missing. |
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from math import ceil, inf
from typing import Literal, Protocol, TypeAlias

from msgspec import Struct

from tenure.actors.turn_limiter import FairQueue
from tenure.kernel.events import Json, SessionKey
from tenure.ports.runtime import Cancellable

MINUTE = 60.0

Quota: TypeAlias = Mapping[str, int]
"""A limit's `concurrency`, its `per_minute`, or both."""
_Place: TypeAlias = tuple[str, int]
"""A host, and the id of one of its tickets."""


class Ticket(Struct, eq=False):
    """One call's place in a limit's queue, and then its share of the limit."""

    id: int
    limit: str
    key: SessionKey
    priority: int
    since: float
    nested: bool
    """It runs on the share of the call around it, and so counts only toward `per_minute`."""
    status: Literal["waiting", "granted", "started"] = "waiting"


class _Host(Protocol):
    """What a limit needs from the host that it is on."""

    host: str

    def now(self) -> float: ...
    def later(self, delay: float, then: Callable[[], None]) -> Cancellable: ...
    def has_lease(self) -> bool: ...
    def send(self, host: str, message: list[Json]) -> None: ...
    def granted(self, ticket: Ticket) -> None: ...


def strictest(quotas: Iterable[Quota]) -> dict[str, int]:
    """Hosts may be set differently, as they are during a deploy."""
    found: dict[str, int] = {}
    for quota in quotas:
        found |= {name: min(most, found.get(name, most)) for name, most in quota.items()}
    return found


class SharedLimit:
    """This host's part in one limit. It is used on the scheduler, and outlives every actor."""

    def __init__(self, name: str, host: _Host) -> None:
        self.name, self._host = name, host
        self.tickets: dict[int, Ticket] = {}
        self._members: Mapping[str, Quota] = {}
        self._quota: Quota = {}
        self._coordinator = ""
        self._reports = 0
        self._starts: deque[float] = deque()
        """When each call of the last minute began, on any host."""
        self._held_until = -inf
        self._queue: _Queue | None = None
        """Only the coordinator has one."""
        self._timer: Cancellable | None = None
        self._timer_at = inf

    # ---- This host's tickets ----

    def ask(self, ticket: Ticket) -> None:
        """Lines a ticket up, or gives one that is waiting its new priority."""
        self.tickets[ticket.id] = ticket
        asked = ["ask", ticket.id, ticket.key.tenant, ticket.priority, ticket.nested]
        self._tell([self._coordinator], asked)

    def start(self, ticket: Ticket) -> None:
        ticket.status = "started"
        if "per_minute" in self._quota:
            self._tell(self._members, ["start", ticket.id])

    def end(self, ticket: Ticket) -> None:
        del self.tickets[ticket.id]
        self._tell([self._coordinator], ["end", ticket.id])

    def hold(self, seconds: float) -> None:
        self._tell(self._members, ["hold", seconds])

    def held_for(self) -> float:
        return max(0.0, self._held_until - self._host.now())

    def recent_starts(self) -> deque[float]:
        starts, horizon = self._starts, self._host.now() - MINUTE
        while starts and starts[0] <= horizon:
            starts.popleft()
        return starts

    # ---- The other hosts ----

    def review(self, members: Mapping[str, Quota], *, lapsed: bool = False) -> None:
        """Takes the live hosts that have this limit. This one has `lapsed` if it seemed gone."""
        departed = sorted(self._members.keys() - members.keys())
        self._members, self._quota = members, strictest(members.values())
        if lapsed or min(members) != self._coordinator:
            self._coordinator = min(members)
            self._queue = _Queue() if self._coordinator == self._host.host else None
            self._report()
        if queue := self._queue:
            # A host that has gone may have begun the calls that it was granted.
            for host in departed:
                self._count_starts(queue.forget(host))
            self._tell([host for host in members if host not in queue.reports], ["poll"])
            self.grant()

    def resync(self, host: str) -> None:
        """Messages to or from the host may have been lost."""
        if self._queue:
            self._queue.forget(host)
        elif host == self._coordinator:
            self._report()

    def receive(self, host: str, message: list[Json]) -> None:
        queue = self._queue if self._queue and host in self._queue.reports else None
        match message:
            case ["grant", report, id]:
                current = host == self._coordinator and report == self._reports
                if current and self._host.has_lease() and (ticket := self.tickets.get(id)):
                    ticket.status = "granted"
                    self._host.granted(ticket)
                return
            case ["poll"] if host == self._coordinator:
                self._report()
            case ["report", number, tickets, ages, held_for]:
                if self._queue and host in self._members:
                    self._queue.replace(host, number, tickets)
                    self._learn(ages, held_for)
            case ["ask", id, tenant, priority, nested] if queue:
                queue.ask((host, id), tenant, priority, nested)
            case ["start", id]:
                self._count_starts(1)
                if queue:
                    queue.unstarted.discard((host, id))
            case ["end", id] if queue:
                queue.end((host, id))
            case ["hold", seconds]:
                self._held_until = max(self._held_until, self._host.now() + seconds)
        self.grant()

    def _tell(self, hosts: Iterable[str], message: list[Json]) -> None:
        for host in hosts:
            if host == self._host.host:
                self.receive(host, message)
            elif host:
                self._host.send(host, ["limit", self.name, *message])

    def _report(self) -> None:
        """Ages are rounded to the safe side, in tenths of a second, so that a report is small."""
        self._reports += 1
        now = self._host.now()
        tickets = [
            [each.id, each.key.tenant, each.priority, each.nested, each.status]
            for each in self.tickets.values()
        ]
        ages = Counter(-ceil((start - now) * 10) for start in self.recent_starts())
        report = ["report", self._reports, tickets, list(ages.items()), self.held_for()]
        self._tell([self._coordinator], report)

    def _learn(self, ages: list[tuple[int, int]], held_for: float) -> None:
        """Every host counts all starts, but one that has joined of late knows fewer."""
        now = self._host.now()
        self._held_until = max(self._held_until, now + held_for)
        if sum(count for _, count in ages) > len(self.recent_starts()):
            self._starts = deque(now - age / 10 for age, count in ages for _ in range(count))

    def _count_starts(self, count: int) -> None:
        if "per_minute" in self._quota:
            self.recent_starts().extend([self._host.now()] * count)

    # ---- As the coordinator ----

    def grant(self) -> None:
        """Grants all the tickets that the limit has room for."""
        queue = self._queue
        if not (queue and self._members.keys() <= queue.reports.keys() and self._host.has_lease()):
            return None
        while queue.has_next(self._quota.get("concurrency", inf)):
            if (opens_at := self._opens_at(len(queue.unstarted))) > self._host.now():
                return self._grant_at(opens_at)
            host, id = queue.take_next()
            self._tell([host], ["grant", queue.reports[host], id])
        return None

    def _opens_at(self, unstarted: int) -> float:
        """When one more call may be granted. A call counts from its grant until a minute after its
        start, so that calls which wait for a slot in between cannot start in a bunch."""
        if (most := self._quota.get("per_minute")) is None:
            return self._held_until
        starts = self.recent_starts()
        excess = len(starts) + unstarted - most
        if excess < 0:
            return self._held_until
        return max(self._held_until, starts[excess] + MINUTE) if excess < len(starts) else inf

    def _grant_at(self, time: float) -> None:
        def due() -> None:
            self._timer, self._timer_at = None, inf
            self.grant()

        if time < self._timer_at:
            if self._timer:
                self._timer.cancel()
            delay = max(time - self._host.now(), 0.001)
            self._timer, self._timer_at = self._host.later(delay, due), time

    def time_skipped(self) -> None:
        self._timer_at = inf
        self.grant()


class _Queue:
    """Every host's tickets, as the coordinator knows them."""

    def __init__(self) -> None:
        self.reports: dict[str, int] = {}
        """The number of each host's latest report, for the hosts that have made one."""
        self.unstarted: set[_Place] = set()
        self._tenants: dict[_Place, str] = {}
        self._waiting: FairQueue[_Place] = FairQueue()
        self._nested: dict[_Place, None] = {}
        """These wait only for `per_minute`. They go first, as the calls around them hold shares."""
        self._holding: set[_Place] = set()

    def ask(self, place: _Place, tenant: str, priority: int, nested: bool) -> None:
        if place in self._holding:
            return  # Its new priority has crossed its grant.
        self._tenants[place] = tenant
        if nested:
            self._nested[place] = None
        else:
            self._waiting.put(tenant, place, priority)

    def end(self, place: _Place) -> None:
        self._waiting.discard(self._tenants.pop(place, ""), place)
        self._nested.pop(place, None)
        self._holding.discard(place)
        self.unstarted.discard(place)

    def has_next(self, concurrency: float) -> bool:
        return bool(self._nested or (self._waiting and len(self._holding) < concurrency))

    def take_next(self) -> _Place:
        if self._nested:
            del self._nested[place := next(iter(self._nested))]
        else:
            self._holding.add(place := self._waiting.pop())
        self.unstarted.add(place)
        return place

    def forget(self, host: str) -> int:
        """Drops a host's tickets, and returns how many were granted and not seen to start."""
        unstarted = len(self.unstarted)
        self.reports.pop(host, None)
        for place in [place for place in self._tenants if place[0] == host]:
            self.end(place)
        return unstarted - len(self.unstarted)

    def replace(self, host: str, report: int, tickets: list[list[Json]]) -> None:
        self.forget(host)
        self.reports[host] = report
        for id, tenant, priority, nested, status in tickets:
            if status == "waiting":
                self.ask((host, id), tenant, priority, nested)
                continue
            self._tenants[host, id] = tenant
            if not nested:
                self._holding.add((host, id))
            if status == "granted":
                self.unstarted.add((host, id))
