"""Signals, questions and messages in races, retries, replays and changes of code."""

import asyncio
from contextlib import suppress
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel, field_validator

import tenure
from tenure.kernel.rules import signals
from tenure.testing import crash_at_every_call
from tests.replay.people import Deploys, asked, started, suspended
from tests.support.sessions import outcome_of, output, output_of, payloads, question, reaches
from tests.support.waiting import eventually


async def unread(session):
    return (await session.snapshot()).unread_signals


# ---- Signals ----


async def test_signals_come_oldest_first_and_a_timeout_of_zero_only_looks(opened):
    async def agent(turn):
        got = []
        try:
            while True:
                got.append(await turn.receive("n", timeout=0))
        except TimeoutError:
            return got

    async with opened(agent) as runtime:
        session = runtime.session()
        for name, value in ("n", 1), ("other", 0), ("n", 2):
            await session.signal(name, value, id=f"{value % 2}")
        assert [await output_of(session), await output_of(session)] == [[1, 2], []]
        assert await unread(session) == {"other": 1}
        assert await unread(await session.fork()) == {}


async def own_timeout(turn):
    return await turn.receive("paid", timeout=60)


async def asyncio_timeout(turn):
    async with asyncio.timeout(60):
        return await turn.receive("paid")


async def race_with_a_sleep(turn):
    tasks = [asyncio.create_task(each) for each in (turn.receive("paid"), turn.sleep(60))]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    if tasks[0].done():
        return tasks[0].result()
    raise TimeoutError  # It leaves the receive running.


@pytest.mark.parametrize("wait", [own_timeout, asyncio_timeout, race_with_a_sleep])
@pytest.mark.parametrize("in_time", [True, False])
async def test_whichever_is_committed_first_wins_and_a_late_signal_stays(opened, wait, in_time):
    async def agent(turn):
        try:
            return await wait(turn)
        except TimeoutError:
            return "late"

    async with opened(agent) as runtime:
        session = await started(runtime)
        await suspended(session)
        await session.pause()  # Both are then on record before the agent hears of either.
        await runtime.advance(0 if in_time else 61)
        await session.signal("paid", 5)
        await runtime.advance(61)
        await session.resume()
        assert await output(session, "m") == (5 if in_time else "late")
        assert await unread(session) == ({} if in_time else {"paid": 1})
        assert in_time or await output_of(session) == 5


async def test_an_interrupted_turn_leaves_a_later_signal_to_the_next(opened):
    async with opened(own_timeout) as runtime:
        session = await started(runtime)
        await suspended(session)
        await asyncio.gather(session.interrupt(), session.signal("paid", 5))
        assert (await session.result("m")).outcome == "cancelled"
        assert await output_of(session) == 5


async def test_a_retry_gets_past_a_signal_that_does_not_fit_once_the_code_catches_it(opened):
    orders, caught = [], []

    async def agent(turn):
        await turn.effect("order", orders.append, 1)
        while True:
            with suppress(*caught):
                return await turn.receive("paid", type=int)

    async with opened(agent) as runtime:
        session = runtime.session()
        for value in ("abc", 7):
            await session.signal("paid", value)
        assert (await outcome_of(session, "buy")).outcome == "failed"
        assert (await session.result((await session.retry()).input_id)).outcome == "failed"
        caught.append(tenure.InvalidArgument)
        assert await output(session, (await session.retry()).input_id) == 7
    assert orders == [1]


async def test_a_retry_gets_its_signal_again_and_waits_anew_after_a_timeout(opened):
    seen = []

    async def agent(turn):
        seen.append(await turn.receive("first"))
        return await turn.receive("second", timeout=60)

    async with opened(agent) as runtime:
        session = await started(runtime)
        for value in 1, 2:
            await session.signal("first", value, id=str(value))
        await eventually(lambda: seen)
        await suspended(session)
        await runtime.advance(61)
        assert "No signal 'second' came in time" in (await session.result("m")).error
        [ended] = await payloads(session, "turn.ended")
        assert ended["signals"] == [{"name": "first", "id": "1"}]
        retry = await session.retry()
        await suspended(session)
        await session.signal("second", "at last")
        assert (await output(session, retry.input_id), set(seen)) == ("at last", {1})
        assert await unread(session) == {"first": 1}


