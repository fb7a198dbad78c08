from contextlib import ExitStack, closing

import pytest

from tests.store import backends
from tests.support.variants import variants


@pytest.fixture(params=variants(backends, "stores"))
def open_store(request):
    """Opens a store on this test's database, as often as it is called."""
    with request.param(request) as opener, ExitStack() as opened:
        yield lambda: opened.enter_context(closing(opener()))


@pytest.fixture
def store(open_store):
    return open_store()


@pytest.fixture(params=variants(backends, "blobs"))
def blobs(request):
    with request.param(request) as blobs:
        yield blobs
