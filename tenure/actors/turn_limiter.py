"""Limits how many turns run at once, and quarantines those that may be crashing their host."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from math import ceil
from typing import Generic, NamedTuple, TypeVar

from tenure.kernel.events import SessionKey
from tenure.kernel.rules.turns import DEATHS_TO_QUARANTINE
from tenure.ports.runtime import Cancellable, Scheduler

T = TypeVar("T", bound=Hashable)

OVERTAKES_MAX = 10
"""After so many in a row have gone ahead of a tenant's longest waiter, that one is next."""

ROUND_SECONDS = 3.0
"""How long a round may last after two deaths. Each further death makes it four times as long."""
WAIT_MAX = 300.0

_GATHER_SECONDS = 0.2
"""Recovery loads sessions one by one, and a round should be chosen from all of them."""


class FairQueue(Generic[T]):
    """Serves tenants in rotation, and a tenant's items by priority and then by arrival."""

    def __init__(self) -> None:
        self._lines: OrderedDict[str, _Line[T]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def size(self, tenant: str | None = None) -> int:
        if tenant is None:
            return sum(len(line.priorities) for line in self._lines.values())
        return len(self._lines[tenant].priorities) if tenant in self._lines else 0

    def put(self, tenant: str, item: T, priority: int) -> None:
        """Adds an item, or changes the priority of one that is there."""
        if tenant not in self._lines:
            self._lines[tenant] = _Line()
        self._lines[tenant].put(item, priority)

    def discard(self, tenant: str, item: T) -> None:
        if (line := self._lines.get(tenant)) and item in line.priorities:
            line.remove(item)
            if not line.priorities:
                del self._lines[tenant]

    def pop(self) -> T:
        tenant, line = self._lines.popitem(last=False)
        item = line.pop()
        if line.priorities:
            self._lines[tenant] = line
        return item


class _Line(Generic[T]):
    """One tenant's part of a `FairQueue`."""

    def __init__(self) -> None:
        self.priorities: OrderedDict[T, int] = OrderedDict()
        """In order of arrival."""
        self._by_priority: dict[int, OrderedDict[T, None]] = {}
        self._overtakes = 0

    def put(self, item: T, priority: int) -> None:
        if self.priorities.get(item, priority) != priority:
            self._unrank(item)
        self.priorities[item] = priority
        self._by_priority.setdefault(priority, OrderedDict())[item] = None

    def remove(self, item: T) -> None:
        self._unrank(item)
        del self.priorities[item]

    def pop(self) -> T:
        item, highest = next(iter(self.priorities)), max(self._by_priority)
        if self.priorities[item] < highest and self._overtakes < OVERTAKES_MAX:
            item = next(iter(self._by_priority[highest]))
            self._overtakes += 1
        else:
            self._overtakes = 0
        self.remove(item)
        return item

    def _unrank(self, item: T) -> None:
        peers = self._by_priority[self.priorities[item]]
        del peers[item]
        if not peers:
            del self._by_priority[self.priorities[item]]


class TurnLimiter:
    """Hands out `size` slots, each the right to run one turn. It outlives the sessions' actors."""

    def __init__(self, size: int, scheduler: Scheduler, wake: Callable[[SessionKey], None]) -> None:
        self._size, self._wake = size, wake
        self._holders: set[SessionKey] = set()
        self._waiting: FairQueue[SessionKey] = FairQueue()
        self.quarantine = _Quarantine(scheduler, wake)
        self.closed = False

    @property
    def active(self) -> int:
        return len(self._holders)

    @property
    def contended(self) -> bool:
        return bool(self._waiting)

    @property
    def held_by_released(self) -> bool:
        """Released turns hold every slot, so the next round cannot be what crashes the host."""
        return sum(map(self.quarantine.is_released, self._holders)) >= self._size

    def backlog(self, tenant: str | None = None) -> int:
        return self._waiting.size(tenant)

    def take(self, key: SessionKey, deaths: int, priority: Callable[[], int] = lambda: 0) -> bool:
        """Asks for a slot. If the answer is no, the session is woken once it would be yes."""
        if self.closed:
            return False
        if deaths < DEATHS_TO_QUARANTINE:
            self.quarantine.leave(key)
        elif not self.quarantine.admits(key, deaths):
            return False
        if key in self._holders:
            return True
        if len(self._holders) < self._size:
            self._holders.add(key)
            return True
        self._waiting.put(key.tenant, key, priority())
        return False

    def give_back(self, key: SessionKey) -> None:
        """Frees the session's slot, or its place in the queue for one."""
        if key in self._holders:
            self._holders.remove(key)
            if self._waiting:
                self._grant()
        else:
            self._waiting.discard(key.tenant, key)
        self.quarantine.leave(key)

    def _grant(self) -> None:
        key = self._waiting.pop()
        self._holders.add(key)
        self._wake(key)


class _Waiter(NamedTuple):
    deaths: int
    deadline: float


class _Quarantine:
    """Finds the turn that takes its host down, by running those that crashed in rounds.

    That turn has been in every crash, so those with the most deaths go first: in halves after
    two deaths, and in quarters after more. The rest share the last round. A round is over once each
    of its turns has had a result. If it runs out of time first, its turns are *released*: they go
    on, with one death forgiven, since the next crash is more likely the next round's doing.
    """

    def __init__(self, scheduler: Scheduler, wake: Callable[[SessionKey], None]) -> None:
        self._scheduler, self._wake = scheduler, wake
        self._waiting: dict[SessionKey, _Waiter] = {}
        self._arrivals: Counter[int] = Counter()
        """By their deaths, how many have joined the line since it was last empty."""
        self._round: dict[SessionKey, None] = {}
        self._released: dict[SessionKey, bool] = {}
        """For each released turn, whether its session has yet to be told."""
        self._timer: Cancellable | None = None

    def admits(self, key: SessionKey, deaths: int) -> bool:
        """Whether the turn may run in this round. If not, its session is woken once it may."""
        if key in self._round:
            return True
        if key in self._released:
            self._released[key] = False  # It has not run in its round, so it has proved nothing.
            return True
        if key not in self._waiting:
            self._waiting[key] = _Waiter(deaths, self._scheduler.monotonic() + WAIT_MAX)
            self._arrivals[deaths] += 1
            self._timer = self._timer or self._scheduler.later(_GATHER_SECONDS, self._next_round)
        return False

    def is_alone(self, key: SessionKey) -> bool:
        return key in self._round and len(self._round) == 1 and not self._released

    def is_released(self, key: SessionKey) -> bool:
        return key in self._released

    def take_release(self, key: SessionKey) -> bool:
        """Whether the session has been released since it last asked."""
        if untold := self._released.get(key, False):
            self._released[key] = False
        return untold

    def leave(self, key: SessionKey) -> None:
        self._waiting.pop(key, None)
        self._released.pop(key, None)
        if key in self._round:
            del self._round[key]
            if self._timer and not self._round:
                self._timer.cancel()
                self._timer = self._scheduler.later(0, self._next_round)

    def _next_round(self) -> None:
        self._timer = None
        if not self._waiting:
            return self._arrivals.clear()
        overdue = self._round
        self._released |= dict.fromkeys(overdue, True)
        first, *later = self._groups()
        self._round = dict.fromkeys(first)
        for key in first:
            del self._waiting[key]
        seconds = ROUND_SECONDS * 4 ** (max(self._arrivals) - DEATHS_TO_QUARANTINE)
        if later:
            left = next(iter(self._waiting.values())).deadline - self._scheduler.monotonic()
            seconds = min(seconds, max(0.0, left) / len(later))
        else:
            self._arrivals.clear()
        self._timer = self._scheduler.later(min(seconds, WAIT_MAX), self._next_round)
        for key in [*overdue, *first]:
            self._wake(key)
        return None

    def _groups(self) -> list[list[SessionKey]]:
        most = max(self._arrivals)
        size = ceil(self._arrivals[most] / (2 if most == DEATHS_TO_QUARANTINE else 4))
        most_deaths = [key for key, waiter in self._waiting.items() if waiter.deaths == most]
        rest = [key for key, waiter in self._waiting.items() if waiter.deaths < most]
        groups = [most_deaths[at : at + size] for at in range(0, len(most_deaths), size)]
        return [*groups, rest] if rest else groups
