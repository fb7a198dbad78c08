"""The shares of limits that this host's sessions hold or wait for.

A share belongs to an attempt, and comes back when that is fenced. The share of an effect that has
begun belongs to its run instead, which may outlive the attempt, and so may a step's thread. A turn
that is parked keeps its places in the queues, and its replay takes them over.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from heapq import nsmallest
from itertools import count
from typing import Protocol

from tenure.actors.rate_notes import RateNotes
from tenure.actors.shared_limit import Quota, SharedLimit, Ticket
from tenure.kernel.events import Json, Payload, SessionKey
from tenure.kernel.results import WAITERS_LISTED
from tenure.ports.runtime import Cancellable, Done, Scheduler
from tenure.turn.port import AttemptId, UseLimit


class _Membership(Protocol):
    lapses: int
    lease_until: float

    def sharing(self, limit: str) -> dict[str, Quota]: ...


class _Peers(Protocol):
    @property
    def membership(self) -> _Membership: ...
    def send(self, host: str, message: Json) -> None: ...


@dataclass
class _Session:
    """The tickets of one session."""

    standing: tuple[int, int, bool]
    claimed: dict[tuple[AttemptId, int], Ticket] = field(default_factory=dict)
    """By the attempt that has asked for each, and its number there."""
    runs: dict[tuple[AttemptId, int], str] = field(default_factory=dict)
    """Those that may outlive their attempt, each with its effect's run, or "" for a thread."""
    kept: dict[Ticket, None] = field(default_factory=dict)
    """Those of a parked turn."""


