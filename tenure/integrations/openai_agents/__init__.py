"""Runs an agent of the OpenAI Agents SDK in Tenure's sessions.

Each run uses copies of the agents, whose models, tools and guardrails go through the turn's record.

    agent       `durable`: one turn, from the conversation so far to the output
    checks      what is refused before anything runs
    runner      drives a run through its approvals, also one that a tool starts
    run         the state of one run: steering, held text, the agent that is answering
    copies      the agents' copies, made of the parts in models, tools, decisions and handoffs
    items       the SDK's messages and tool results, as they are recorded
    sandbox     keeps a `SandboxAgent`'s workspace through a replay
"""

from tenure.integrations import needs_extra

with needs_extra("openai-agents"):
    from tenure.integrations.openai_agents.agent import durable

__all__ = ["durable"]
