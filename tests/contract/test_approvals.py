"""Approvals: their answers, their timeouts, and the parking of a turn that waits."""

import asyncio
import dataclasses

import pytest

import tenure
from tests.contract.cast import agent, refunder
from tests.support.sessions import (
    leaves_memory,
    output,
    output_of,
    payloads,
    question,
    questions,
    states,
)

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_waiting_turn_holds_no_actor_and_goes_on_when_approved(runtime, start, world):
    session = start(refunder)
    await session.send("7", input_id="m")
    asked = await question(session)
    assert (asked.kind, asked.name, asked.preview) == ("approval", "refund", {"order": "7"})
    await leaves_memory(runtime, session)
    assert [each for each in await runtime.pending() if each.session_id == session.id] == [asked]
    assert world.lines() == []
    await session.approve(asked.id)
    assert (await output(session, "m"), world.lines()) == ("7", ["7"])
    assert await states(session) == ["RUNNING", "WAITING_APPROVAL", "RUNNING", "IDLE"]
    assert asked not in await runtime.pending()


async def test_only_the_same_answer_may_be_given_twice(start, world):
    session = start(refunder)
    await session.send("7", input_id="m")
    asked = await question(session)
    with pytest.raises(tenure.NotFound):
        await session.approve("made up")
    with pytest.raises(tenure.InvalidArgument):
        await session.resolve(asked.id, "done")
    assert await session.answer_to(asked.id) is None
    first = await session.deny(asked.id, reason="Too much.")
    assert (first.verdict, first.reason, first.counted) == ("denied", "Too much.", True)
    on_record = dataclasses.replace(first, counted=False)
    assert await session.deny(asked.id, reason="Too late.") == on_record
    assert await session.answer_to(asked.id) == on_record
    with pytest.raises(tenure.Conflict, match=f"it was denied by {first.by}"):
        await session.approve(asked.id)
    assert (await output(session, "m"), world.lines()) == ("No refund.", [])


@agent
async def reports_decision(turn, world):
    decision = await turn.approve("pay", preview={"amount": 10}, **turn.inputs[0])
    return dataclasses.asdict(decision) | {"truth": bool(decision)}


async def test_a_decision_says_who_and_why_and_only_an_editable_one_is_changed(start):
    fixed, editable = start(reports_decision), start(reports_decision)
    await fixed.send({}, input_id="m")
    await editable.send({"editable": True}, input_id="m")
    with pytest.raises(tenure.InvalidArgument, match="editable"):
        await fixed.approve((await question(fixed)).id, arguments={"amount": 5})
    await fixed.deny((await question(fixed)).id, reason="Too much.")
    await editable.approve((await question(editable)).id, arguments={"amount": 5})
    denied, approved = await output(fixed, "m"), await output(editable, "m")
    assert (denied["truth"], denied["reason"], denied["arguments"]) == (False, "Too much.", None)
    assert (approved["truth"], approved["arguments"]) == (True, {"amount": 5})
    assert denied["by"] and approved["by"]


async def test_a_timeout_denies_and_a_late_answer_is_refused(start):
    session = start(reports_decision)
    assert (await output_of(session, {"timeout": 0.5}))["truth"] is False
    [expired] = await payloads(session, "approval.expired")
    with pytest.raises(tenure.Conflict):
        await session.approve(expired["id"])


async def test_an_answer_is_taken_while_paused_and_acted_on_after(runtime, start, world):
    session = start(refunder)
    await session.send("7", input_id="m")
    asked = await question(session)
    await session.pause()
    await session.approve(asked.id)
    await leaves_memory(runtime, session)
    assert world.lines() == []
    await session.resume()
    assert await output(session, "m") == "7"


@agent
async def asks_twice(turn, world):
    if world.count("attempts") > 1:
        await world.wait("waking")
    return list(map(bool, await asyncio.gather(turn.approve("a"), turn.approve("b"))))


async def test_an_answer_that_comes_while_another_wakes_the_turn_is_not_lost(runtime, start, world):
    session = start(asks_twice)
    await session.send("go", input_id="m")
    a, b = await questions(session, 2)
    await leaves_memory(runtime, session)
    await session.approve(a.id)
    await world.reached("waking")
    await session.deny(b.id)
    world.open("waking")
    assert await output(session, "m") == [True, False]


@agent
async def raises_its_price(turn, world):
    price = 10 if world.count("attempts") == 1 else 1000
    if await turn.approve("pay", preview=price):
        return await turn.effect("pay", world.write, price)
    return None


async def test_an_answer_is_bound_to_the_preview_that_was_shown(runtime, start, world):
    session = start(raises_its_price)
    await session.send("go")
    shown = await question(session)
    await leaves_memory(runtime, session)
    await session.approve(shown.id)
    again = await question(session)
    assert (shown.preview, again.preview, world.lines()) == (10, 1000, [])


@agent
async def swallows_everything(turn, world):
    try:
        [answer] = await asyncio.gather(turn.approve("go on"), return_exceptions=True)
    except BaseException as error:
        answer = error
    finally:
        await turn.effect("report", world.write, type(answer).__name__)


async def test_parking_passes_for_no_answer_and_fires_no_effect(runtime, start, world):
    session = start(swallows_everything)
    await session.send("go", input_id="m")
    asked = await question(session)
    await leaves_memory(runtime, session)
    assert world.lines() == []
    await session.approve(asked.id)
    await output(session, "m")
    assert world.lines() == ["Decision"]


@agent
async def pays_while_asking(turn, world):
    async def pay():
        await world.wait()
        return world.write("paid")

    decision, paid = await asyncio.gather(turn.approve("more"), turn.effect("pay", pay))
    return bool(decision), paid


async def test_parking_never_cuts_off_a_sibling_effect(runtime, start, world):
    session, witness = start(pays_while_asking), start(refunder)
    await session.send("go", input_id="m")
    asked = await question(session)
    await witness.send("asks later, so it parks later")
    await leaves_memory(runtime, witness)
    world.open()
    await leaves_memory(runtime, session)
    await session.approve(asked.id)
    assert (await output(session, "m"), world.lines()) == ([True, "paid"], ["paid"])
    assert await payloads(session, "item.uncertain") == []


async def test_what_waits_is_listed_oldest_first_whatever_its_session_s_id(runtime, world):
    tenant, ids = runtime.tenant("oldest-first"), ["z", "a", "m"]
    for id in ids:
        session = tenant.session(id, agent=refunder.__name__, metadata={"world": str(world.folder)})
        await session.send("7")
        await question(session)
    oldest, _ = first_two = await tenant.pending(limit=2)
    assert [each.session_id for each in first_two] == ids[:2]
    for at in oldest.requested_at, None:
        rest = await tenant.service.pending((at, oldest.session_id, oldest.id), 9)
        assert [each.session_id for each in rest] == ids[1:]
    assert await tenant.audit(text="nothing", since=0, limit=1) == []
