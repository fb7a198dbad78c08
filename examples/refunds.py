"""An agent to try the sidecar with: `tenure serve examples/refunds.py:support`."""

import asyncio

import tenure


async def find_order(text: str) -> dict[str, object]:
    await asyncio.sleep(0.5)
    return {"id": text, "usd": 25}


def refund(order_id: str) -> None:
    with open("refunds.txt", "a") as ledger:
        ledger.write(f"{order_id}\n")


async def support(turn: tenure.Turn) -> str:
    turn.emit(opening := f"Looking up {turn.text}. ")
    order = await turn.step("look up", find_order, turn.text)
    if approved := await turn.approve("refund", preview=order):
        await turn.effect("refund", refund, turn.text)
    turn.emit(ending := "Refunded." if approved else "No refund.")
    return opening + ending
