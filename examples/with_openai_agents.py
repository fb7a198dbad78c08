"""An OpenAI Agents SDK agent with durable sessions. Only the last line is Tenure's.

pip install '.[openai-agents]'
export OPENAI_API_KEY=...    # and OPENAI_BASE_URL and OPENAI_MODEL for another endpoint
tenure run examples/with_openai_agents.py:support
"""

import os

from agents import Agent, function_tool, set_default_openai_api

from tenure.integrations.openai_agents import durable

set_default_openai_api("chat_completions")  # The API that other endpoints have too.


@function_tool
def find_order(number: int) -> str:
    """Looks up an order."""
    return f"Order {number}: one kettle, 30 USD."


@function_tool(needs_approval=True)
def refund(number: int) -> str:
    """Refunds an order."""
    return f"Order {number} is refunded."


agent = Agent(
    "support", model=os.environ.get("OPENAI_MODEL", "gpt-4o-mini"), tools=[find_order, refund]
)

support = durable(agent, read_only=["find_order"])
