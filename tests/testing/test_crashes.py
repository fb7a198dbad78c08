import asyncio
import uuid

import pytest

from tenure.testing import crash_at_every_call


class Shop:
    def __init__(self):
        self.refunds = []

    async def refund(self, order: str) -> dict:
        self.refunds.append(order)
        return {"refunded": order}

    def mail(self, order):
        self.refunds.append(f"mail {order}")

    async def agent(self, turn):
        order = await turn.step("look up", str.upper, turn.text)
        if not await turn.approve("refund", preview=order, timeout=60):
            return "No refund."
        await turn.sleep(86_400)
        return await turn.effect("refund", self.refund, order)


async def test_a_sound_agent_ends_right_wherever_it_is_crashed():
    shop = Shop()

    def refunded_once(trial):
        assert shop.refunds == ["A7"]

    trials = await crash_at_every_call(
        shop.agent, "a7", reset=shop.refunds.clear, check=refunded_once
    )

    moments = [
        "the result of step 'look up'",
        "the request for approval 'refund'",
        "the answer to approval 'refund'",
        "the start of sleep 'sleep'",
        "the result of sleep 'sleep'",
        "the start of effect 'refund'",
        "the result of effect 'refund'",
        "the end of the turn",
    ]
    places = [f"{when} {moment} is stored" for moment in moments for when in ("before", "after")]
    assert [trial.crash for trial in trials] == [None, None, *places]
    assert [trial.replayed for trial in trials[:3]] == [False, True, False]
    assert trials[-1].result.output == {"refunded": "A7"}
    asked = [t.crash for t in trials if "item.needs_confirmation" in {e.type for e in t.events}]
    assert asked == places[11:13]


async def test_parallel_effects_and_a_child_each_take_place_once():
    shop = Shop()

    async def clerk(turn):
        await turn.effect("mail", shop.mail, turn.text)

    async def agent(turn):
        refunds = [turn.effect("refund", shop.refund, order) for order in "ab"]
        return await asyncio.gather(*refunds, turn.child(clerk, "c"))

    def each_once(trial):
        assert sorted(shop.refunds) == ["a", "b", "mail c"]

    trials = await crash_at_every_call(
        {"agent": agent, "clerk": clerk}, "", reset=shop.refunds.clear, check=each_once
    )
    assert trials[0].effects == {"refund": 2, "mail": 1}
    assert len(trials) == 22


async def test_approvals_can_be_denied():
    trials = await crash_at_every_call(Shop().agent, "a7", approve=lambda request: False)
    assert {trial.result.output for trial in trials} == {"No refund."}


async def test_a_side_effect_hidden_in_a_step_is_caught_with_its_place():
    shop = Shop()

    async def careless(turn):
        return await turn.step("refund", shop.refund, turn.text)

    def refunded_once(trial):
        assert len(shop.refunds) == 1

    with pytest.raises(AssertionError, match="crash before the result of step 'refund' is stored"):
        await crash_at_every_call(careless, "a7", reset=shop.refunds.clear, check=refunded_once)


async def test_an_argument_that_changes_on_replay_is_caught():
    async def fickle(turn):
        await turn.effect("refund", Shop().refund, uuid.uuid4().hex)

    with pytest.raises(AssertionError, match="left the recorded path"):
        await crash_at_every_call(fickle, "")


async def test_an_agent_that_fails_with_no_crash_does_not_pass():
    async def broken(turn):
        raise ValueError("no such order")

    with pytest.raises(AssertionError, match=r"With no crash: the turn failed: .*no such order"):
        await crash_at_every_call(broken, "")


async def test_a_turn_that_never_ends_says_what_it_waits_for():
    async def spendthrift(turn):
        await turn.step("think", asyncio.Event().wait)

    with pytest.raises(AssertionError, match="still waits for"):
        await crash_at_every_call(spendthrift, "", timeout=1)
