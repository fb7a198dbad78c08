"""Serves a host to other processes: listeners, the ASGI app and MCP over HTTP."""
