"""Reading the threads' stacks must not freeze the process."""

import subprocess
import sys

from tests.support.waiting import DEADLINE

SCRIPT = """
import gc, threading
from tenure.turn.stacks import frames_by_thread

for threshold in [*range(1, 20)] * 5:
    gc.collect(0)
    garbage = [threading.local()]
    garbage.append(garbage)
    del garbage
    gc.set_threshold(threshold)
    assert threading.get_ident() in frames_by_thread() and gc.isenabled()
    gc.set_threshold(700)
"""


def test_a_garbage_collection_that_falls_due_meanwhile_causes_no_deadlock():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=DEADLINE)
