"""A webhook that is delivered twice ships its order once.

python examples/webhooks.py
"""

import asyncio

import tenure


async def fulfil(turn: tenure.Turn) -> None:
    await turn.effect("ship", print, f"Shipping order {turn.inputs[0]['order']}.")


async def on_webhook(runtime: tenure.Runtime, event: dict) -> int:
    """Gives the HTTP status. Call it from your handler, once it has checked the signature."""
    session = runtime.session(f"order-{event['order']}")
    # Only what every delivery has in common: no attempt count, no delivery time.
    receipt = await session.send({"order": event["order"]}, input_id=event["id"])
    if receipt.status != "rejected":
        return 200
    return 503 if receipt.retry_after_ms else 409


async def main() -> None:
    async with tenure.open(fulfil) as runtime:
        for attempt in (1, 2):
            status = await on_webhook(runtime, {"id": "evt_1", "order": 7, "attempt": attempt})
            await runtime.session("order-7").result("evt_1")
            print(f"Delivery {attempt}: {status}")


if __name__ == "__main__":
    asyncio.run(main())
