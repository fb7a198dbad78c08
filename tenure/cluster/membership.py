"""Which hosts there are, as far as this one knows, and which of them a session belongs on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from hashlib import blake2b
from math import inf
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from tenure import logs
from tenure.actors.wiring import Notice
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import SessionKey
from tenure.kernel.model import TurnRecord
from tenure.kernel.rules import versions
from tenure.ports.cluster import Leases, Member
from tenure.ports.runtime import Executor, Scheduler
from tenure.supervision.actor import Actor
from tenure.supervision.address import Address

LOOK_SECONDS = 0.5


class HostProfile(NamedTuple):
    """What a host tells the others of itself."""

    name: str
    agents: list[str]
    spread: bool
    """Sessions are spread evenly over such hosts, not left where they were first sent."""
    draining: bool = False
    aliases: Sequence[str] = ()
    """Those of `agents` that another agent stands in for, unless some host has the real one."""
    app_versions: Mapping[str, float] = {}
    """The versions of the app that it can run, each with the time since when."""
    limits: Mapping[str, Mapping[str, int]] | None = None
    """The shared limits that its agents keep to."""
    notifies: bool = False
    """It has the setting `notify_url`."""


class Membership:
    """This host's view of the hosts and of its own lease. It outlives the `LeaseKeeper`."""

    def __init__(self, host: str, profile: HostProfile, lease_ttl: float) -> None:
        self.host, self.profile, self.lease_ttl = host, profile, lease_ttl
        self.others: dict[str, HostProfile] = {}
        """The other hosts that are alive."""
        self.silent: dict[str, HostProfile] = {}
        """Those whose lease has run out, and that may still be running."""
        self.version = 0
        """Rises with each change that could move a session."""
        self.lease_until = inf
        self.lapses = 0
        """Counts the times when others may have taken this host for gone."""
        self._members: list[Member] = []

    def update(self, members: list[Member]) -> None:
        if (members := sorted(members)) == self._members:
            return
        self._members = members
        self.others = _profiles(members, "alive", self.host)
        self.silent = _profiles(members, "silent", self.host)
        self.version += 1

    def drain(self) -> None:
        """From now on sessions move away, each as soon as it is safe, and none moves here."""
        self.profile = self.profile._replace(draining=True)
        self.version += 1

    def set_app_versions(self, names: Sequence[str], now: float) -> None:
        known = self.profile.app_versions
        since = {each: known.get(each, now) for each in names}
        self.profile = self.profile._replace(app_versions=since)
        self.version += 1

    def describe(self, **facts: Any) -> None:
        """Changes what this host tells the others of itself."""
        self.profile = self.profile._replace(**facts)
        self.version += 1

    def name_of(self, host: str) -> str:
        profile = self.others.get(host) or self.silent.get(host)
        return profile.name if profile else host

    def sharing(self, limit: str) -> dict[str, Mapping[str, int]]:
        """The live hosts that have a shared limit, each with the numbers that it is set to."""
        hosts = self.others | {self.host: self.profile}
        quotas = {host: (profile.limits or {}).get(limit) for host, profile in hosts.items()}
        return {host: quota for host, quota in quotas.items() if quota}

    def place(
        self, key: SessionKey, agent: str | None, turn: TurnRecord | None = None
    ) -> str | None:
        """The host that the session should move to, or None if this one will do.

        An unfinished `turn` goes where its own version of the app is, or else the newest.
        """
        mine = self.profile
        able_here = _able(mine, agent)
        stays = able_here and not mine.spread and agent not in mine.aliases
        if (stays and not turn) or not self.others:
            return None
        able = {host: each for host, each in self.others.items() if _able(each, agent)}
        if able_here:
            able[self.host] = mine
        able = {host: each for host, each in able.items() if agent not in each.aliases} or able
        if turn and (version := versions.choose(turn, _newest_first(able.values()))):
            able = {host: each for host, each in able.items() if version in each.app_versions}
        if self.host in able and not mine.spread:
            return None
        # Rendezvous hashing: a host that joins or leaves moves no more than its own share.
        best = max(able, key=lambda host: _weight(able[host].name, host, key), default=self.host)
        return None if best == self.host else best


