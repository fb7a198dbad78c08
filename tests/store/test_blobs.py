from concurrent.futures import ThreadPoolExecutor

import pytest

from tenure.kernel.events import SessionKey
from tests.store.appends import AWKWARD_NAMES, OTHER_TENANTS_A, A, B


@pytest.mark.parametrize(
    "data", [b"", bytes(range(256)), b"x" * 6_000_000], ids=["empty", "every byte", "large"]
)
def test_a_blob_comes_back_exactly(blobs, data):
    blobs.put(A, "one", data)
    assert blobs.get(A, "one") == data


def test_a_blob_belongs_to_one_session(blobs):
    blobs.put(A, "one", b"1")
    assert blobs.get(A, "two") is None
    for key in (B, OTHER_TENANTS_A):
        assert blobs.get(key, "one") is None
        assert blobs.names(key) == []


def test_any_text_names_a_session_of_its_own(blobs):
    keys = [SessionKey("acme", id) for id in AWKWARD_NAMES]
    keys += [SessionKey("a/b", "c"), SessionKey("a", "b/c"), SessionKey("a", "b")]
    for key in keys:
        blobs.put(key, "one", repr(key).encode())
    for key in keys:
        assert (blobs.names(key), blobs.get(key, "one")) == (["one"], repr(key).encode())


def test_putting_a_blob_again_is_harmless_even_at_once(blobs):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: blobs.put(A, "one", b"same"), range(8)))
    assert (blobs.names(A), blobs.get(A, "one")) == (["one"], b"same")


def test_delete_removes_only_the_blobs_it_names(blobs):
    for key, name in [(A, "one"), (A, "two"), (B, "one")]:
        blobs.put(key, name, b"data")
    blobs.delete(A, [])
    blobs.delete(A, ["one", "never-there"])
    assert blobs.get(A, "one") is None
    assert (blobs.names(A), blobs.names(B)) == (["two"], ["one"])


def test_a_session_can_have_blobs_again_after_losing_them_all(blobs):
    blobs.put(A, "one", b"1")
    blobs.delete(A, ["one"])
    blobs.put(A, "two", b"2")
    assert blobs.names(A) == ["two"]
