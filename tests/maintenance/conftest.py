import pytest

from tests.support.world import World


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, monkeypatch):
    """Sets the store for runtimes and commands alike. The home is the default one."""
    if request.param == "postgres":
        monkeypatch.setenv("TENURE_STORE", request.getfixturevalue("postgres_url"))
    return request.param


@pytest.fixture
def world(tmp_path):
    world = World(tmp_path)
    yield world
    world.open_all()
