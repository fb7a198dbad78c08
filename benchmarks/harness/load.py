"""Ways to put work on a Tenure runtime."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import tenure


async def echo(turn: tenure.Turn) -> Any:
    return turn.inputs[0]


async def stepper(turn: tenure.Turn) -> None:
    """Takes as many steps as its input says."""
    for number in range(turn.inputs[0]):
        await turn.step("step", _identity, number)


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


async def grow(session: tenure.Session, events: int) -> int:
    """Runs `stepper` turns until the log has at least so many events. Returns how many it has."""
    while True:
        await ask(session, min(1000, events // 10))
        if (length := (await session.snapshot()).last_seq) >= events:
            return length