async def test_a_session_refuses_signals_past_its_limit_but_for_an_awaited_one(opened, monkeypatch):
    monkeypatch.setattr(signals, "UNREAD_MAX", 1)
    async with opened(own_timeout) as runtime:
        session = await started(runtime)
        await session.signal("noise", id="1")
        await session.signal("noise", id="1")
        with pytest.raises(tenure.RateLimited):
            await session.signal("noise")
        with pytest.raises(tenure.InvalidArgument, match="larger"):
            await session.signal("paid", "x" * 2**20)
        await suspended(session)
        await session.signal("paid", 5)
        assert await output(session, "m") == 5
        await session.close()
        with pytest.raises(tenure.Conflict):
            await session.signal("paid")


# ---- Questions ----


class Booking(BaseModel):
    day: date
    meal: Literal["fish", "tofu"] = "tofu"

    @field_validator("day")
    @classmethod
    def open_that_day(cls, day):
        if day.weekday() == 0:
            raise ValueError("we are closed on Mondays")
        return day


async def test_what_only_the_type_refuses_is_asked_again_with_the_first_deadline(opened):
    async def agent(turn):
        return (await turn.ask("When?", type=Booking, timeout=60)).day.year

    async with opened(agent) as runtime:
        session = await started(runtime)
        first = await asked(session)
        for misfit in "soon", {}, {"day": "never"}, {"day": "2030-01-02", "meal": "pork"}:
            with pytest.raises(tenure.InvalidArgument, match="still open"):
                await session.answer(first.id, misfit)
        await runtime.advance(30)
        await session.answer(first.id, {"day": "2030-01-07"})
        second = await asked(session)
        assert "closed on Mondays" in second.reason
        assert second.expires_at == pytest.approx(first.expires_at, abs=15)
        await session.answer(second.id, Booking(day=date(2031, 1, 1)))
        assert await output(session, "m") == 2031


@pytest.mark.parametrize("own", [True, False])
async def test_an_answer_after_the_timeout_is_refused_and_a_message_then_queues(opened, own):
    async def agent(turn):
        if turn.number > 1:
            return turn.text
        try:
            async with asyncio.timeout(None if own else 60):
                return await turn.ask("Who?", timeout=60 if own else None)
        except TimeoutError:
            return "no one"

    async with opened(agent) as runtime:
        session = await started(runtime)
        late = await asked(session)
        await session.pause()
        await runtime.advance(61)
        await session.send("Ada", input_id="n", as_answer=True)
        with pytest.raises(tenure.Conflict):
            await session.answer(late.id, "Ada")
        await session.resume()
        assert [await output(session, id) for id in "mn"] == ["no one", "Ada"]


async def test_the_next_message_answers_a_sub_agent_and_never_a_question_for_staff(opened):
    async def top(turn):
        if turn.number > 1:
            return turn.text
        return [await turn.child(clerk, None), await turn.ask("Discount?", to="staff")]

    async def clerk(turn):
        return await turn.ask("Name?")

    async def is_relayed():
        return (await session.snapshot()).text_question

    async with opened({"top": top, "clerk": clerk}) as runtime:
        session = await started(runtime)
        await eventually(is_relayed)
        await session.send("Ada", as_answer=True)
        for_staff = await question(session)
        await session.send("90%", input_id="n", as_answer=True)
        await session.answer(for_staff.id, "5%")
        assert [await output(session, id) for id in "mn"] == [["Ada", "5%"], "90%"]


async def test_a_reworded_question_takes_the_place_of_the_open_one(replaying):
    async def ask(turn, text):
        return (await asyncio.gather(turn.ask(text), turn.sleep(60)))[0]

    agent = Deploys(lambda turn: ask(turn, "Name?"))
    async with replaying(agent) as runtime:
        session = await started(runtime)
        await asked(session)
        await agent.deploy(runtime, lambda turn: ask(turn, "Your name?"))
        await runtime.advance(61)
        assert (await asked(session, "Your name?")) == await question(session)
        await session.send("Ada", as_answer=True)
        assert await output(session, "m") == "Ada"


