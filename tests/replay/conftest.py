from functools import partial

import pytest

from tenure.testing import throwaway
from tenure.turn.replay import replay


@pytest.fixture(params=[0, 1000], ids=["replayed", "kept"])
def opened(request):
    """Opens a runtime whose waiting turns are replayed, or one that keeps them in memory."""
    return partial(throwaway, max_waiting=request.param)


@pytest.fixture
def replaying():
    return partial(throwaway, max_waiting=0)


@pytest.fixture
def patient(monkeypatch):
    """A replay waits for a task's I/O however slow the machine is."""
    monkeypatch.setattr(replay, "CATCH_UP_TIMEOUT", 600)
