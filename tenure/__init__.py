"""Tenure: supervised, durable sessions for AI agents."""
