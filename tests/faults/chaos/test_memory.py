"""The soak's gauge of memory counts a leak, and leaves out what SQLite and malloc keep."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import apsw, json
from tests.faults.chaos.memory import gauges

readings = [gauges()]
cache = apsw.Connection(":memory:")
cache.execute("CREATE TABLE pages AS SELECT randomblob(20_000_000)")
readings.append(gauges())
blocks = [b"x" * 10_000 for _ in range(4000)]
del blocks[::2]
readings.append(gauges())
leak = [b"x" * 10_000 for _ in range(1000)]
readings.append(gauges())
print(json.dumps(readings))
"""


def test_only_memory_in_use_outside_sqlite_is_counted_even_where_it_fills_holes():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], timeout=120)
    start, cached, fragmented, leaked = json.loads(printed)

    def rise(gauge, before, after):
        return pytest.approx(after[gauge] - before[gauge], abs=3)

    assert (rise("SQLite MB", start, cached), rise("other MB", start, cached)) == (21, 0)
    assert (rise("free MB", cached, fragmented), rise("other MB", cached, fragmented)) == (20, 20)
    assert (rise("free MB", fragmented, leaked), rise("other MB", fragmented, leaked)) == (-10, 10)


def test_the_strings_that_tenure_has_parsed_take_no_blocks():
    script = """
import sys
from tests.faults.chaos.memory import turn_off_string_caches

turn_off_string_caches()
from tenure.values.data import copy_of

before = sys.getallocatedblocks()
for number in range(10_000):
    copy_of([f"input-{number}"])
print(sys.getallocatedblocks() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script], timeout=120)) < 1000
