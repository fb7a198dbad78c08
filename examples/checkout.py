"""A checkout that asks its customer, waits for the payment's webhook, and tells the warehouse."""

import asyncio
from dataclasses import dataclass

import tenure


@dataclass
class Payment:
    cents: int


async def checkout(turn: tenure.Turn) -> str:
    address = await turn.ask("Where shall we send it?")
    try:
        payment = await turn.receive("paid", type=Payment, timeout=3 * 24 * 3600)
    except TimeoutError:
        return "We got no payment, so the order is cancelled."
    await turn.send("warehouse", f"{turn.text} to {address}", agent="warehouse")
    return f"Thank you for {payment.cents / 100:.2f}. It is on its way."


async def warehouse(turn: tenure.Turn) -> str:
    return f"Packed: {turn.text}"


AGENTS = {"checkout": checkout, "warehouse": warehouse}


async def main() -> None:
    async with tenure.open(AGENTS) as runtime:
        order = runtime.session()
        receipt = await order.send("A teapot")
        await order.signal("paid", {"cents": 2800}, id="evt-1")  # It may come at any time.
        async for event in order.events(follow=True):
            if event.type == "question.asked":
                print(event.payload["preview"])
                await order.answer(event.payload["id"], "1 Mill Lane")
                break
        print((await order.result(receipt.input_id)).output)


if __name__ == "__main__":
    asyncio.run(main())
