"""Tenure, on its default settings."""

import contextlib
import uuid
from collections.abc import AsyncIterator

import tenure
from benchmarks.systems import STEPS, RunTurn, charge


async def add_one(number: int) -> int:
    return number + 1


async def agent(turn: tenure.Turn) -> int:
    number: int = turn.inputs[0]
    for name in STEPS:
        number = await turn.step(name, add_one, number)
    return number


@contextlib.asynccontextmanager
async def connect(
    server: str | None, home: str | None = None, input_ids: bool = False
) -> AsyncIterator[RunTurn]:
    """Embedded on SQLite or a PostgreSQL `server`, or else a client of the sidecar at `server`."""
    if not server:
        entry = tenure.open(agent, home=home)
    elif server.startswith("postgresql:"):
        entry = tenure.open(agent, store=server)
    else:
        entry = tenure.connect(server, token=_sidecar_token())
    async with entry as runtime:

        async def run_turn(session_id: str, number: int) -> int:
            session = runtime.session(session_id)
            receipt = await session.send(number, input_id=uuid.uuid4().hex if input_ids else None)
            return int((await session.result(receipt.input_id)).output)

        yield run_turn


def _sidecar_token() -> str:
    from benchmarks.harness.servers import endpoint

    return str(endpoint()["token"])


async def pay(turn: tenure.Turn) -> str:
    return await turn.effect("charge", charge)


async def checkout(server: None, recovering: bool) -> None:
    async with tenure.open(pay) as runtime:
        session = runtime.session("checkout")
        if recovering:
            async for event in session.events(follow=True):
                if event.type == "item.needs_confirmation":
                    break
            (doubt,) = await runtime.pending()
            await session.resolve(doubt.id, "done", result="charged")  # As the ledger shows.
        else:
            await session.send("pay", input_id="order")
        assert (await session.result("order")).outcome == "succeeded"
