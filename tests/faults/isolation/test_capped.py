"""Each load of `capped` stays within so many megabytes, in a process with hard caps."""

import subprocess
import sys

import pytest

from tests.protocol.hosts import environment

LOADS = [
    ("repeated_text", 10, 300),
    ("large_state", 1, 400),
    ("large_state", 10, 400),
    ("stalled_readers", 1, 120),
    ("stalled_readers", 10, 400),
    ("small_emits", 1, 60),
    ("passing_sessions", 10, 60),
]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux caps a process's memory.")
@pytest.mark.parametrize(("case", "scale", "megabytes"), LOADS)
def test_a_host_bears_it(case, scale, megabytes):
    command = [sys.executable, "-m", "tests.faults.isolation.capped", case, str(scale)]
    assert int(subprocess.check_output(command, env=environment())) < megabytes
