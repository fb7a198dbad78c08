"""How an agent's input type is found, and what becomes of content that does not fit it."""

from __future__ import annotations

import asyncio
import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial, wraps
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

import tenure
from tenure.actors import input_checks
from tenure.testing import crash_at_every_call, throwaway
from tenure.turn.port import CHECK_TIMEOUT
from tenure.turn.runner import Runner
from tests.support.sessions import logged, outcome_of, output, output_of, payloads, question


@dataclass
class Order:
    id: int


OrderTurn = tenure.Turn[Order]


async def takes_orders(turn: tenure.Turn[Order]):
    return turn.input.id


def blocking(turn: OrderTurn):
    return turn.input.id


async def with_a_client(client, turn: tenure.Turn[Order]):
    return turn.input.id


class Desk:
    async def __call__(self, turn: tenure.Turn[Order]):
        return turn.input.id

    async def serve(self, turn: tenure.Turn[Order]):
        return turn.input.id


@wraps(takes_orders)
async def decorated(*args):
    return await takes_orders(*args)


async def plain(turn: tenure.Turn):
    return turn.input


async def test_the_type_is_found_on_any_kind_of_callable():
    forms = [takes_orders, blocking, partial(with_a_client, None), Desk(), Desk().serve, decorated]
    agents = {str(number): form for number, form in enumerate(forms)}
    async with throwaway(agents | {"plain": plain}) as runtime:
        for name in agents:
            session = runtime.session(agent=name)
            assert "id: Field required" in (await session.send({})).reason
            assert await output_of(session, {"id": 7}) == 7
        assert await output_of(runtime.session(agent="plain"), {"any": 1}) == {"any": 1}


async def test_inputs_sent_together_keep_their_order_and_go_by_the_sessions_agent():
    async def lists(turn: tenure.Turn[Order]):
        return [turn.input.id, [order.id for order in turn.inputs]]

    async with throwaway({"plain": plain, "lists": lists}, coalesce_quiet=60) as runtime:
        maker, other = runtime.session("s", agent="lists"), runtime.session("s")
        sends = [(maker, Order(1)), (other, "text"), (other, Order(2)), (other, {"id": "x"})]
        receipts = await asyncio.gather(*(s.send(each, policy="coalesce") for s, each in sends))
        assert [each.status == "rejected" for each in receipts] == [False, True, False, True]
        assert (await other.steer("text")).status == "rejected"
        await runtime.advance(60)
        assert await output(other, receipts[0].input_id) == [2, [1, 2]]


@pytest.mark.parametrize("first", ["plain", "orders"])
async def test_after_an_early_signal_an_input_goes_by_the_agent_that_it_names(first):
    agents = {"plain": plain, "orders": takes_orders}
    async with throwaway({first: agents[first]} | agents) as runtime:
        await runtime.session("s").signal("paid")
        assert "id: Field required" in (await runtime.session("s", agent="orders").send({})).reason
        assert await output_of(runtime.session("s", agent="plain"), "text") == "text"


async def test_an_input_stored_before_the_type_is_still_a_duplicate_and_fails_its_turn():
    async with tenure.open(plain) as runtime:
        session = runtime.session("s")
        await session.create()
        await session.pause()
        await session.send("text", input_id="m")
    async with tenure.open(takes_orders) as runtime:
        session = runtime.session("s")
        assert (await session.send("text", input_id="m")).duplicate
        await session.resume()
        assert "The input does not fit" in (await session.result("m")).error


async def test_a_schedule_whose_content_does_not_fit_is_refused_and_the_old_one_stays():
    async with throwaway(takes_orders) as runtime:
        await runtime.schedule("nightly", Order(1), session="a", every=3600)
        for session in "ab":
            with pytest.raises(tenure.InvalidArgument, match="id: Field required"):
                await runtime.schedule("nightly", {}, session=session, every=3600)
        assert [each.session_id for each in await runtime.schedules()] == ["a"]


async def test_a_turn_that_sends_what_does_not_fit_is_told_and_an_answer_is_not_checked():
    async def sender(turn):
        await turn.send("shop", turn.input, agent="asks", priority=3)

    async def asks(turn: tenure.Turn[Order]):
        return await turn.ask("Which colour?")

    async with throwaway({"sender": sender, "asks": asks}) as runtime:
        assert "id: Field required" in (await outcome_of(runtime.session(), {})).error
        await output_of(runtime.session(), {"id": 1})
        shop = runtime.session("shop")
        await question(shop)
        [admitted] = await payloads(shop, "session.input.admitted")
        assert (await shop.send("red", as_answer=True)).status != "rejected"
        assert (await output(shop, admitted["input_id"]), admitted["priority"]) == ("red", 3)


