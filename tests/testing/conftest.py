import pytest

from tenure.testing.crashes import responder, tracer


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """A turn that is slow to be suspended is not taken for one that cannot be."""
    for module in (responder, tracer):
        monkeypatch.setattr(module, "SUSPEND_TIMEOUT", 20)
