"""What the harness does to a worker is never reported as the host's fault."""

import logging
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tenure import logs
from tenure.testing.chaos.harness import ChaosHarness
from tenure.testing.chaos.target import _CrashHandler
from tenure.testing.recorder import Recorder
from tenure.workers.worker import _crash
from tests.support.waiting import DEADLINE


def test_a_worker_is_spared_until_its_host_is_ready(tmp_path):
    harness = ChaosHarness(tmp_path, seed=1, settings={"workers": 2})
    harness.recorder.folder.mkdir()
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as worker:
        started = psutil.Process(worker.pid).create_time()
        harness.recorder.note("worker", "", pid=worker.pid, started=started)
        assert not harness.kill_worker() and not harness.stop_worker()
        harness.recorder.note("ready", "", pid=os.getpid())
        assert harness.kill_worker()
        assert worker.wait(DEADLINE) == -signal.SIGKILL


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize(("how", "bugs"), [(signal.SIGKILL, 0), (signal.SIGSEGV, 1)])
def test_a_workers_death_is_a_bug_unless_it_was_killed(how, bugs, started, monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(logging.getLogger("tenure"), "handlers", [_CrashHandler(recorder)])
    logs.error("actor.crashed", actor="1", exc_info=_crash(-how, started=started))
    assert len(recorder.seen("wrong")) == bugs
