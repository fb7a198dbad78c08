from contextlib import suppress

import pytest

import tenure
from tenure.testing import throwaway
from tests.support.sessions import outcome_of
from tests.support.waiting import eventually


def refused():
    raise tenure.NotDone


async def shop(turn):
    await turn.spend(tokens=10)
    await turn.effect("buy", lambda: None, cost={"usd": 0.1})
    with suppress(tenure.NotDone):
        await turn.effect("book", refused, cost={"rooms": 1})
    depth, then = turn.inputs[0]
    if depth:
        await turn.child("shop", [depth - 1, then])
    elif then == "ask":
        await turn.approve("go on")


@pytest.mark.parametrize("budget", [None, {"tokens": 1000}])
async def test_what_sub_agents_use_counts_once_with_or_without_a_budget(budget):
    async with throwaway({"shop": shop}) as runtime:
        session = runtime.session(budget=budget)
        assert (await outcome_of(session, [0, ""])).spent == {"tokens": 10, "usd": 0.1}
        receipt = await session.send([2, "ask"])
        (asked,) = await eventually(runtime.pending)
        await runtime.crash()
        await runtime.session(asked.session_id).approve(asked.id)
        assert (await session.result(receipt.input_id)).spent == {"tokens": 30, "usd": 0.3}
        await session.rewind(0, effects="keep")
        assert (await session.snapshot()).spent == {"tokens": 40, "usd": 0.4}


async def test_what_interrupted_sub_agents_used_reaches_the_top():
    async def has_all():
        return (await session.snapshot()).spent == {"tokens": 30, "usd": 0.3}

    async with throwaway({"shop": shop}) as runtime:
        session = runtime.session()
        await session.send([2, "ask"])
        await eventually(runtime.pending)
        await session.interrupt()
        await eventually(has_all)
