import pytest

from tenure.testing.chaos.harness import ChaosHarness


@pytest.mark.parametrize(
    ("hosts", "pids", "breaches"), [(1, [1, 2, 3], 1), (2, [1, 2, 3], 0), (2, [1, 1, 1], 1)]
)
def test_three_effects_at_once_break_a_limit_of_two(tmp_path, hosts, pids, breaches):
    harness = ChaosHarness(tmp_path, seed=1, hosts=hosts)
    harness.recorder.folder.mkdir()
    for began, pid in enumerate(pids):
        assert not list(harness._limit_breaches())
        harness.recorder.note("limited", "", began=began, ended=5, pid=pid)
    assert len(list(harness._limit_breaches())) == breaches
