"""MCP servers' tools: what their errors mean. MCP is an extra, so nothing here imports it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import pydantic_ai as ai

from tenure.integrations.failures import MCP_UNANSWERED
from tenure.integrations.pydantic_ai import policies


def is_server(toolset: object) -> bool:
    loaded = sys.modules.get("pydantic_ai.mcp")
    return loaded is not None and isinstance(toolset, loaded.MCPToolset)


def server_of(toolset: ai.AbstractToolset[Any], name: str, tool: ai.ToolDefinition) -> Any:
    """The server that the tool may come from. A wrapper can hide which toolset it really is."""
    leaves = policies.leaves(toolset)
    is_own = any(isinstance(leaf, ai.FunctionToolset) and name in leaf.tools for leaf in leaves)
    if is_own and "annotations" not in (tool.metadata or {}):  # A server's tool has that key.
        return None
    return next(filter(is_server, leaves), None)


def is_unanswered(error: BaseException) -> bool:
    """Whether a request was sent and no answer came. pydantic-ai makes a `ModelRetry` of that."""
    return any(code in MCP_UNANSWERED for code in _codes(error))


def is_tool_error(error: BaseException) -> bool:
    """Whether the server answered `isError`, in any of the forms that pydantic-ai gives that."""
    kinds = (ai.ModelRetry, ai.ToolFailed, sys.modules["fastmcp.exceptions"].ToolError)
    return isinstance(error, kinds) and not any(_codes(error))


def tool_error(server: Any, message: str) -> Exception:
    """What pydantic-ai raises when this server answers `isError`."""
    kinds = {"retry": ai.ModelRetry, "failed": ai.ToolFailed}
    kind = kinds.get(server.tool_error_behavior, sys.modules["fastmcp.exceptions"].ToolError)
    error: Exception = kind(message)
    return error


def _codes(error: BaseException | None) -> Iterator[int]:
    loaded = sys.modules.get("fastmcp.exceptions")
    while loaded and error:
        if isinstance(error, loaded.McpError):
            yield error.error.code
        if isinstance(error, BaseExceptionGroup):
            yield from (code for member in error.exceptions for code in _codes(member))
        error = error.__cause__
