"""One limit of the setting `limits`, which all the hosts on a store keep together.

Each host keeps the tickets of its own calls. The host with the lowest id is the *coordinator*: it
has every host's tickets in one queue, and grants them. A host that takes over as coordinator grants
nothing until every live host has reported its tickets, and it forgets those of a host whose lease
has ended. A host that is alone is its own coordinator. Only the notes of `rate_notes` are stored.

| Message | From, to | Meaning |
|---|---|---|
| `report` | a host, the coordinator | All its tickets, in place of what it has said before. |
| `ask`, `end` | a host, the coordinator | A ticket waits, with this priority; it is over. |
| `lend` | a host, the coordinator | A ticket's call waits for this sub-agent. |
| `start`, `hold` | a host, every host | A call has begun; a provider has asked for a wait. |
| `grant` | the coordinator, a host | The ticket may start, unless the host has reported since. |
| `poll` | the coordinator, a host | Its report is missing. |
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import zip_longest
from math import ceil, inf
from typing import Literal, Protocol, TypeAlias

from msgspec import Struct, field

from tenure.actors.rate_notes import MINUTE, Allowance, RateNotes
from tenure.actors.turn_limiter import FairQueue
from tenure.kernel.events import Json, SessionKey
from tenure.kernel.rules.children import parent_by_id
from tenure.ports.runtime import Cancellable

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
    borrowed: bool = False
    """It was granted the share of the call that waits for its sub-agent."""
    children: list[str] = field(default_factory=list)
    """The sub-agents that were started inside its call, which may borrow its share."""


class _Host(Protocol):
    """What a limit needs from the host that it is on."""

    host: str
    notes: RateNotes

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
        self._allowance = self._new_allowance()
        self._timer: Cancellable | None = None
        self._timer_at = inf

    # ---- This host's tickets ----

    def ask(self, ticket: Ticket) -> None:
        """Lines a ticket up, or gives one that is waiting its new priority."""
        self.tickets[ticket.id] = ticket
        asked = ["ask", ticket.id, ticket.key, ticket.priority, ticket.nested]
        self._tell([self._coordinator], asked)

    def start(self, ticket: Ticket) -> None:
        ticket.status = "started"
        if "per_minute" in self._quota:
            self._tell(self._members, ["start", ticket.id])

    def lend(self, ticket: Ticket, child: str) -> None:
        ticket.children.append(child)
        self._tell([self._coordinator], ["lend", ticket.id, child])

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
            self._allowance = self._new_allowance()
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
            case ["grant", report, id, borrowed]:
                current = host == self._coordinator and report == self._reports
                if current and self._host.has_lease() and (ticket := self.tickets.get(id)):
                    ticket.status, ticket.borrowed = "granted", borrowed
                    self._host.granted(ticket)
                return
            case ["poll"] if host == self._coordinator:
                self._report()
            case ["report", number, tickets, ages, held_for]:
                if self._queue and host in self._members:
                    self._queue.replace(host, number, tickets)
                    self._learn(ages, held_for)
            case ["ask", id, key, priority, nested] if queue:
                queue.ask((host, id), SessionKey(*key), priority, nested)
            case ["lend", id, child] if queue:
                queue.lend((host, id), child)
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
            [each.id, each.key, each.priority, each.nested, each.status, each.children]
            for each in self.tickets.values()
        ]
        ages = Counter(-ceil((start - now) * 10) for start in self.recent_starts())
        report = ["report", self._reports, tickets, list(ages.items()), self.held_for()]
        self._tell([self._coordinator], report)

    def _learn(self, ages: list[tuple[int, int]], held_for: float) -> None:
        """Every host counts all starts, but one that has joined of late knows fewer."""
        now = self._host.now()
        self._held_until = max(self._held_until, now + held_for)
        self._learn_starts([age / 10 for age, count in ages for _ in range(count)])

    def _learn_starts(self, ages: list[float]) -> None:
        """Takes in another count of the same calls. Of two times for a call, the later holds."""
        now = self._host.now()
        pairs = zip_longest(
            reversed(self._starts), (now - age for age in sorted(ages)), fillvalue=-inf
        )
        self._starts = deque(sorted(map(max, pairs)))

    def _count_starts(self, count: int) -> None:
        if "per_minute" in self._quota:
            self.recent_starts().extend([self._host.now()] * count)

    # ---- As the coordinator ----

    def grant(self) -> None:
        """Grants all the tickets that the limit has room for."""
        queue = self._queue
        if not (queue and self._members.keys() <= queue.reports.keys() and self._host.has_lease()):
            return None
        concurrency, per_minute = self._quota.get("concurrency", inf), self._quota.get("per_minute")
        allowance = self._allowance
        if per_minute and queue.unstarted:  # They may wait for a slot for longer than a note lasts.
            if self._host.now() >= allowance.until:
                return allowance.renew(self.recent_starts(), len(queue.unstarted), per_minute)
            self._grant_at(allowance.until)
        while queue.has_next(concurrency):
            if (opens_at := self._opens_at(len(queue.unstarted))) > self._host.now():
                return self._grant_at(opens_at)
            if per_minute:
                if not allowance.is_open:
                    return allowance.renew(self.recent_starts(), len(queue.unstarted), per_minute)
                allowance.left -= 1
                self._grant_at(allowance.until)
            host, id = place = queue.take_next(concurrency)
            self._tell([host], ["grant", queue.reports[host], id, place in queue.lenders])
        return None

    def _new_allowance(self) -> Allowance:
        host = self._host
        return Allowance(self.name, host.notes, host.now, self._learn_starts, self.grant)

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
    """Every host's tickets, as the coordinator knows them.

    A sub-agent would wait for good for the share of the call that waits for it. So it borrows that
    share: its ticket takes the lender's place among the holders, and gives it back at its end.
    """

    def __init__(self) -> None:
        self.reports: dict[str, int] = {}
        """The number of each host's latest report, for the hosts that have made one."""
        self.unstarted: set[_Place] = set()
        self._sessions: dict[_Place, SessionKey] = {}
        self._waiting: FairQueue[_Place] = FairQueue()
        self._nested: dict[_Place, None] = {}
        """These wait only for `per_minute`. They go first, as the calls around them hold shares."""
        self._holding: set[_Place] = set()
        self._below: dict[SessionKey, dict[_Place, None]] = {}
        """For a sub-agent, the waiting tickets of it and of its own sub-agents."""
        self._children: dict[_Place, set[SessionKey]] = {}
        """For a ticket, the sub-agents that it lends to."""
        self.lenders: dict[_Place, list[_Place]] = {}
        """For a borrower, the tickets that its share has come through, the nearest last."""

    def ask(self, place: _Place, key: SessionKey, priority: int, nested: bool) -> None:
        if place in self._holding:
            return  # Its new priority has crossed its grant.
        self._sessions[place] = key
        if nested:
            self._nested[place] = None
            return
        self._waiting.put(key.tenant, place, priority)
        for each in _sub_agents_down_to(key):
            self._below.setdefault(each, {})[place] = None

    def lend(self, place: _Place, child: str) -> None:
        if key := self._sessions.get(place):
            self._children.setdefault(place, set()).add(key._replace(id=child))

    def end(self, place: _Place) -> None:
        if place not in self._sessions:
            return
        self._stop_waiting(place)
        del self._sessions[place]
        self._nested.pop(place, None)
        self._children.pop(place, None)
        self._holding.discard(place)
        self.unstarted.discard(place)
        if lenders := [each for each in self.lenders.pop(place, ()) if each in self._children]:
            self._hold(lenders.pop(), lenders)

    def has_next(self, concurrency: float) -> bool:
        has_room = self._waiting and len(self._holding) < concurrency
        return bool(self._nested or has_room or self._next_loan(concurrency))

    def take_next(self, concurrency: float) -> _Place:
        if self._nested:
            del self._nested[place := next(iter(self._nested))]
        elif loan := self._next_loan(concurrency):
            lender, place = loan
            self._stop_waiting(place)
            self._holding.remove(lender)
            self._hold(place, [*self.lenders.pop(lender, ()), lender])
        else:
            self._holding.add(place := self._waiting.pop())
            self._stop_waiting(place)
        self.unstarted.add(place)
        return place

    def forget(self, host: str) -> int:
        """Drops a host's tickets, and returns how many were granted and not seen to start."""
        unstarted = len(self.unstarted)
        self.reports.pop(host, None)
        for place in [place for place in self._sessions if place[0] == host]:
            self.end(place)
        return unstarted - len(self.unstarted)

    def replace(self, host: str, report: int, tickets: list[list[Json]]) -> None:
        self.forget(host)
        self.reports[host] = report
        for id, key, priority, nested, status, children in tickets:
            if status == "waiting":
                self.ask((host, id), SessionKey(*key), priority, nested)
                continue
            self._sessions[host, id] = SessionKey(*key)
            if not nested:
                self._holding.add((host, id))
            if status == "granted":
                self.unstarted.add((host, id))
            for child in children:
                self.lend((host, id), child)

    def _next_loan(self, concurrency: float) -> tuple[_Place, _Place] | None:
        """A lender and a ticket that waits below it, unless too many calls are at work already.

        That can be so after a report, which does not say who has borrowed.
        """
        if self._below and len(self._holding - self._children.keys()) < concurrency:
            for lender, children in self._children.items():
                if lender in self._holding and (waiting := children & self._below.keys()):
                    return lender, next(iter(self._below[min(waiting)]))
        return None

    def _hold(self, place: _Place, lenders: list[_Place]) -> None:
        self._holding.add(place)
        if lenders:
            self.lenders[place] = lenders

    def _stop_waiting(self, place: _Place) -> None:
        key = self._sessions[place]
        self._waiting.discard(key.tenant, place)
        for each in _sub_agents_down_to(key):
            self._below.get(each, {}).pop(place, None)
            if not self._below.get(each):
                self._below.pop(each, None)


def _sub_agents_down_to(key: SessionKey) -> Iterator[SessionKey]:
    """The session if it is a sub-agent, and the sub-agents above it."""
    while parent := parent_by_id(key.id):
        yield key
        key = key._replace(id=parent)
