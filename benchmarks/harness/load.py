"""Ways to put work on a Tenure runtime."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

import tenure


async def echo(turn: tenure.Turn) -> Any:
    return turn.inputs[0]


async def stepper(turn: tenure.Turn) -> None:
    """Takes as many steps as its input says."""
    for number in range(turn.inputs[0]):
        await turn.step("step", _identity, number)


async def fan_out(turn: tenure.Turn) -> None:
    """Like `stepper`, but takes them all at once, which fills a log sooner."""
    await asyncio.gather(*(turn.step("step", _identity, n) for n in range(turn.inputs[0])))


async def _identity(value: int) -> int:
    return value


async def admit(session: tenure.Session, content: Any, **options: Any) -> str:
    """Sends an input that must be accepted, and returns its id."""
    receipt = await session.send(content, **options)
    assert receipt.status != "rejected", receipt
    return receipt.input_id


async def output(session: tenure.Session, input_id: str) -> Any:
    """Waits for a turn that must succeed."""
    result = await session.result(input_id)
    assert result.outcome == "succeeded", result
    return result.output


async def ask(session: tenure.Session, content: Any, **options: Any) -> Any:
    return await output(session, await admit(session, content, **options))


async def for_each(count: int, job: Callable[[str], Awaitable[object]], at_once: int = 100) -> None:
    """Gives `job` the session ids "0", "1" and so on."""
    ids = map(str, range(count))

    async def work() -> None:
        for session_id in ids:
            await job(session_id)

    await asyncio.gather(*(work() for _ in range(at_once)))


def rendezvous(parties: int) -> Callable[[], Awaitable[None]]:
    """Gives a function that returns once so many callers are inside it."""
    arrivals, everyone = itertools.count(1), asyncio.Event()

    async def meet() -> None:
        if next(arrivals) == parties:
            everyone.set()
        await everyone.wait()

    return meet


def one_step(step: Callable[[], Awaitable[None]]) -> Callable[[tenure.Turn], Awaitable[None]]:
    async def agent(turn: tenure.Turn) -> None:
        await turn.step("work", step)

    return agent


async def grow(session: tenure.Session, events: int) -> int:
    """Runs `fan_out` turns until the log has at least so many events. Returns how many it has."""
    while True:
        await ask(session, min(500, events // 10))
        if (length := (await session.snapshot()).last_seq) >= events:
            return length
