"""Replay: which call is which, and what each gives back."""

import asyncio
from datetime import date

import pytest
from pydantic import BaseModel

from tests.contract.cast import agent
from tests.support.sessions import output, output_of, replay

pytestmark = pytest.mark.asyncio(loop_scope="session")


@agent
async def shuffles(turn, world):
    """Makes its calls in another order on each attempt, and passes each a new client."""
    order = 1 if world.count("attempts") == 1 else -1

    def look_up(client, name):
        return f"{name} {world.count(f'calls of {name}')}"

    async def nest(name):
        inner = [await turn.step("call", look_up, object(), name) for _ in range(2)]
        await world.wait("inside")
        return inner

    async def ask(name):
        return name, await turn.step("call", nest, name)

    keyed = {
        key: await turn.step("keyed", look_up, order, f"key {key}", key=key)
        for key in "xy"[::order]
    }
    return keyed | dict(await asyncio.gather(*map(ask, "ab"[::order])))


async def test_concurrent_same_named_and_nested_calls_each_get_their_own_result(
    runtime, start, world
):
    session = start(shuffles)
    await session.send("go", input_id="m")
    await world.reached("inside", times=2)
    await runtime.kill(f"/sessions/default/{session.id}")
    await world.reached("inside", times=4)
    world.open("inside")
    assert await output(session, "m") == {
        "x": "key x 1",
        "y": "key y 1",
        "a": ["a 1", "a 2"],
        "b": ["b 1", "b 2"],
    }


class Order(BaseModel):
    id: int
    placed: date


class OutOfStock(LookupError):
    def __init__(self, item, *, left):
        super().__init__(f"Only {left} of {item}.")
        self.left = left


@agent
async def describes_values(turn, world):
    def typed() -> list[Order]:
        return [Order(id=world.count("runs"), placed=date(2030, 1, 2))]

    async def untyped():
        return (1, 2)

    def failing():
        raise OutOfStock("tea", left=world.count("runs"))

    seen = [repr(await turn.step("typed", typed)), repr(await turn.step("untyped", untyped))]
    try:
        await turn.step("failing", failing)
    except OutOfStock as error:
        world.write([*seen, str(error), error.left])
    await world.wait()


async def test_the_first_run_gets_the_values_and_exceptions_that_a_replay_gets(
    runtime, start, world
):
    session = start(describes_values)
    await session.send("go")
    await replay(runtime, session, world)
    order = "[Order(id=1, placed=datetime.date(2030, 1, 2))]"
    assert world.lines() == [[order, "(1, 2)", "Only 2 of tea.", 2]] * 2


@agent
async def tries_twice(turn, world):
    async def slow_then_failing():
        if world.count("tries") == 1:
            await world.wait()
        raise ConnectionError(f"try {len(world.lines('tries'))}")

    try:
        await turn.step("call", slow_then_failing, retries=1, timeout=0.3)
    except (ConnectionError, TimeoutError):
        return len(world.lines("tries"))


async def test_a_step_is_timed_out_and_retried_as_often_as_asked(start):
    assert await output_of(start(tries_twice)) == 2


@agent
async def cleans_up(turn, world):
    try:
        await world.wait()
    finally:
        attempt = len(world.lines("gate"))
        await asyncio.gather(
            turn.step("note", world.write, f"step of attempt {attempt}", "steps"),
            turn.effect("undo", world.write, f"effect of attempt {attempt}"),
        )


async def test_a_fenced_attempt_starts_nothing_while_it_unwinds(runtime, start, world):
    session = start(cleans_up)
    await session.send("go", input_id="m")
    await replay(runtime, session, world)
    await output(session, "m")
    assert world.lines("steps") + world.lines() == ["step of attempt 2", "effect of attempt 2"]
