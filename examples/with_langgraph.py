"""A LangGraph agent with durable sessions. Only the last line is Tenure's.

pip install '.[langgraph]' langchain-openai
export OPENAI_API_KEY=...    # and OPENAI_BASE_URL and OPENAI_MODEL for another endpoint
tenure run examples/with_langgraph.py:support
"""

import os

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware

from tenure.integrations.langgraph import durable


def find_order(number: int) -> str:
    """Looks up an order."""
    return f"Order {number}: one kettle, 30 USD."


def refund(number: int) -> str:
    """Refunds an order."""
    return f"Order {number} is refunded."


graph = create_agent(
    f"openai:{os.environ.get('OPENAI_MODEL', 'gpt-4o-mini')}",
    tools=[find_order, refund],
    middleware=[HumanInTheLoopMiddleware({"refund": True})],
)

support = durable(graph, read_only=["find_order"])
