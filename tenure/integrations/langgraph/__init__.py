"""Runs a compiled LangGraph graph in Tenure's sessions."""

from tenure.integrations import needs_extra

with needs_extra("langgraph"):
    from tenure.integrations.langgraph.graph import durable

__all__ = ["durable"]
