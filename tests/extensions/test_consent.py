"""Who may grant a consent."""

from contextlib import AsyncExitStack

import pytest

import tenure
from tenure.host.endpoint import find_endpoint
from tests.extensions.agents import attempt
from tests.extensions.support import set_policy
from tests.protocol.hosts import configured_token
from tests.support.sessions import outcome_of, output
from tests.support.waiting import eventually

BANK = '[resources.bank]\nurl = "https://bank.test"\n'
RULE = '[[allow]]\nsubject = "*"\ncommand = "effect:*"\nconsent = 600\n'
GRANTS = {
    "shop": {"name": "shop"},
    "boss": {"name": "boss"},
    "clerk": {"name": "clerk", "all_tenants": True},
    "boss of acme": {"name": "boss", "tenant": "acme", "all_tenants": True},
    "not the owner": {"name": "owner"},
    "customer": {"name": "boss", "session": "s"},
}


async def agent(turn):
    if turn.text == "delegate":
        return await turn.child(agent, "pay")
    if turn.text == "fail first" and turn.number == 1:
        raise RuntimeError("Not yet.")
    return await attempt(turn.effect("pay", lambda: "paid", action=tenure.Action("bank")))


@pytest.fixture
async def signed_in(home):
    async def signed_in(who, **options):
        endpoint = find_endpoint(home)
        token = endpoint.token if who == "owner" else tokens[who][0]
        way = tenure.connect(endpoint.url, token=token, tenant="default", **options)
        return await stack.enter_async_context(way)

    tokens = {who: configured_token(**grant) for who, grant in GRANTS.items()}
    settings = {"listen": "127.0.0.1:0", "tokens": ",".join(entry for _, entry in tokens.values())}
    set_policy(home, BANK + RULE)
    async with tenure.open(agent, home=home, **settings), AsyncExitStack() as stack:
        yield signed_in


async def approve(runtime, asked):
    await runtime.session(asked.session_id).approve(asked.id)


@pytest.mark.parametrize("text", ["pay", "delegate"])
@pytest.mark.parametrize("sender", ["shop", "clerk", "not the owner"])
async def test_whoever_sent_the_input_cannot_grant_its_consent(signed_in, sender, text):
    asker = await signed_in(sender)
    await asker.session("s").send(text, input_id="m")
    (asked,) = await eventually(asker.pending)

    for runtime in asker, await signed_in(sender, user="someone else"):
        with pytest.raises(tenure.PermissionDenied, match="asked for this consent"):
            await approve(runtime, asked)
    await approve(await signed_in("boss"), asked)
    assert await output(asker.session("s"), "m") == "paid"


async def test_a_retry_by_another_leaves_both_as_askers_who_may_only_deny(signed_in):
    shop, boss = await signed_in("shop"), await signed_in("boss")
    await outcome_of(shop.session("s"), "fail first")
    receipt = await boss.session("s").retry()
    (asked,) = await eventually(shop.pending)

    for runtime in shop, boss:
        with pytest.raises(tenure.PermissionDenied):
            await approve(runtime, asked)
    await shop.session("s").deny(asked.id)
    assert "refused by shop" in (await output(shop.session("s"), receipt.input_id))["message"]


async def test_the_owner_may_grant_its_own_and_an_end_user_none(signed_in):
    owner = await signed_in("owner")
    await owner.session("s").send("pay", input_id="m")
    (asked,) = await eventually(owner.pending)

    with pytest.raises(tenure.NotFound):
        await approve(await signed_in("customer"), asked)
    await approve(owner, asked)
    assert await output(owner.session("s"), "m") == "paid"


async def test_only_one_whom_every_rule_names_may_grant_it(signed_in, home):
    narrow, wide = 'approvers = "token:boss"\n', 'approvers = ["local", "token:*"]\n'
    set_policy(home, BANK + RULE + narrow + RULE + wide + RULE)
    shop = await signed_in("shop")
    await shop.session("s").send("pay", input_id="m")
    (asked,) = await eventually(shop.pending)

    for who in "owner", "shop", "clerk", "boss of acme":
        with pytest.raises(tenure.PermissionDenied, match="Answer as one of: token:boss"):
            await approve(await signed_in(who), asked)
    await approve(await signed_in("boss"), asked)
    assert await output(shop.session("s"), "m") == "paid"


async def test_approvers_that_are_named_while_it_is_open_count_too(signed_in, home):
    shop = await signed_in("shop")
    await shop.session("s").send("pay", input_id="m")
    (asked,) = await eventually(shop.pending)

    set_policy(home, BANK + RULE + 'approvers = "token:boss"')
    await approve(await signed_in("clerk"), asked)
    assert "does not name token:clerk" in (await output(shop.session("s"), "m"))["message"]
