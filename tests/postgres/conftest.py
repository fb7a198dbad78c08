from contextlib import ExitStack

import pytest

from tenure.host.settings import load_settings
from tenure.host.stores import open_stores
from tests.support.servers import Postgres


@pytest.fixture
def stores():
    """Opens what a host would, from settings."""
    with ExitStack() as resources:
        yield lambda store, **more: open_stores(load_settings({"store": store} | more), resources)


@pytest.fixture
def own_postgres():
    """A server that the test may stop."""
    with Postgres() as server:
        yield server
