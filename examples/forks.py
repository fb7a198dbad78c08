"""Goes back one turn and takes another way, in a new session.

python examples/forks.py
"""

import asyncio

import tenure


async def planner(turn: tenure.Turn) -> str:
    turn.state.setdefault("stops", []).append(turn.text)
    return ", ".join(turn.state["stops"])


async def add(session: tenure.Session, stop: str) -> None:
    receipt = await session.send(stop)
    print((await session.result(receipt.input_id)).output)


async def main() -> None:
    async with tenure.open(planner) as runtime:
        trip = runtime.session()
        await add(trip, "Lyon")
        await add(trip, "Turin")
        await add(await trip.fork(after_turn=1), "Geneva")


if __name__ == "__main__":
    asyncio.run(main())
