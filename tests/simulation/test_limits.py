"""The simulation, with the scripted agent's steps and effects under one shared limit."""

from tenure.actors.shares import Shares
from tests.simulation.__main__ import report
from tests.simulation.variants import LimitedWorld

SEEDS = 120


def test_no_seed_passes_a_limit_or_loses_a_share():
    for seed in range(SEEDS):
        assert not (found := LimitedWorld(seed).run()), report(seed, found, LimitedWorld)


def test_hosts_that_each_keep_the_limit_alone_are_caught(monkeypatch):
    def review_alone(shares):
        shares._lapses = shares._peers.membership.lapses
        shares._limits["api"].review({shares.host: shares._quotas["api"]})

    monkeypatch.setattr(Shares, "review_hosts", review_alone)
    assert any(
        "ran at once" in str(each) for seed in range(SEEDS) for each in LimitedWorld(seed).run()
    )
