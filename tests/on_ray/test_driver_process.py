"""A gateway's handle on its driver, with a stand-in for the process."""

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
    driver = driver_process.DriverProcess(fallback=None)
    driver.ensure_running(None, SimpleNamespace(is_up=lambda: True, environment=dict))
    clock.now += 60
    driver.close(timeout=0)
    assert until(lambda: driver.status).refusal[0] == "Ray's driver has ended."
