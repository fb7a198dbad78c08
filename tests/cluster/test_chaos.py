import pytest

from tests.cluster.chaos import Harness


@pytest.mark.timeout(400)
def test_every_invariant_holds_on_three_hosts_through_each_kind_of_fault(tmp_path):
    harness = Harness(tmp_path, seed=1, hosts=3)
    kinds = {fault.__name__.replace("_", " ") for fault in harness.faults()}
    report = harness.run(lambda seconds, faults: seconds > 10)
    assert report.violations == [] and kinds <= report.faults_by_kind.keys()
    assert report.inputs and report.effects
