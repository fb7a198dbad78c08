from contextlib import closing, contextmanager

from tenure.adapters.postgres.store import PostgresBlobs, PostgresStore
from tests.store.backends.postgres import database


@contextmanager
def stores(request):
    url = request.getfixturevalue("pgbouncer_url")
    yield lambda: PostgresStore(database(url))


@contextmanager
def blobs(request):
    with closing(database(request.getfixturevalue("pgbouncer_url"))) as opened:
        yield PostgresBlobs(opened)