class Shares:
    """Gives attempts their shares. It is used on the scheduler, and outlives every actor."""

    def __init__(
        self,
        quotas: Mapping[str, Quota],
        host: str,
        scheduler: Scheduler,
        notes: RateNotes,
        peers: _Peers | None,
        standing: Callable[[SessionKey], tuple[int, int, bool]],
        wake: Callable[[SessionKey], None],
    ) -> None:
        """`standing` gives a session's attempt in memory, its priority, and whether a replay is
        due that could take over tickets."""
        self.host, self._quotas, self._scheduler, self._peers = host, quotas, scheduler, peers
        self.notes, self._standing, self._wake = notes, standing, wake
        self._limits = {name: SharedLimit(name, self) for name in quotas}
        self._sessions: dict[SessionKey, _Session] = {}
        self._replies: dict[Ticket, Done] = {}
        self._waiting: dict[str, Counter[SessionKey]] = {}
        """For each tenant, how many tickets of each session are waiting."""
        self._ids, self._lapses, self._skipped = count(), 0, 0.0
        if peers is None:
            for name, limit in self._limits.items():
                limit.review({host: quotas[name]})

    # ---- For attempts ----

    def use(self, sender: AttemptId, message: UseLimit, reply: Done) -> None:
        limit, claim = self._limits.get(message.limit), (sender, message.share)
        if limit is None:
            return reply(list(self._limits), None)
        if message.verb == "take":
            if outer := self._out_of_order(message):
                return reply(outer, None)
            return self._take(sender, message, reply)
        if message.verb == "hold":
            return limit.hold(message.hold)
        session = self._sessions.get(sender.key)
        if session is None or claim not in session.claimed:
            return None
        if message.verb == "return":
            return self._release(session, claim)
        if message.verb == "lend":
            return limit.lend(session.claimed[claim], message.child)
        if message.verb == "keep":
            session.runs[claim] = message.run
            return None
        if message.run:
            session.runs[claim] = message.run
        return limit.start(session.claimed[claim])

    def run_ended(self, key: SessionKey, run: str) -> None:
        if session := self._sessions.get(key):
            for claim in [claim for claim, each in session.runs.items() if each == run]:
                self._count_as_started(session.claimed[claim])
                self._release(session, claim)

    def _count_as_started(self, ticket: Ticket) -> None:
        """A call may have begun just as its attempt was lost, with no word of it."""
        if ticket.status == "granted":
            self._limits[ticket.limit].start(ticket)

    def _out_of_order(self, message: UseLimit) -> str | None:
        """A limit around the call that the setting lists after the call's own.

        Calls that all nest in one order cannot wait for each other's shares, on any host.
        """
        if not message.around:
            return None
        order = [name for name, quota in self._quotas.items() if "concurrency" in quota]
        later = order[order.index(message.limit) + 1 :] if message.limit in order else []
        return next((name for name in message.around if name in later), None)

    def _take(self, sender: AttemptId, message: UseLimit, reply: Done) -> None:
        key, name = sender.key, message.limit
        attempt, priority, _ = standing = self._standing(key)
        if attempt != sender.attempt:
            return reply(None, None)
        session = self._sessions.setdefault(key, _Session(standing))
        kept = (each for each in session.kept if each.limit == name and not message.nested)
        if ticket := next(kept, None):
            del session.kept[ticket]
        else:
            ticket = Ticket(next(self._ids), name, key, priority, self.now(), message.nested)
        session.claimed[sender, message.share] = ticket
        if ticket.status == "granted":
            return reply(True, None)
        self._replies[ticket] = reply
        if ticket.id not in self._limits[name].tickets:
            self._waiting.setdefault(key.tenant, Counter())[key] += 1
            self._limits[name].ask(ticket)
        return None

    def _release(self, session: _Session, claim: tuple[AttemptId, int]) -> None:
        session.runs.pop(claim, None)
        self._end(session.claimed.pop(claim))
        if not (session.claimed or session.kept):
            del self._sessions[claim[0].key]

    def _end(self, ticket: Ticket) -> None:
        if ticket.status == "waiting":
            self._stop_waiting(ticket.key)
        if reply := self._replies.pop(ticket, None):
            reply(None, None)
        self._limits[ticket.limit].end(ticket)

    def _stop_waiting(self, key: SessionKey) -> None:
        waiting = self._waiting[key.tenant]
        waiting[key] -= 1
        if not waiting[key]:
            del waiting[key]
        if not waiting:
            del self._waiting[key.tenant]

    # ---- For sessions ----

    def review(self, key: SessionKey, *, in_line: bool) -> None:
        """Brings the session's tickets up to date with its turn.

        A turn that is `in_line` is suspended for a limit, and so has not used what it was granted.
        """
        session = self._sessions.get(key)
        if session is None:
            return
        attempt, priority, keeps = standing = self._standing(key)
        if standing == session.standing:
            return
        session.standing, over = standing, []
        for claim, ticket in list(session.claimed.items()):
            if claim[0].attempt != attempt and claim not in session.runs:
                del session.claimed[claim]
                if not in_line:
                    self._count_as_started(ticket)
                if ticket.status == "started" or ticket.nested:
                    over.append(ticket)
                else:
                    session.kept[ticket] = None
                    if reply := self._replies.pop(ticket, None):
                        reply(None, None)
        if not keeps:
            over, session.kept = [*session.kept, *over], {}
        # Those that wait go first, or each would be granted the share of the one before it.
        for ticket in sorted(over, key=lambda ticket: ticket.status != "waiting"):
            self._end(ticket)
        for ticket in (*session.kept, *session.claimed.values()):
            if ticket.status == "waiting" and ticket.priority != priority and not ticket.nested:
                ticket.priority = priority
                self._limits[ticket.limit].ask(ticket)
        if not (session.claimed or session.kept):
            del self._sessions[key]

    def has_grant(self, key: SessionKey) -> bool:
        """Whether the session has a share that it has not begun to use."""
        session = self._sessions.get(key)
        tickets = (*session.kept, *session.claimed.values()) if session else ()
        return any(ticket.status == "granted" for ticket in tickets)

    def will_wake(self, key: SessionKey) -> bool:
        """Whether a parked turn is in a queue, and has nothing to do until it is granted."""
        return key in self._waiting.get(key.tenant, ()) and not self.has_grant(key)

    def backlog(self, tenant: str) -> int:
        return len(self._waiting.get(tenant, ()))

    # ---- For the limits ----

    def now(self) -> float:
        return self._scheduler.monotonic() + self._skipped

    def later(self, delay: float, then: Callable[[], None]) -> Cancellable:
        return self._scheduler.later(delay, then)

    def has_lease(self) -> bool:
        membership = self._peers and self._peers.membership
        return not membership or (
            membership.lapses == self._lapses
            and self._scheduler.monotonic() <= membership.lease_until
        )

    def send(self, host: str, message: list[Json]) -> None:
        assert self._peers
        self._peers.send(host, message)

    def granted(self, ticket: Ticket) -> None:
        self._stop_waiting(ticket.key)
        if reply := self._replies.pop(ticket, None):
            reply(True, None)
        else:
            self._wake(ticket.key)

    # ---- For the cluster ----

    def review_hosts(self) -> None:
        assert self._peers
        membership = self._peers.membership
        lapsed, self._lapses = self._lapses != membership.lapses, membership.lapses
        for name, limit in self._limits.items():
            limit.review(membership.sharing(name), lapsed=lapsed)

    def resync(self, host: str) -> None:
        for limit in self._limits.values():
            limit.resync(host)

    def receive(self, host: str, name: str, message: list[Json]) -> None:
        if limit := self._limits.get(name):
            limit.receive(host, message)

    # ---- For operators and tests ----

    def describe(self) -> dict[str, Payload]:
        """This host's part in each limit. `tenure.api.limits` adds up those of all hosts."""
        return {name: self._describe(limit) for name, limit in self._limits.items()}

    def _describe(self, limit: SharedLimit) -> Payload:
        now, tickets = self.now(), limit.tickets.values()
        waiting = [ticket for ticket in tickets if ticket.status == "waiting"]
        granted = [ticket for ticket in tickets if ticket.status != "waiting"]
        longest = nsmallest(WAITERS_LISTED, waiting, key=lambda ticket: ticket.since)
        return {
            "quota": dict(self._quotas[limit.name]),
            "in_use": sum(not (each.nested or each.borrowed) for each in granted),
            "waiting": len(waiting),
            "last_minute": len(limit.recent_starts()),
            "held_for": limit.held_for(),
            "waiters": [[*each.key, each.priority, now - each.since] for each in longest],
        }

    def skip(self, seconds: float) -> None:
        """Moves the limits' clock on, for a test."""
        self._skipped += seconds
        for limit in self._limits.values():
            limit.time_skipped()