def _able(profile: HostProfile, agent: str | None) -> bool:
    return not profile.draining and (agent in profile.agents if agent else bool(profile.agents))


def _newest_first(profiles: Iterable[HostProfile]) -> list[str]:
    """A version is as old as the first of these hosts to have it, so a restart makes none new."""
    arrivals = sorted((at, name) for each in profiles for name, at in each.app_versions.items())
    return [*dict.fromkeys(name for _, name in arrivals)][::-1]


def _weight(name: str, host: str, key: SessionKey) -> tuple[bytes, str]:
    """By name, so that a host that restarts gets its sessions back."""
    return blake2b(to_json([name, *key]), digest_size=8).digest(), host


class LeaseKeeper(Actor):
    """Renews this host's lease each third of its life, and keeps the membership current.

    It reads the leases every `LOOK_SECONDS`, and at once on any message. A restart renews at once.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        writers: Executor,
        address: Address[None],
        leases: Leases,
        membership: Membership,
        rpc: Address[Any],
        on_cut_off: Callable[[DependencyUnavailable], None],
    ) -> None:
        """`rpc` is told of each read, and `on_cut_off` why the lease has run out."""
        super().__init__(scheduler)
        self._writers, self._address, self._leases = writers, address, leases
        self._membership, self._ttl = membership, membership.lease_ttl
        self._rpc, self._on_cut_off = rpc, on_cut_off
        self._announced: HostProfile | None = None
        self._renew_at = -inf
        self._busy = self._again = self._interrupted = False
        self._round = 0

    def on_start(self) -> None:
        self._address.bind(self)
        self._look()

    def on_receive(self, message: Notice) -> None:
        self._look()

    def _look(self) -> None:
        self._again = self._busy
        if self._busy:
            return
        self._busy, now, profile = True, self.scheduler.monotonic(), self._membership.profile
        renew = now >= self._renew_at or profile != self._announced

        def work() -> list[Member]:
            if renew:
                self._leases.renew(self._membership.host, self._ttl, to_json(profile._asdict()))
            return self._leases.members()

        looked = partial(self._looked, now, profile if renew else None)
        self.offload(self._writers, work, looked)

    def detail(self) -> dict[str, Any]:
        return {"name": self._membership.profile.name, "other_hosts": len(self._membership.others)}

    def _looked(
        self, began: float, renewed: HostProfile | None, members: list[Member], error: object
    ) -> None:
        membership, now = self._membership, self.scheduler.monotonic()
        self._busy, self._round = False, self._round + 1
        if error:
            self._interrupted, self._renew_at = True, -inf
            if now > membership.lease_until and isinstance(error, DependencyUnavailable):
                self._on_cut_off(error)
        else:
            listed = (membership.host, "alive") in ((each.host, each.status) for each in members)
            lapsed = self._interrupted or not listed or now > membership.lease_until
            if lapsed:
                logs.warning("lease.lapsed", host=membership.host)
                membership.lapses += 1  # Before the lease is extended, so that no one misses both.
            if renewed:
                membership.lease_until, self._announced = began + self._ttl, renewed
                self._renew_at = began + self._ttl / 3
            if not listed:
                self._renew_at = -inf
            self._interrupted = False
            membership.update(members)
            self._rpc.tell(Notice.LEASES_READ)
        pause = 0 if self._again else min(LOOK_SECONDS, self._ttl / 6)
        self.after(pause, partial(self._look_if_still, self._round))

    def _look_if_still(self, round: int) -> None:
        if round == self._round and not self._busy:
            self._look()


def _profiles(members: list[Member], status: str, but: str) -> dict[str, HostProfile]:
    """Fields that a later version adds are passed over, so that a rolling deploy works."""
    return {
        member.host: HostProfile(
            **{k: v for k, v in from_json(member.info).items() if k in _FIELDS}
        )
        for member in members
        if member.status == status and member.host != but
    }


_FIELDS = frozenset(HostProfile._fields)
