import subprocess
import sys

import pytest

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.timeout(900)]


def test_every_invariant_holds_through_one_fault_of_each_kind():
    command = [sys.executable, "-m", "tests.on_ray.chaos", "5", "1", "2"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for kind in ("kill shard", "freeze shard", "kill node", "kill gateway", "kill head"):
        assert f"{kind} 1" in run.stdout
