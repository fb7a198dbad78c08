"""The actors under `/cluster` are killed while another host's session is in use."""

import asyncio

import pytest

import tenure
from tenure.supervision.supervisor import walk
from tests.support.sessions import output, output_of

CHILDREN = ["/cluster/rpc", "/cluster/sender", "/cluster/lease"]


@pytest.mark.parametrize("path", CHILDREN)
@pytest.mark.parametrize("side", ["caller", "owner"])
async def test_those_after_it_restart_too_and_each_input_runs_once(postgres_url, side, path):
    ran = []

    async def agent(turn):
        ran.append(turn.text)
        return turn.text

    async with (
        tenure.open(agent, home="a", store=postgres_url) as owner,
        tenure.open({}, home="b", store=postgres_url) as caller,
    ):
        await output_of(owner.session("s"), "first")
        target = caller if side == "caller" else owner
        session, texts = caller.session("s"), [str(number) for number in range(8)]
        sends = asyncio.gather(*(session.send(text, input_id=text) for text in texts))
        await asyncio.sleep(0)
        await target.kill(path)
        assert not any(receipt.code for receipt in await sends)
        assert [await output(session, text) for text in texts] == texts
        nodes = [node for node in walk(await target.tree()) if node.path in CHILDREN]
    assert [node.path for node in nodes if node.restarts] == CHILDREN[CHILDREN.index(path) :]
    assert ran == ["first", *texts]
