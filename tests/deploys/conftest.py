import sys

import pytest

from tenure.adapters.clock import SystemClock


@pytest.fixture(autouse=True)
def _fresh_imports(monkeypatch):
    """An edit within the same second must not be hidden by cached bytecode."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", sys.path[:])


@pytest.fixture
def let_pass(monkeypatch):
    """Moves the clock on by so many seconds. Use it while no host is running."""

    def let_pass(seconds):
        now = SystemClock.now
        monkeypatch.setattr(SystemClock, "now", staticmethod(lambda: now() + seconds))

    return let_pass
