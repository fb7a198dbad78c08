"""Which hosts there are, as far as this one knows, and which of them a session belongs on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from hashlib import blake2b
from math import inf
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from tenure import logs
from tenure.actors.wiring import Ports
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import SessionKey
from tenure.ports.cluster import Leases, Member
from tenure.supervision.actor import Actor

LOOK_SECONDS = 0.5


class Profile(NamedTuple):
    """What a host tells the others of itself."""

    name: str
    agents: list[str]
    spread: bool
    """Sessions are spread evenly over such hosts, not left where they were first sent."""
    draining: bool = False
    aliases: Sequence[str] = ()
    """Those of `agents` that another agent stands in for, unless some host has the real one."""


class Membership:
    def __init__(self, host: str, profile: Profile) -> None:
        self.host, self.profile = host, profile
        self.others: dict[str, Profile] = {}
        """The other hosts that are alive."""
        self.silent: dict[str, Profile] = {}
        self.version = 0
        self.lease_until = inf
        self.lapses = 0
        """Counts the times when others may have taken this host for gone."""
        self._members: list[Member] = []

    def update(self, members: list[Member]) -> bool:
        """Returns whether anything changed."""
        if (members := sorted(members)) == self._members:
            return False
        self._members = members
        self.others = _profiles(members, "alive", self.host)
        self.silent = _profiles(members, "silent", self.host)
        self.version += 1
        return True

    def place(self, key: SessionKey, agent: str | None) -> str | None:
        """The host that the session should move to, or None if this one will do."""
        mine = self.profile
        able_here = _able(mine, agent)
        if (able_here and not mine.spread and agent not in mine.aliases) or not self.others:
            return None
        able = {host: each for host, each in self.others.items() if _able(each, agent)}
        if able_here:
            able[self.host] = mine
        able = {host: each for host, each in able.items() if agent not in each.aliases} or able
        if self.host in able and not mine.spread:
            return None
        # Rendezvous hashing: a host that joins or leaves moves no more than its own share.
        best = max(able, key=lambda host: _weight(able[host].name, host, key), default=self.host)
        return None if best == self.host else best


def _able(profile: Profile, agent: str | None) -> bool:
    return not profile.draining and (agent in profile.agents if agent else bool(profile.agents))


def _weight(name: str, host: str, key: SessionKey) -> tuple[bytes, str]:
    """By name, so that a host that restarts gets its sessions back."""
    return blake2b(to_json([name, *key]), digest_size=8).digest(), host


class LeaseKeeper(Actor):
    """Renews this host's lease each third of its life, and keeps the roster current."""

    def __init__(
        self,
        ports: Ports,
        leases: Leases,
        ttl: float,
        roster: Membership,
        on_look: Callable[[bool], None],
        on_cut_off: Callable[[DependencyUnavailable], None],
    ) -> None:
        """`on_look` is told whether anything changed, and `on_cut_off` why the lease is out."""
        super().__init__(ports.scheduler)
        self._ports, self._leases, self._ttl = ports, leases, ttl
        self._roster, self._on_look, self._on_cut_off = roster, on_look, on_cut_off
        self._announced: Profile | None = None
        self._renew_at = -inf
        self._busy = self._again = self._interrupted = False
        self._round = 0

    def on_start(self) -> None:
        self.look()

    def on_receive(self, message: object) -> None:
        self.look()

    def look(self) -> None:
        self._again = self._busy
        if self._busy:
            return
        self._busy, now, profile = True, self.scheduler.monotonic(), self._roster.profile
        renew = now >= self._renew_at or profile != self._announced

        def work() -> list[Member]:
            if renew:
                self._leases.renew(self._roster.host, self._ttl, to_json(profile._asdict()))
            return self._leases.members()

        looked = partial(self._looked, now, profile if renew else None)
        self.offload(self._ports.writers, work, looked)

    def detail(self) -> dict[str, Any]:
        return {"name": self._roster.profile.name, "other_hosts": len(self._roster.others)}

    def _looked(
        self, began: float, renewed: Profile | None, members: list[Member], error: object
    ) -> None:
        roster, now = self._roster, self.scheduler.monotonic()
        self._busy, self._round = False, self._round + 1
        if error:
            self._interrupted, self._renew_at = True, -inf
            if now > roster.lease_until and isinstance(error, DependencyUnavailable):
                self._on_cut_off(error)
        else:
            listed = any(each.host == roster.host and each.status == "alive" for each in members)
            lapsed = self._interrupted or not listed or now > roster.lease_until
            if lapsed:
                logs.warning("lease.lapsed", host=roster.host)
                roster.lapses += 1  # Before the lease is extended, so that no one misses both.
            if renewed:
                roster.lease_until, self._announced = began + self._ttl, renewed
                self._renew_at = began + self._ttl / 3
            if not listed:
                self._renew_at = -inf
            self._interrupted = False
            self._on_look(roster.update(members) or lapsed)
        pause = 0 if self._again else min(LOOK_SECONDS, self._ttl / 6)
        self.after(pause, partial(self._look_if_still, self._round))

    def _look_if_still(self, round: int) -> None:
        if round == self._round and not self._busy:
            self.look()


def _profiles(members: list[Member], status: str, but: str) -> dict[str, Profile]:
    """Fields that a later version adds are passed over, so that a rolling deploy works."""
    return {
        member.host: Profile(**{k: v for k, v in from_json(member.info).items() if k in _FIELDS})
        for member in members
        if member.status == status and member.host != but
    }


_FIELDS = frozenset(Profile._fields)
