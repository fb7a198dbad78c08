"""A schedule in start-up code. Kill this and run it again: no tick runs twice.

python examples/schedules.py
"""

import asyncio

import tenure


async def report(turn: tenure.Turn) -> str:
    await turn.effect("send", print, f"Report: {turn.text}")
    return "Sent."


async def main() -> None:
    async with tenure.open(report) as runtime:
        # For each weekday at nine, write cron="0 9 * * MON-FRI" and a tz in place of every.
        await runtime.schedule("sales", "today's sales", session="reports", every=5)

        session = runtime.session("reports")
        async for event in session.events((await session.snapshot()).last_seq, follow=True):
            if event.type == "turn.ended":
                break
        for schedule in await runtime.schedules():
            print(f"{schedule.name}: {schedule.last_outcome}")
        await runtime.unschedule("sales")


if __name__ == "__main__":
    asyncio.run(main())
