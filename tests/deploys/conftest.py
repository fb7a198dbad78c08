import sys

import pytest


@pytest.fixture(autouse=True)
def _fresh_imports(monkeypatch):
    """An edit within the same second must not be hidden by cached bytecode."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", sys.path[:])
