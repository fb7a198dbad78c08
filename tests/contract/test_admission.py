"""Receipts, the four policies, steering and withdrawal."""

import asyncio
from collections import Counter

import pytest

import tenure
from tests.contract.cast import agent, echo, gated, refunder
from tests.support.sessions import log, output, output_of, payloads, question, replay

pytestmark = pytest.mark.asyncio(loop_scope="session")

QUEUE_MAX = 32


async def busy(start, world, agent=gated):
    """A session whose turn, for input `first`, is held at the gate."""
    session = start(agent)
    await session.send("first", input_id="first")
    await world.reached()
    return session


def refused(receipt, code):
    return (receipt.status, receipt.code) == ("rejected", code) and all(
        (receipt.reason, receipt.suggestion)
    )


async def ids(session, type):
    return [payload["input_id"] for payload in await payloads(session, f"session.input.{type}")]


@pytest.mark.parametrize("policy", ["queue", "reject", "interrupt", "coalesce"])
async def test_a_session_that_is_not_busy_starts_an_input_at_once(start, world, policy):
    session = start(gated)
    receipt = await session.send("hello", input_id="m1", policy=policy)
    assert receipt == tenure.Receipt("admitted", "m1")
    assert await ids(session, "admitted") == ["m1"]
    world.open()
    assert await session.result("m1") == tenure.Result("succeeded", ["hello"])


async def test_inputs_queue_by_default_and_run_in_order(start, world):
    session = await busy(start, world)
    for position, id in enumerate("abc", 1):
        assert await session.send(id, input_id=id) == tenure.Receipt("queued", id, False, position)
    assert (await session.snapshot()).queue == ["a", "b", "c"]
    assert await ids(session, "promoted") == ["first"]
    world.open()
    await session.result("c")
    assert world.lines() == [["first"], ["a"], ["b"], ["c"]]


async def test_a_rejected_input_is_not_stored_and_may_be_sent_again(start, world):
    session = await busy(start, world)
    assert refused(await session.send("early", input_id="m", policy="reject"), "CONFLICT")
    assert await ids(session, "admitted") == ["first"]
    with pytest.raises(tenure.NotFound):
        await session.result("m")
    world.open()
    await session.result("first")
    assert await output_of(session, "late", input_id="m", policy="reject") == ["late"]


async def test_an_interrupting_input_cancels_drops_and_runs_next_even_past_a_full_queue(
    start, world
):
    session = await busy(start, world)
    waiting = await asyncio.gather(*(session.send(number) for number in range(QUEUE_MAX)))
    receipt = await session.send("now", input_id="now", policy="interrupt")
    assert receipt == tenure.Receipt("queued", "now", position=1)
    assert (await session.result("first")).outcome == "cancelled"
    results = await asyncio.gather(*(session.result(each.input_id) for each in waiting))
    assert {result.outcome for result in results} == {"dropped"}
    assert sorted(await ids(session, "dropped")) == sorted(each.input_id for each in waiting)
    world.open()
    assert await output(session, "now") == ["now"]
    assert world.lines() == [["first"], ["now"]]


async def test_an_interrupting_input_cancels_open_approvals(start, world):
    session = start(refunder)
    await session.send("old", input_id="old")
    old = await question(session)
    await session.send("new", policy="interrupt")
    assert (await session.result("old")).outcome == "cancelled"
    assert (await question(session)).preview == {"order": "new"}
    with pytest.raises(tenure.Conflict):
        await session.approve(old.id)
    assert world.lines() == []


async def test_coalesced_inputs_share_one_turn_and_its_result(start, world):
    session = await busy(start, world)
    sent = [("a1", "coalesce", "a"), ("q", "queue", "a"), ("b1", "coalesce", "b")]
    sent += [("a2", "coalesce", "a"), ("a3", "coalesce", "a")]
    receipts = [
        await session.send(id, input_id=id, policy=policy, coalesce_key=key)
        for id, policy, key in sent
    ]
    assert [(each.status, each.merged_into) for each in receipts] == [
        *[("queued", None)] * 3,
        *[("coalesced", "a1")] * 2,
    ]
    world.open()
    await session.result("b1")
    assert world.lines() == [["first"], ["a1", "a2", "a3"], ["q"], ["b1"]]
    for id in ("a1", "a2", "a3"):
        assert await output(session, id) == ["a1", "a2", "a3"]
    again = await session.send("a2", input_id="a2")
    assert again == tenure.Receipt("coalesced", "a2", duplicate=True, merged_into="a1")


