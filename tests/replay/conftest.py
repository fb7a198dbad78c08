from functools import partial

import pytest

from tenure.testing import throwaway


@pytest.fixture(params=[0, 1000], ids=["replayed", "kept"])
def opened(request):
    """Opens a runtime whose waiting turns are replayed, or one that keeps them in memory."""
    return partial(throwaway, max_waiting=request.param)


@pytest.fixture
def replaying():
    return partial(throwaway, max_waiting=0)
