"""A gateway's end of the line, with a stand-in for the driver."""

import sys
from types import SimpleNamespace

from tenure.adapters.ray import driver_process
from tests.support.waiting import until


def test_a_driver_that_dies_after_a_long_silence_is_reported(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(driver_process, "time", SimpleNamespace(monotonic=lambda: clock.now))
    silent = tmp_path / "python"
    silent.write_text(f"#!/bin/sh\nexec '{sys.executable}' -c 'import signal; signal.pause()'\n")
    silent.chmod(0o700)
    monkeypatch.setattr(driver_process, "sys", SimpleNamespace(executable=silent))
    line = driver_process.DriverProcess()
    line.mend(None, SimpleNamespace(is_up=lambda: True, environment=dict))
    clock.now += 60
    line.close(patience=0)
    assert until(lambda: line.report).refusal[0] == "Ray's driver has ended."
