import pytest

from tests.cluster.chaos import Arena


@pytest.mark.timeout(400)
def test_every_invariant_holds_on_three_hosts_through_each_kind_of_fault(tmp_path):
    arena = Arena(tmp_path, seed=1, hosts=3)
    kinds = {fault.__name__.replace("_", " ") for fault in arena.faults()}
    verdict = arena.run(lambda seconds, faults: seconds > 10 and kinds <= faults.keys())
    assert verdict.violations == []
    assert verdict.inputs and verdict.effects
