"""The simulation, with the scripted agent's steps and effects under one shared limit."""

from contextlib import contextmanager
from itertools import accumulate
from math import inf

import pytest

from tenure.actors import shared_limit
from tenure.actors.shares import Shares
from tenure.actors.wiring import Observer
from tenure.testing import scripted
from tenure.turn.frames import current
from tenure.turn.turn import Turn
from tests.simulation.__main__ import report
from tests.simulation.world import World

SEEDS = 120
LIMITED = ("read", "flaky", "act", "put", "try", "doubt", "tool")
MINUTE = 1.0
"""A short one, so that a run reaches `per_minute`."""


class LimitedWorld(World):
    def __init__(self, seed):
        super().__init__(seed, hosts=1 + seed % 3)
        self.quota = {"concurrency": self.random.choice([1, 2]), "per_minute": 4}
        max_waiting = self.random.choice([0, 1, 1000])
        self.limits = self.limits._replace(limits={"api": self.quota}, max_waiting=max_waiting)
        self._sessions, self._acts_left = [f"s{number}" for number in range(1, 5)], 8
        self.runs, self.deaths = [], {}

    def observers(self, host):
        @contextmanager
        def around(kind, name, spec):
            run = [host, self.timeline.now, inf]
            if kind != "turn" and name in LIMITED and not current.get().call.parent.call:
                self.runs.append(run)
            try:
                yield
            finally:
                run[2] = self.timeline.now

        return [Observer(around_code=around)]

    def kill(self, host):
        self.deaths.setdefault(host, self.timeline.now)
        super().kill(host)

    def _judge(self):
        self.left = [
            use
            for host in self._hosts.values()
            if host
            for use in host.system.shares.describe().values()
        ]
        self.spans = [
            (start, min(end, self.deaths.get(host, inf))) for host, start, end in self.runs
        ]
        return super()._judge()

    def breaches(self):
        """A host that is taken for dead while it runs can go past a limit, as the docs say."""
        if any(use["in_use"] or use["waiting"] for use in self.left):
            yield f"Shares were left over: {self.left}"
        if self.faults["freeze host"] or any("lease.lapsed" in str(what) for _, what in self.trace):
            return
        if self.clustered and self.faults["cut off host"]:
            return
        changes = [each for start, end in self.spans for each in ((start, 1), (end, -1))]
        most = max(accumulate(change for _, change in sorted(changes)), default=0)
        if most > self.quota["concurrency"]:
            yield f"{most} calls ran at once."
        starts = [start for start, _ in self.spans]
        gaps = [later - earlier for earlier, later in zip(starts, starts[4:], strict=False)]
        if min(gaps, default=inf) < MINUTE - 1e-6:
            yield "Too many calls began in one minute."


@pytest.fixture(autouse=True)
def under_a_limit(monkeypatch):
    def limited(method):
        def call(turn, name, *args, **options):
            return method(turn, name, *args, **options, limit="api" if name in LIMITED else None)

        return call

    monkeypatch.setattr(Turn, "step", limited(Turn.step))
    monkeypatch.setattr(Turn, "effect", limited(Turn.effect))
    monkeypatch.setitem(scripted._WEIGHTS, "program", 0)
    monkeypatch.setattr(shared_limit, "MINUTE", MINUTE)


def breaches(seed):
    world = LimitedWorld(seed)
    return [*world.run(), *world.breaches()]


def test_no_seed_passes_a_limit_or_loses_a_share():
    for seed in range(SEEDS):
        assert not (found := breaches(seed)), report(seed, found)


def test_hosts_that_each_keep_the_limit_alone_are_caught(monkeypatch):
    def review_alone(shares):
        shares._lapses = shares._peers.membership.lapses
        shares._limits["api"].review({shares.host: shares._quotas["api"]})

    monkeypatch.setattr(Shares, "review_hosts", review_alone)
    assert any("ran at once" in str(each) for seed in range(SEEDS) for each in breaches(seed))
