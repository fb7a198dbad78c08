"""Calls from outside a turn. Each is a turn of the built-in agent, in its caller's session."""
