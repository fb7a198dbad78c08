"""Six sessions share a provider that takes two calls at once. The urgent one does not wait long.

python examples/limits.py
"""

import asyncio

import tenure

provider_is_up = asyncio.Event()


async def ask_model(prompt: str) -> str:
    print(f"Asking about {prompt}.")
    await provider_is_up.wait()
    return f"All about {prompt}."


async def agent(turn: tenure.Turn) -> str:
    return await turn.step("think", ask_model, turn.text, limit="model")


async def main() -> None:
    async with tenure.open(agent, limits={"model": {"concurrency": 2}}) as runtime:
        sent = []
        for topic in ("ants", "bees", "cats", "dogs", "eels", "a fire"):
            session = runtime.session()
            receipt = await session.send(topic, priority=10 if topic == "a fire" else 0)
            sent.append((session, receipt))
        while (use := (await runtime.limits())[0]).waiting < 4:
            await asyncio.sleep(0.1)
        print(f"{use.in_use} calls are running, and {use.waiting} are waiting.")
        provider_is_up.set()
        for session, receipt in sent:
            await session.result(receipt.input_id)


if __name__ == "__main__":
    asyncio.run(main())
