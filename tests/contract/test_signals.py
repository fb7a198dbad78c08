"""Signals, questions, and what one session sends to another."""

import asyncio
from dataclasses import dataclass

import pytest

import tenure
from tests.contract.cast import agent
from tests.support.sessions import leaves_memory, outcome_of, output, output_of, payloads, question
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="session")


@dataclass
class Payment:
    cents: int


@agent
async def awaits_payment(turn, world):
    payment = await turn.receive("paid", type=Payment)
    return [payment.cents, turn.metadata is not None]


async def awaits(session, *names):
    async def waiting():
        return (await session.snapshot()).awaited_signals == list(names)

    await eventually(waiting)


async def test_a_signal_wakes_a_parked_turn_and_its_id_counts_once(runtime, start):
    session = start(awaits_payment)
    await session.send("go", input_id="m")
    await awaits(session, "paid")
    await leaves_memory(runtime, session)
    for _ in range(2):
        await session.signal("paid", Payment(5), id="evt")
    assert await output(session, "m") == [5, True]
    await leaves_memory(runtime, session)
    await session.signal("paid", {"cents": 5}, id="evt")
    with pytest.raises(tenure.Conflict, match="another value"):
        await session.signal("paid", {"cents": 6}, id="evt")
    assert (await session.snapshot()).unread_signals == {}


async def test_early_signals_wait_for_the_sessions_agent_and_a_misfit_blocks_none(runtime, start):
    session = start(awaits_payment)
    webhook = runtime.session(session.id)
    await webhook.signal("paid", {"cents": "many"}, id="bad")
    await webhook.signal("paid", {"cents": 7})
    failed = await outcome_of(session)
    assert failed.outcome == "failed" and "cents" in failed.error
    [ended] = await payloads(session, "turn.ended")
    assert ended["signals"] == [{"name": "paid", "id": "bad"}]
    assert await output_of(session) == [7, True]


@agent
async def asks_name_and_amount(turn, world):
    name = await turn.ask("What is your name?")
    payment = await turn.ask(f"How much, {name}?", type=Payment, to="staff")
    return [name, payment.cents]


async def test_a_question_takes_the_next_message_or_only_an_answer_that_fits(runtime, start):
    session = start(asks_name_and_amount)
    await session.send("go", input_id="m")
    first = await question(session)
    assert (first.kind, first.preview, first.to) == ("question", "What is your name?", "user")
    await leaves_memory(runtime, session)
    receipts = [await session.send("Ada", input_id="n", as_answer=True) for _ in range(2)]
    assert [each.duplicate for each in receipts] == [False, True]
    second = await question(session)
    assert (second.preview, second.schema["required"]) == ("How much, Ada?", ["cents"])
    with pytest.raises(tenure.InvalidArgument, match="cents"):
        await session.answer(second.id, {"cents": "many"})
    assert second in await runtime.pending()
    await session.answer(second.id, Payment(3))
    assert await output(session, "m") == await output(session, "n") == ["Ada", 3]
    await session.answer(second.id, {"cents": 3})
    with pytest.raises(tenure.Conflict):
        await session.answer(second.id, {"cents": 4})


@agent
async def tells_another(turn, world):
    to = f"{turn.session_id}-other"
    await turn.signal(to, "paid", Payment(9))
    receipt = await turn.send(to, "go", agent="awaits_payment", metadata=turn.metadata)
    await turn.receive("carry on")
    return receipt.input_id


async def test_an_input_and_a_signal_reach_another_session_once(runtime, start):
    session = start(tells_another)
    other = runtime.session(f"{session.id}-other")
    await session.send("go", input_id="m")
    await awaits(session, "carry on")
    await asyncio.gather(leaves_memory(runtime, session), leaves_memory(runtime, other))
    await session.signal("carry on")
    assert await output(other, await output(session, "m")) == [9, True]
    snapshot = await other.snapshot()
    assert (snapshot.turns, snapshot.queue, snapshot.unread_signals) == (1, [], {})
