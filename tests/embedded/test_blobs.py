"""Large values go to the blob store unseen, and none is lost or cut short while that is down."""

import pytest

import tenure
from tests.support.sessions import output, output_of

LARGE = "0123456789" * 100_000


async def echo(turn):
    return turn.text


async def test_a_large_value_is_stored_inline_while_the_blob_store_is_down(home):
    home.mkdir()
    (home / "blobs").write_text("A file stands where the folder should be.")
    async with tenure.open(echo, home=home) as runtime:
        await output_of(runtime.session("s"), LARGE, input_id="m")
    async with tenure.open(echo, home=home) as runtime:
        assert await output(runtime.session("s"), "m") == LARGE


async def test_reading_a_blob_that_is_out_of_reach_can_be_retried(home):
    async with tenure.open(echo, home=home) as runtime:
        await output_of(runtime.session("s"), LARGE, input_id="m")
    assert (home / "tenure.db").stat().st_size < len(LARGE)
    (home / "blobs").rename(home / "unmounted")
    async with tenure.open(echo, home=home) as runtime:
        with pytest.raises(tenure.DependencyUnavailable) as raised:
            await runtime.session("s").result("m")
        assert raised.value.retryable
        (home / "unmounted").rename(home / "blobs")
        assert await output(runtime.session("s"), "m") == LARGE
