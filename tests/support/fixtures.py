"""Fixtures that several folders' `conftest.py` import."""

import pytest

from tests.support.world import World


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    yield world
    world.open_all()