async def test_a_full_queue_is_rate_limited_with_one_event_for_the_episode(start, world):
    session = await busy(start, world)
    await asyncio.gather(*(session.send(number) for number in range(QUEUE_MAX)))
    for _ in range(3):
        receipt = await session.send("one too many")
        assert refused(receipt, "RATE_LIMITED") and receipt.retry_after_ms > 0
    assert len(await payloads(session, "session.queue.backpressure")) == 1


async def test_of_500_sends_at_once_one_runs_and_the_rest_wait_or_are_refused(start, world):
    session = start(gated)
    receipts = await asyncio.gather(*(session.send(number) for number in range(500)))
    statuses = Counter(receipt.status for receipt in receipts)
    assert statuses == {"admitted": 1, "queued": QUEUE_MAX, "rejected": 499 - QUEUE_MAX}
    await world.reached()
    assert len(world.lines()) == 1
    world.open()
    taken = [(each.position or 0, n) for n, each in enumerate(receipts) if not each.code]
    await session.result(receipts[max(taken)[1]].input_id)
    assert world.lines() == [[number] for _, number in sorted(taken)]
    edges = [e.type for e in await log(session) if e.type in ("turn.started", "turn.ended")]
    assert edges == ["turn.started", "turn.ended"] * (QUEUE_MAX + 1)


async def test_one_id_sent_100_times_at_once_is_admitted_once(start, world):
    session = start(gated)
    world.open()
    receipts = await asyncio.gather(*(session.send("hi", input_id="m") for _ in range(100)))
    assert {receipt.status for receipt in receipts} == {"admitted"}
    assert sum(receipt.duplicate for receipt in receipts) == 99
    await session.result("m")
    assert (await ids(session, "admitted"), world.lines()) == (["m"], [["hi"]])


async def test_a_known_id_takes_only_the_same_content(start):
    session = start(echo)
    await output_of(session, {"a": 1, "b": 2}, input_id="m")
    assert (await session.send({"b": 2, "a": 1}, input_id="m")).duplicate
    assert refused(await session.send({"a": 1, "b": 3}, input_id="m"), "CONFLICT")
    assert await output(session, "m") == {"a": 1, "b": 2}


@agent
async def looks_around(turn, world):
    await world.wait()
    history = [past.inputs for past in await turn.history()]
    return [turn.inputs, turn.text, history, await turn.steering()]


async def test_an_input_is_invisible_to_the_agent_until_it_is_promoted(start, world):
    session = await busy(start, world, looks_around)
    await session.send("second", input_id="second")
    await session.send("third")
    world.open()
    assert await output(session, "first") == [["first"], "first", [], []]
    assert await output(session, "second") == [["second"], "second", [["first"]], []]


async def test_a_withdrawn_input_is_never_seen(start, world):
    session = await busy(start, world)
    await session.send("never mind", input_id="m")
    await session.withdraw("m")
    assert (await session.result("m")).outcome == "dropped"
    with pytest.raises(tenure.Conflict):
        await session.withdraw("first")
    with pytest.raises(tenure.NotFound):
        await session.withdraw("never sent")
    world.open()
    await output_of(session, "last")
    assert world.lines() == [["first"], ["last"]]


async def test_a_withdrawal_that_races_its_promotion_either_drops_or_is_refused(start, world):
    async def race(session, delay):
        await session.send("ahead")
        await session.send(session.id, input_id="m")
        await asyncio.sleep(delay)
        try:
            await session.withdraw("m")
        except tenure.Conflict:
            expected = "succeeded", 1
        else:
            expected = "dropped", 0
        outcome = (await session.result("m")).outcome
        await output_of(session, "behind")
        assert (outcome, world.lines().count([session.id])) == expected

    world.open()
    await asyncio.gather(*(race(start(gated), number / 1000) for number in range(10)))


@agent
async def steered(turn, world):
    if turn.text != "first":
        return turn.text
    await world.wait()
    heard = await turn.steering()
    await world.wait("after reading")
    return heard


async def test_steering_that_is_read_is_recorded_and_what_is_not_runs_next(runtime, start, world):
    session = await busy(start, world, steered)
    await session.send("queued", input_id="queued")
    read = await session.steer("left")
    world.open()
    await world.reached("after reading")
    unread = await session.steer("too late")
    await replay(runtime, session, world, "after reading")
    assert await output(session, "first") == await output(session, read.input_id) == ["left"]
    assert await output(session, unread.input_id) == "too late"
    await session.result("queued")
    assert await ids(session, "promoted") == ["first", read.input_id, unread.input_id, "queued"]


async def test_a_caller_that_stops_waiting_cancels_nothing(start, world):
    session = await busy(start, world)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(session.result("first"), 0.02)
    world.open()
    assert await output(session, "first") == ["first"]
