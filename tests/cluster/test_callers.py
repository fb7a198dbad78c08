"""A command that is forwarded to the session's owner is still its caller's."""

import asyncio
from contextlib import AsyncExitStack

import pytest

import tenure
from tenure.host.endpoint import find_endpoint
from tests.extensions.support import set_policy
from tests.extensions.test_consent import BANK, RULE
from tests.protocol.hosts import configured_token
from tests.support.sessions import logged, output, output_of, questions

GRANTS = {"ann": {"session": "s", "metadata": "Ann's"}, "shop": {}, "boss": {}}


async def desk(turn):
    """Its step keeps the session on one host until the questions are answered."""
    if turn.text == "hello":
        return None
    if turn.text == "colour":
        return bool(await turn.approve("colour", to="user"))
    busy = asyncio.ensure_future(turn.step("busy", asyncio.sleep, 3600))
    pay = turn.effect("pay", lambda: "paid", action=tenure.Action("bank"))
    refund, *others = await asyncio.gather(turn.approve("refund"), turn.child(desk, "colour"), pay)
    busy.cancel()
    return [bool(refund), *others, turn.metadata]


@pytest.fixture
async def callers(postgres_url, tmp_path):
    """For each name, the session as that caller reaches it through each of two hosts."""
    tokens = {name: configured_token(name=name, **grant) for name, grant in GRANTS.items()}
    entries = ",".join(entry for _, entry in tokens.values())
    settings = {"store": postgres_url, "listen": "127.0.0.1:0", "tokens": entries}
    sessions = {name: [] for name in GRANTS}
    async with AsyncExitStack() as stack:
        for home in tmp_path / "a", tmp_path / "b":
            home.mkdir(mode=0o700)
            set_policy(home, BANK + RULE)
            await stack.enter_async_context(tenure.open(desk, home=home, **settings))
            for name, (token, _) in tokens.items():
                way = tenure.connect(find_endpoint(home).url, token=token)
                sessions[name].append((await stack.enter_async_context(way)).session("s"))
        yield sessions


async def test_through_either_host_a_caller_decides_only_what_is_theirs(callers):
    ann, shop, boss = callers.values()
    await output_of(ann[0], "hello")
    await shop[1].send("all", input_id="m")
    consent, refund = await questions(shop[0], 2)

    for session in ann:
        for asked in consent, refund:
            with pytest.raises(tenure.NotFound):
                await session.approve(asked.id)
    for session in shop:
        with pytest.raises(tenure.PermissionDenied, match="asked for this consent"):
            await session.approve(consent.id)

    (own,) = await logged(ann[1], "approval.requested")
    await ann[1].approve(own["id"])
    await boss[0].approve(consent.id)
    await boss[1].deny(refund.id)
    assert await output(ann[0], "m") == [False, True, "paid", "Ann's"]
