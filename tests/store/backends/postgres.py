from contextlib import closing, contextmanager

from tenure.adapters.postgres import schema
from tenure.adapters.postgres.database import Database
from tenure.adapters.postgres.store import PostgresBlobs, PostgresStore


def database(url):
    schema.prepare(url)
    return Database(lambda: url, size=4)


@contextmanager
def stores(request):
    url = request.getfixturevalue("postgres_url")
    yield lambda: PostgresStore(database(url))


@contextmanager
def blobs(request):
    with closing(database(request.getfixturevalue("postgres_url"))) as opened:
        yield PostgresBlobs(opened)
