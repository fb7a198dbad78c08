"""Tool calls from the shell and over MCP. Each runs as a turn of the built-in agent."""
