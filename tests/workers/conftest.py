from math import inf

import pytest

from tenure.workers import process, worker
from tests.support.fixtures import world as world
from tests.support.waiting import DEADLINE


@pytest.fixture
def patient(monkeypatch):
    """The host waits for a slow worker or reaper, so that neither changes what a test sees.

    Otherwise it would place a turn on another worker, or not learn how a worker had died.
    """
    monkeypatch.setattr(worker, "_UNRESPONSIVE_SECONDS", inf)
    monkeypatch.setattr(worker, "_STACK_SECONDS", DEADLINE)
    monkeypatch.setattr(process, "_REAPER_SECONDS", DEADLINE)
