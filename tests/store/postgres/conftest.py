from contextlib import ExitStack

import pytest

from tenure.host.settings import load_settings
from tenure.host.storage.stores import open_stores
from tests.support.fixtures import world as world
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


@pytest.fixture
def standby(own_postgres):
    """A streaming standby of `own_postgres`, which does not wait for it yet."""
    with Postgres(own_postgres) as server:
        yield server


@pytest.fixture
def impatient(monkeypatch):
    """A statement is overdue after 1 s."""
    monkeypatch.setattr("tenure.adapters.postgres.database.STATEMENT_TIMEOUT", 1.0)
