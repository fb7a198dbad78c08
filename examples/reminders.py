"""A sleep and a delayed input. Kill this while it waits, and run it again: each fires once.

python examples/reminders.py
"""

import asyncio

import tenure


async def remind(turn: tenure.Turn) -> str:
    await turn.sleep(1)
    await turn.effect("remind", print, f"Reminder: {turn.text}")
    return "Reminded."


async def main() -> None:
    async with tenure.open(remind) as runtime:
        session = runtime.session("reminders")
        await session.send("stretch", input_id="stretch", delay=2)
        await session.send("drink water", input_id="water")
        await session.result("water")
        await session.result("stretch")


if __name__ == "__main__":
    asyncio.run(main())
