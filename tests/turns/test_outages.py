"""A session that an outage has paused resumes by itself, unless a person has paused it."""

import asyncio
from urllib.error import HTTPError

import pytest

import tenure
from tenure.testing import throwaway
from tests.support.sessions import log, logged, output, output_of, reaches
from tests.support.waiting import eventually

DAY = 24 * 3600


class Model:
    def __init__(self):
        self.up, self.calls, self.may_answer = False, 0, asyncio.Event()
        self.may_answer.set()
        self.retry_after = 0

    async def ask(self):
        self.calls += 1
        await self.may_answer.wait()
        if not self.up:
            headers = {"Retry-After": str(self.retry_after)}
            raise tenure.Unavailable("It is down.") from HTTPError("", 429, "", headers, None)
        return "Hello."

    async def agent(self, turn):
        return await turn.step("model", self.ask) if turn.text == "go" else await turn.sleep(DAY)


@pytest.fixture
def model():
    return Model()


@pytest.fixture
async def runtime(model):
    async with throwaway(model.agent) as runtime:
        yield runtime


async def delay_of_pause(session, number):
    async def pauses():
        found = [event for event in await log(session) if event.payload.get("to") == "PAUSED"]
        return found[number - 1 :]

    pause = (await eventually(pauses))[0]
    return pause.payload["resume_at"] - pause.time


async def a_day_passes(runtime):
    """Another session's timer, which is due last, shows that all earlier ones have fired."""
    clock = runtime.session()
    await clock.send("sleep", input_id="m")
    await logged(clock, "item.started")
    await runtime.advance(DAY)
    await clock.result("m")


async def test_it_tries_again_later_each_time_and_through_a_crash(runtime, model):
    session = runtime.session("s")
    await session.send("go", input_id="m")
    for number, least in enumerate([60, 120, 240, 480, 600, 600], 1):
        delay = await delay_of_pause(session, number)
        assert least <= round(delay, 3) <= 1.5 * least
        assert model.calls == number
        model.up = number == 6
        if number == 2:
            await runtime.crash()
        assert (await session.snapshot()).resume_at > runtime.now()
        await runtime.advance(delay)
    assert await output(session, "m") == "Hello."
    assert (await session.snapshot()).resume_at is None

    model.up = False
    await session.send("go")
    assert await delay_of_pause(session, 7) <= 90


@pytest.mark.parametrize(("asked", "least"), [(3600, 3600), (1e99, DAY), (5, 60), ("soon", 60)])
async def test_it_waits_for_as_long_as_the_service_asks(runtime, model, asked, least):
    model.retry_after = asked
    await runtime.session("s").send("go")
    assert least <= round(await delay_of_pause(runtime.session("s"), 1), 3) <= least + 300


async def test_the_sessions_of_one_outage_come_back_at_different_times(runtime):
    sessions = [runtime.session() for _ in range(20)]
    for session in sessions:
        await session.send("go")
    delays = [await delay_of_pause(session, 1) for session in sessions]
    assert max(delays) - min(delays) > 5


@pytest.mark.parametrize("when", ["before the outage", "during the outage"])
async def test_a_session_that_a_person_paused_stays_paused(runtime, model, when):
    session = runtime.session("s")
    model.may_answer.clear()
    await session.send("go", input_id="m")
    await eventually(lambda: model.calls)
    if when == "before the outage":
        await session.pause()
    model.may_answer.set()
    await logged(session, "turn.suspended")
    if when == "during the outage":
        await session.pause()

    model.up = True
    await runtime.restart()
    await a_day_passes(runtime)
    snapshot = await session.snapshot()
    assert (snapshot.state, snapshot.resume_at, model.calls) == ("PAUSED", None, 1)
    await session.resume()
    assert await output(session, "m") == "Hello."


async def test_an_interrupt_ends_the_turn_and_the_session_still_resumes(runtime, model):
    session = runtime.session("s")
    await session.send("go", input_id="m")
    await reaches(session, "PAUSED")
    await session.interrupt()
    assert (await session.result("m")).outcome == "cancelled"
    model.up = True
    await runtime.advance(90)
    assert await output_of(session) == "Hello."
