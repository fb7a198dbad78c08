import pytest

from tests.integrations.differential import World


@pytest.fixture
def world():
    return World()
