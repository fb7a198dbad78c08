"""Events and deltas, as a listener gets them."""

import asyncio
from contextlib import aclosing

import pytest

import tenure
from tests.contract.cast import agent, echo
from tests.support.sessions import leaves_memory, log, output, output_of, path_of, question

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_the_log_has_no_gaps_and_can_be_read_from_any_seq(start):
    session = start(echo)
    await output_of(session)
    events, tail = await log(session), (await session.snapshot()).last_seq
    assert [event.seq for event in events] == list(range(1, tail + 1))
    for event in events:
        assert (event.session_id, event.version) == (session.id, 1)
        assert event.time and event.actor and event.sensitivity
    assert [event async for event in session.events(after=2)] == events[2:]
    assert [event async for event in session.events(after=tail)] == []


@pytest.mark.parametrize("follow", [False, True])
async def test_resuming_past_the_tail_is_a_conflict_that_names_the_tail(start, follow):
    session = start(echo)
    await output_of(session)
    tail = (await session.snapshot()).last_seq
    with pytest.raises(tenure.Conflict, match=f"seq {tail}"):
        await anext(session.events(after=tail + 1, follow=follow))


@agent
async def many_steps(turn, world):
    async def nothing():
        pass

    for _ in range(10):
        await asyncio.gather(*(turn.step("step", nothing) for _ in range(turn.inputs[0] // 10)))


async def to_the_end(events, heard):
    async with aclosing(events):
        async for event in events:
            heard.append(event)
            if event.payload.get("to") == "IDLE":
                return heard
    raise AssertionError("The stream ended.")


async def test_a_listener_that_keeps_dropping_out_hears_exactly_the_log(start):
    session, heard = start(many_steps), []
    await session.send(60)
    while not heard or heard[-1].payload.get("to") != "IDLE":
        async with aclosing(session.events(after=len(heard), follow=True)) as events:
            async for event in events:
                heard.append(event)
                if event.seq % 7 == 0 or event.payload.get("to") == "IDLE":
                    break
    assert heard == await log(session)


async def test_a_listener_that_stalls_holds_up_no_turn_and_skips_no_event(start):
    session = start(many_steps)
    await session.send(1500, input_id="m")
    events = session.events(follow=True)
    heard = [await anext(events)]
    await output(session, "m")
    assert await to_the_end(events, heard) == await log(session)


async def hear(deltas, text="", until=None):
    """The text that a listener shows once it has `until`, or else at the end."""
    async for delta in deltas:
        if (text := delta.apply(text)) == until:
            break
    return text


@agent
async def talks(turn, world):
    await world.wait("start")
    turn.emit("one ")
    turn.emit("two ")
    await world.wait("heard")  # A turn that parks before anyone listens drops its text.
    await turn.approve("go on")
    turn.emit("three")
    await world.wait()


async def test_a_listener_gets_the_whole_text_once_whenever_it_joins(runtime, start, world):
    session = start(talks)
    await session.send("go", input_id="m")
    early = session.stream("m")
    hearing = asyncio.create_task(hear(early, until="one two "))
    world.open("start")
    assert await hearing == "one two "
    world.open("heard")
    asked = await question(session)
    await leaves_memory(runtime, session)
    await session.approve(asked.id)
    await world.reached()
    late = session.stream("m")
    assert await hear(late, until="one two three") == "one two three"
    world.open()
    assert await hear(early, "one two ") == await hear(late, "one two three") == "one two three"
    assert "three" not in repr(await log(session))


@agent
async def changes_its_mind(turn, world):
    async def speak():
        turn.emit("yes" if world.count("tries") == 1 else "no")
        await world.wait()

    turn.emit("I say ")
    await turn.step("speak", speak)


async def test_a_replayed_step_takes_back_its_earlier_deltas(runtime, start, world):
    session = start(changes_its_mind)
    await session.send("go", input_id="m")
    deltas = session.stream("m")
    text = await hear(deltas, until="I say yes")
    await runtime.kill(path_of(session))
    await world.reached(times=2)
    world.open()
    assert await hear(deltas, text) == "I say no"
