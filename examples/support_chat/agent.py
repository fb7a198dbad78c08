"""The shop's agent. Set CHAT_MODEL, as in `openai:gpt-5`, to use a real model."""

import os

from pydantic_ai import Agent
from scripted import scripted

from tenure.integrations import current_turn
from tenure.integrations.pydantic_ai import durable

agent = Agent(
    os.environ.get("CHAT_MODEL") or scripted,
    instructions="You help a shop's customers. Look an order up before you refund it.",
)


@agent.tool_plain
async def ask(question: str) -> str:
    """Asks the customer for something that you need, such as an order's number."""
    return await current_turn().ask(question)


@agent.tool_plain
def find_order(number: int) -> str:
    """Looks up an order."""
    return f"Order {number}: one kettle, 30 USD."


@agent.tool_plain(requires_approval=True)
def refund(number: int) -> str:
    """Refunds an order, once staff have approved."""
    with open("chat-data/refunds.txt", "a") as ledger:
        print(number, file=ledger)
    return f"Order {number} is refunded."


support = durable(agent, read_only=["ask", "find_order"])