class Aliased(BaseModel):
    order_id: int = Field(alias="orderId")
    scan: bytes


async def test_a_model_arrives_whole_also_through_crashes():
    sent, seen = Aliased(orderId=7, scan=b"abcd"), []

    async def agent(turn: tenure.Turn[Aliased]):
        seen.append(turn.input)
        return await turn.step("echo", str, turn.input.order_id)

    await crash_at_every_call(agent, sent)
    assert len(seen) > 1 and all(each == sent for each in seen)


@dataclass
class Booking:
    day: date
    price: Decimal


async def test_a_dataclass_with_dates_arrives_whole():
    async def agent(turn: tenure.Turn[Booking]):
        return turn.input == sent

    sent = Booking(date(2030, 1, 2), Decimal("9.90"))
    async with throwaway(agent) as runtime:
        assert await output_of(runtime.session(), sent) is True


released = threading.Event()
Stuck = Annotated[str, AfterValidator(lambda text: released.wait() and text)]
Fits = Annotated[str, Field(pattern="^fits$")]
Broken = Annotated[str, AfterValidator(lambda text: {}[text])]


async def test_a_validator_that_hangs_lets_no_input_in_until_it_answers(monkeypatch):
    async def stuck(turn: tenure.Turn[Stuck]):
        return turn.text

    monkeypatch.setattr(input_checks, "CHECK_TIMEOUT", 0.2)
    async with throwaway(stuck) as runtime:
        session = runtime.session()
        try:
            receipt = await session.send("hi", input_id="m")
        finally:
            released.set()
        assert (receipt.status, receipt.code) == ("rejected", "RATE_LIMITED")
        assert await runtime.sessions() == []
        monkeypatch.setattr(input_checks, "CHECK_TIMEOUT", CHECK_TIMEOUT)
        assert await output_of(session, "hi", input_id="m") == "hi"


@pytest.mark.parametrize("content", ["fits", "misfit"])
async def test_a_sub_agents_input_is_sent_again_until_it_has_been_checked(monkeypatch, content):
    checks, ran = [], []

    async def child(turn: tenure.Turn[Fits]):
        ran.append(len(checks))
        return turn.input

    async def parent(turn):
        return await turn.child("child", turn.text)

    async with throwaway({"parent": parent, "child": child}) as runtime:
        check = Runner.check_input

        def loses_the_first(runner, agent, content, done):
            checks.append(content)
            if len(checks) > 1:
                check(runner, agent, content, done)
            monkeypatch.setattr(input_checks, "CHECK_TIMEOUT", CHECK_TIMEOUT)

        monkeypatch.setattr(Runner, "check_input", loses_the_first)
        monkeypatch.setattr(input_checks, "CHECK_TIMEOUT", 0.05)
        result = await outcome_of(runtime.session(agent="parent"), content)
    if content == "fits":
        assert (result.output, ran) == ("fits", [2])
    else:
        assert "does not fit" in result.error and ran == []


async def test_a_parent_can_be_interrupted_while_its_sub_agents_input_is_unchecked(monkeypatch):
    async def child(turn: tenure.Turn[Fits]): ...

    async def parent(turn):
        return await turn.child("child", "fits")

    monkeypatch.setattr(input_checks, "CHECK_TIMEOUT", 0.05)
    monkeypatch.setattr(Runner, "check_input", lambda *_: None)
    async with throwaway({"parent": parent, "child": child}) as runtime:
        session = runtime.session("s", agent="parent")
        await session.send("go")
        await logged(session, "turn.suspended")
        await session.interrupt()
        await logged(session, "turn.ended")
        assert [each.id for each in await runtime.sessions()] == ["s"]


async def test_a_validator_that_raises_anything_rejects_the_input():
    async def broken(turn: tenure.Turn[Broken]):
        return turn.input

    async with throwaway(broken) as runtime:
        assert "KeyError" in (await runtime.session().send("hi")).reason


async def test_a_type_that_cannot_be_used_stops_the_start():
    @dataclass
    class Local:
        id: int

    async def hidden(turn: tenure.Turn[Local]): ...
    async def not_data(turn: tenure.Turn[Desk]): ...

    for agent, words in ((hidden, "cannot be found"), (not_data, "JSON cannot be read as")):
        with pytest.raises(tenure.CannotStart, match=words):
            async with throwaway(agent):
                pass
