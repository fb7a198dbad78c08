"""The simulator's fakes, which are only of use if they behave as the real ones do."""

from contextlib import contextmanager

from tests.simulation.store import Database, MemoryBlobs, MemoryStore


@contextmanager
def stores(request):
    database = Database()
    yield lambda: MemoryStore(database)


@contextmanager
def blobs(request):
    yield MemoryBlobs()
