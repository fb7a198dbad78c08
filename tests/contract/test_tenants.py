"""One runtime reaches every tenant's sessions, and keeps them apart."""

from uuid import uuid4

import pytest

import tenure
from tests.contract.cast import echo
from tests.support.sessions import output_of

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_two_tenants_have_a_session_each_under_one_id(runtime, world):
    options = {"agent": echo.__name__, "metadata": {"world": str(world.folder)}}
    acme, id = runtime.tenant(uuid4().hex), uuid4().hex
    ours, theirs = runtime.session(id, **options), acme.session(id, **options)
    assert await output_of(theirs, "theirs") == "theirs"
    with pytest.raises(tenure.NotFound):
        await ours.snapshot()
    assert await output_of(ours, "ours") == "ours"

    assert [session.id for session in await acme.sessions()] == [id]
    async for event in theirs.events(follow=True):
        if event.type == "turn.ended":
            assert event.payload["output"] == "theirs"
            break
    await theirs.delete()
    assert (await acme.tenant("default").session(id).snapshot()).turns == 1


@pytest.mark.parametrize("name", ["", "a/b", None])
async def test_a_bad_name_is_refused_at_once(runtime, name):
    with pytest.raises(tenure.InvalidArgument, match="tenant's name"):
        runtime.tenant(name)
