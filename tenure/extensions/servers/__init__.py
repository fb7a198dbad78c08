"""MCP servers behind extensions: keeping them running, calling them, and their results."""
