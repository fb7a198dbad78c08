"""An effect is never repeated, or called done, on a guess."""

import asyncio

import pytest
from pydantic import BaseModel

import tenure
from tests.contract.cast import agent
from tests.support.sessions import (
    logged,
    outcome_of,
    output,
    output_of,
    path_of,
    payloads,
    question,
    questions,
    replay,
)

pytestmark = pytest.mark.asyncio(loop_scope="session")


@agent
async def pays_slowly(turn, world):
    async def pay():
        world.write(tenure.action_id())
        await world.wait("paying")
        return "paid"

    paid = await turn.effect("pay", pay)
    await world.wait()
    return paid


async def test_an_effect_commits_its_intent_first_and_runs_once(runtime, start, world):
    session = start(pays_slowly)
    await session.send("go", input_id="m")
    await world.reached("paying")
    [intent] = await payloads(session, "item.started")
    assert await payloads(session, "item.completed") == []
    world.open("paying")
    await replay(runtime, session, world)
    assert await output(session, "m") == "paid"
    assert world.lines() == [intent["action_id"]]


async def test_no_two_turns_or_sessions_share_an_action_id(start, world):
    world.open_all()
    first, second = start(pays_slowly), start(pays_slowly)
    for session in (first, first, second):
        await output_of(session)
    assert len(set(world.lines())) == 3


async def test_an_old_attempts_running_effect_is_settled_by_its_own_result(runtime, start, world):
    session = start(pays_slowly)
    await session.send("go", input_id="m")
    await world.reached("paying")
    await runtime.kill(path_of(session))
    await logged(session, "session.recovery.completed")
    world.open_all()
    assert await output(session, "m") == "paid"
    assert len(world.lines()) == 1
    assert await payloads(session, "item.needs_confirmation") == []


async def test_an_effect_cut_off_by_a_cancel_stays_listed_and_reopens_nothing(start, world):
    session = start(pays_slowly)
    await session.send("go", input_id="m")
    await world.reached("paying")
    await session.interrupt()
    assert (await session.result("m")).outcome == "cancelled"
    doubt = await question(session)
    assert doubt.runs_again == "no"
    await session.close()
    answered = await session.resolve(doubt.id, "retry", reason="The bank has no trace.")
    assert (answered.runs_again, answered.reason) == ("no", "The bank has no trace.")
    (cleared,) = await payloads(session, "item.cleared")
    assert (cleared["note"], cleared["action_id"]) == (answered.reason, doubt.action_id)
    snapshot = await session.snapshot()
    assert (snapshot.state, snapshot.pending, len(world.lines())) == ("COMPLETED", [], 1)


class Refund(BaseModel):
    id: int


@agent
async def unsure_at_first(turn, world):
    """The input says whether the effect is idempotent, and what its reconcile read finds."""

    def refund(order) -> Refund:
        world.write(tenure.action_id())
        if len(world.lines()) == 1:
            raise tenure.Uncertain("The line went dead.")
        return Refund(id=2)

    def reconcile(action_id):
        world.write(action_id, "reconciled")
        return {"done": tenure.Done(Refund(id=1)), "no idea": None}[turn.text]

    how = {"plain": {}, "idempotent": {"idempotent": True}}.get(turn.text, {"reconcile": reconcile})
    try:
        return (await turn.effect("refund", refund, "order 7", **how)).id
    except tenure.EffectFailed:
        return "EffectFailed"


@pytest.mark.parametrize(
    ("verdict", "result", "expected", "runs"),
    [("done", {"id": 9}, 9, 1), ("retry", None, 2, 2), ("fail", None, "EffectFailed", 1)],
)
async def test_a_person_settles_an_uncertain_effect(
    runtime, start, world, verdict, result, expected, runs
):
    session = start(unsure_at_first)
    await session.send("plain", input_id="m")
    doubt = await question(session)
    assert (doubt.kind, doubt.name, doubt.preview) == ("confirmation", "refund", ["order 7"])
    assert doubt in await runtime.pending()
    assert (await session.snapshot()).state == "WAITING_APPROVAL"
    await session.resolve(doubt.id, verdict, result=result)
    assert await output(session, "m") == expected
    await session.resolve(doubt.id, verdict, result=result)
    with pytest.raises(tenure.Conflict):
        await session.resolve(doubt.id, "done", result={"id": 10})
    assert world.lines() == [doubt.action_id] * runs


