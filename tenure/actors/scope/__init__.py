"""The agent's side of a turn. All of it runs on the agent's event loop, never on the scheduler."""
