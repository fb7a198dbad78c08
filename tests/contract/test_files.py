"""Files go by their ids, so that one of any size gets through, and comes back whole."""

import asyncio
import hashlib
from random import Random

import pytest

import tenure
from tests.contract.cast import agent, echo
from tests.support.sessions import output, output_of

pytestmark = pytest.mark.asyncio(loop_scope="session")

PDF = tenure.File(Random(1).randbytes(1_500_000), "application/pdf", "naïve.pdf")


@agent
async def reads_files(turn, world):
    files = map(tenure.File.from_json, turn.inputs[0][1:])
    return [[each.name, each.media_type, hashlib.sha256(each.data).hexdigest()] for each in files]


async def test_an_upload_reaches_the_agent_as_a_file_and_comes_back_from_the_history(start):
    session, seen = (
        start(reads_files),
        [PDF.name, PDF.media_type, hashlib.sha256(PDF.data).hexdigest()],
    )
    part = await session.upload(PDF)
    assert len(repr(part)) < 1000 and await session.download(part["id"]) == PDF
    assert await output_of(session, ["Read", part], input_id="m") == [seen]
    assert (await session.send(["Read", PDF], input_id="m")).duplicate

    [whole], [light] = await session.history(), await session.history(file_ids=True)
    assert whole.inputs == [["Read", PDF]] and len(repr(light)) < 1000
    [[_, stored]] = light.inputs
    fork = await session.fork()
    assert await fork.download(stored["id"]) == PDF
    assert await output_of(fork, ["Again", {"type": "file", "id": stored["id"]}]) == [seen]


async def test_an_input_with_an_upload_is_not_overtaken(start):
    session = start(echo)
    await session.create()
    part = await session.upload(tenure.File(b"x", "text/plain"))
    await asyncio.gather(session.send(part, input_id="1"), session.send("text", input_id="2"))
    await output(session, "2")
    assert [turn.input_ids for turn in await session.history()] == [["1"], ["2"]]


async def test_an_upload_is_for_one_session_and_goes_with_it(start):
    session, other = start(echo), start(echo)
    part = await session.upload(tenure.File(b"secret", "text/plain"))
    for call in (other.send(part), other.download(part["id"]), other.download("../x")):
        with pytest.raises(tenure.NotFound, match="no file"):
            await call
    await session.create()
    await session.delete()
    with pytest.raises(tenure.NotFound, match="no file"):
        await session.download(part["id"])


async def test_content_that_only_looks_like_an_upload_is_left_alone(start):
    content = {"type": "file", "id": "1234"}
    assert await output_of(start(echo), content) == content
