"""An agent that takes only orders. What is not one is rejected before it is stored.

python examples/typed.py
"""

import asyncio

from pydantic import BaseModel, Field

import tenure


class Order(BaseModel):
    item: str
    quantity: int = Field(gt=0)


async def price_of(item: str) -> float:
    return {"kettle": 42.0}.get(item, 10.0)


async def quote(turn: tenure.Turn[Order]) -> str:
    order = turn.input
    price = await turn.step("price", price_of, order.item)
    return f"{order.quantity} of {order.item} cost ${order.quantity * price:.2f}."


async def main() -> None:
    async with tenure.open(quote) as runtime:
        session = runtime.session()
        receipt = await session.send({"item": "kettle", "quantity": 0})
        print(f"{receipt.status}: {receipt.reason}")
        receipt = await session.send(Order(item="kettle", quantity=2))
        print((await session.result(receipt.input_id)).output)


if __name__ == "__main__":
    asyncio.run(main())
