import pytest

from tenure.observability import lifecycle
from tests.support.waiting import DEADLINE


@pytest.fixture(autouse=True)
def _whole_host_log(monkeypatch):
    """A stop waits for the host log's last events, however slow the disk is."""
    monkeypatch.setattr(lifecycle, "_LAST_WRITE_SECONDS", DEADLINE)