async def test_a_result_that_does_not_fit_is_refused_or_asked_for_again(start):
    session = start(unsure_at_first)
    await session.send("plain", input_id="m")
    first = await question(session)
    for wrong_shape in (None, "9", {"number": 9}):
        with pytest.raises(tenure.InvalidArgument):
            await session.resolve(first.id, "done", result=wrong_shape)
    await session.resolve(first.id, "done", result={"id": "nine"})
    second = await question(session)
    assert second.id != first.id
    await session.resolve(second.id, "done", result={"id": 9})
    assert await output(session, "m") == 9


async def test_an_uncertain_idempotent_effect_runs_again_under_its_action_id(start, world):
    assert await output_of(start(unsure_at_first), "idempotent") == 2
    first, second = world.lines()
    assert first == second


async def test_an_uncertain_effect_that_reconcile_finds_is_done(start, world):
    assert await output_of(start(unsure_at_first), "done") == 1
    assert world.lines("reconciled") == world.lines()


@pytest.mark.parametrize("finding", ["no idea", "an exception"])
async def test_a_reconcile_read_that_cannot_tell_asks_a_person(start, world, finding):
    session = start(unsure_at_first)
    await session.send(finding)
    assert (await question(session)).kind == "confirmation"
    assert len(world.lines()) == 1


@agent
async def outlives_its_timeout(turn, world):
    def pay():
        world.block()
        return world.write("paid")

    return await turn.effect("pay", pay, timeout=0.05, reconcile=lambda id: tenure.NotDone)


@pytest.mark.parametrize("meanwhile", ["nothing", "a person says retry"])
async def test_an_effect_that_lands_after_its_timeout_is_not_run_again(start, world, meanwhile):
    session = start(outlives_its_timeout)
    await session.send("go", input_id="m")
    doubt = await question(session)
    if meanwhile != "nothing":
        await session.resolve(doubt.id, "retry")
    world.open()
    assert await output(session, "m") == "paid"
    assert world.lines() == ["paid"]
    await questions(session, 0)


@agent
async def insists(turn, world):
    """Calls again in its own loop. The input says how the first call fails."""

    def pay(amount):
        if world.count("calls") == 1 and turn.text == "not done":
            raise tenure.NotDone("Connection refused.")
        world.write(amount)
        if len(world.lines("calls")) == 1:
            raise TimeoutError("Read timed out.")

    while True:
        try:
            return await turn.effect("pay", pay, 10, idempotent=turn.text == "idempotent")
        except (TimeoutError, tenure.NotDone):
            if turn.text == "give up":
                raise
            await asyncio.sleep(0)


async def test_calling_again_after_an_error_that_may_hide_a_reply_needs_confirmation(start, world):
    session = start(insists)
    await session.send("go", input_id="m")
    doubt = await question(session)
    assert (doubt.kind, world.lines()) == ("confirmation", [10])
    await session.resolve(doubt.id, "done", result="found it")
    assert (await output(session, "m"), world.lines()) == ("found it", [10])


async def test_a_retry_of_a_turn_that_such_an_error_failed_needs_confirmation(start, world):
    session = start(insists)
    assert "Read timed out." in (await outcome_of(session, "give up")).error
    receipt = await session.retry()
    doubt = await question(session)
    assert world.lines() == [10]
    await session.resolve(doubt.id, "retry")
    await output(session, receipt.input_id)
    assert world.lines() == [10, 10]


@pytest.mark.parametrize(("failure", "lines"), [("not done", [10]), ("idempotent", [10, 10])])
async def test_an_effect_that_is_safe_to_repeat_needs_no_confirmation(start, world, failure, lines):
    await output_of(start(insists), failure)
    assert world.lines() == lines


@agent
async def returns_nan(turn, world):
    def pay():
        world.write("paid")
        return {"rate": float("nan")}

    await turn.effect("pay", pay)


async def test_an_effect_that_returns_nan_fails_clearly_and_counts_as_run(start, world):
    session = start(returns_nan)
    failure = await outcome_of(session)
    assert failure.outcome == "failed" and "NaN" in failure.error and "has run" in failure.error
    assert await session.result((await session.retry()).input_id) == failure
    assert world.lines() == ["paid"]
