"""A pydantic-ai agent with durable sessions. Only the last line is Tenure's.

pip install '.[pydantic-ai]' openai
export OPENAI_API_KEY=...    # and OPENAI_BASE_URL and OPENAI_MODEL for another endpoint
tenure run examples/with_pydantic_ai.py:support
"""

import os

from pydantic_ai import Agent

from tenure.integrations.pydantic_ai import durable

agent = Agent(f"openai-chat:{os.environ.get('OPENAI_MODEL', 'gpt-4o-mini')}")


@agent.tool_plain
def find_order(number: int) -> str:
    """Looks up an order."""
    return f"Order {number}: one kettle, 30 USD."


@agent.tool_plain(requires_approval=True)
def refund(number: int) -> str:
    """Refunds an order."""
    return f"Order {number} is refunded."


support = durable(agent, read_only=["find_order"])
