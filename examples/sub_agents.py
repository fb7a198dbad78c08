"""Two sub-agents share their parent's budget, which runs out and is topped up.

python examples/sub_agents.py
"""

import asyncio

import tenure


async def editor(turn: tenure.Turn) -> list[str]:
    return await asyncio.gather(*(turn.child(writer, topic) for topic in turn.text.split()))


async def writer(turn: tenure.Turn) -> str:
    await turn.spend(usd=0.60)
    return f"A page on {turn.text}."


async def main() -> None:
    async with tenure.open({"editor": editor, "writer": writer}) as runtime:
        session = runtime.session(agent="editor", budget={"usd": 1})
        receipt = await session.send("owls otters")
        async for event in session.events(follow=True):
            if event.payload.get("to") == "PAUSED":
                break
        print((await session.snapshot()).waiting_for)
        await session.top_up(usd=1)
        print((await session.result(receipt.input_id)).output)
        print("Left:", (await session.snapshot()).budget)


if __name__ == "__main__":
    asyncio.run(main())
