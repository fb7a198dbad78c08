"""What a home holds by default: SQLite, and blobs as files."""

from contextlib import contextmanager

from tenure.adapters.files import FileBlobs
from tenure.adapters.sqlite.store import SqliteStore


@contextmanager
def stores(request):
    path = request.getfixturevalue("tmp_path") / "tenure.db"
    yield lambda: SqliteStore(path)


@contextmanager
def blobs(request):
    yield FileBlobs(request.getfixturevalue("tmp_path") / "blobs")