async def test_a_new_version_asks_a_reworded_question_and_is_held_by_a_lost_signal(home):
    async def first(turn):
        return await (turn.ask("Name?") if turn.session_id == "asks" else turn.receive("paid"))

    async def second(turn):
        return await (turn.ask("Your name?") if turn.session_id == "asks" else turn.receive("new"))

    async with tenure.open({"default": first}, home=home, app_version="1") as runtime:
        for id in "asks", "receives":
            await runtime.session(id).send("go", input_id="m")
            await suspended(runtime.session(id))
            await runtime.session(id).pause()
        await runtime.session("asks").send("Bob", as_answer=True)
        await runtime.session("receives").signal("paid", 5)
    async with tenure.open({"default": second}, home=home, app_version="2") as runtime:
        asks, receives = runtime.session("asks"), runtime.session("receives")
        for session in asks, receives:
            await session.resume()
        await asks.answer((await asked(asks, "Your name?")).id, "Ada")
        assert await output(asks, "m") == "Ada"
        await reaches(receives, "PAUSED")
    async with tenure.open({"default": first}, home=home, app_version="1") as runtime:
        assert await output(runtime.session("receives"), "m") == 5


@pytest.mark.parametrize("kind", [object(), asyncio.Lock])
async def test_a_type_that_json_cannot_give_is_refused_before_anyone_is_asked(replaying, kind):
    async with replaying(lambda turn: turn.ask("What?", type=kind)) as runtime:
        assert "JSON cannot be read as" in (await outcome_of(runtime.session())).error


# ---- Between sessions ----


async def test_senders_wait_for_room_and_any_other_refusal_is_raised(replaying):
    async def sender(turn):
        for number in range(3):
            await turn.send("inbox", number, agent="inbox")
        await turn.send("closed", "hello")

    async def inbox(turn):
        return [turn.inputs[0], await turn.receive("go on")]

    async def held_up():
        return "Room in the session" in (await session.snapshot()).waiting_for

    async with replaying({"sender": sender, "inbox": inbox}, queue_max=1) as runtime:
        await runtime.session("closed").create()
        await runtime.session("closed").close()
        session, other = await started(runtime), runtime.session("inbox")
        await eventually(held_up)
        for value in "abc":
            await other.signal("go on", value)
        assert "Conflict: The session is COMPLETED" in (await session.result("m")).error
        assert (await session.result((await session.retry()).input_id)).outcome == "failed"
        admitted = await payloads(other, "session.input.admitted")
        outputs = [await output(other, each["input_id"]) for each in admitted]
        assert outputs == [[0, "a"], [1, "b"], [2, "c"]]


async def test_a_message_stays_in_its_tenant(replaying):
    async with replaying(lambda turn: turn.signal("other", "hello")) as runtime:
        await output_of(runtime.tenant("acme").session())
        assert await unread(runtime.tenant("acme").session("other")) == {"hello": 1}
        assert await runtime.sessions() == []


async def test_no_crash_shows_in_an_agent_that_asks_receives_and_sends():
    async def agent(turn):
        if turn.session_id == "audit":
            return None
        amount = await turn.ask("How much?", type=int)
        await turn.send("audit", amount)
        return [amount, await turn.receive("paid")]

    trials = await crash_at_every_call(
        agent, "go", answer=lambda asked: 5, signals=[("paid", "in full")]
    )
    assert len(trials) > 5 and all(each.result.output == [5, "in full"] for each in trials)


async def test_a_typed_agent_takes_any_answer_and_refuses_a_message_that_does_not_fit(replaying):
    async def sender(turn):
        await turn.send("table", {"day": "2030-01-02"}, agent="books")
        await turn.send("table", {"day": "never"})

    async def books(turn: tenure.Turn[Booking]):
        return await turn.ask("Name?")

    async with replaying({"sender": sender, "books": books}) as runtime:
        table = runtime.session("table", agent="books")
        await runtime.session("table").signal("early")
        assert "day" in (await outcome_of(runtime.session())).error
        await question(table)
        assert await output_of(table, "Ada", as_answer=True) == "Ada"
        assert len(await payloads(table, "session.input.admitted")) == 2
