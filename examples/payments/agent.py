"""Takes inputs such as `ada 1200`, and charges that customer that many cents."""

import tenure


async def cashier(turn: tenure.Turn) -> str:
    match turn.text.split():
        case [customer, cents] if cents.isdecimal():
            order = {"customer": customer, "cents": int(cents)}
        case _:
            return "Give a customer and an amount in cents, such as: ada 1200"
    try:
        charge = await turn.tool("payments.charge", order)
    except tenure.TenureError as refusal:
        return f"Not charged. {refusal.message}"
    return f"Charged {customer} {cents} cents. Receipt {charge['receipt']}."
