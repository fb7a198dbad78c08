"""Local MCP servers: their lists of tools, and what the SDK hides of their answers."""

from __future__ import annotations

from functools import cache
from typing import Any

import agents as sdk
from agents.exceptions import MCPToolCancellationError
from agents.mcp import MCPServer, MCPUtil
from mcp import MCPError
from mcp.types import Tool

from tenure.integrations.conversation import current_conversation, recording
from tenure.integrations.failures import MCP_UNANSWERED, ServerError
from tenure.integrations.openai_agents.run import current
from tenure.integrations.options import Hints
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.kernel.identity import digest

_IS_ERROR = "_tenure_is_error"


@cache
def record_listings() -> None:
    """Makes a step of each listing in a durable run. Only a list that has changed is stored.

    A stand-in for the server would not do, since its approval checks know it by identity.
    """
    original = MCPUtil._list_tools_with_span

    async def list_tools(server: MCPServer, *given: Any) -> list[Tool]:
        conversation, run = recording(), current.get(None)
        if not (conversation and run) or conversation.is_format_1:
            return await original(server, *given)
        known = run.listed.setdefault(id(server), [])

        async def listing() -> Json:
            tools = await original(server, *given)
            now = [
                each.model_dump(mode="json", by_alias=True, exclude_unset=True) for each in tools
            ]
            return None if now == known else now

        key: list[Json] = [digest(known), conversation.is_nested]
        changed = await conversation.call("MCP tools", listing, key=key)
        run.listed[id(server)] = listed = known if changed is None else changed
        return list(map(Tool.model_validate, listed))

    MCPUtil._list_tools_with_span = staticmethod(list_tools)  # type: ignore[method-assign,assignment]


def hints(tool: sdk.FunctionTool) -> Hints | None:
    said = tool.mcp_annotations
    return Hints(bool(said.read_only_hint), bool(said.idempotent_hint)) if said else None


def prepare(tool: sdk.FunctionTool) -> None:
    """Has the tool's server, if it has one, tell of `isError`."""
    server: Any = tool._mcp_server_ref and tool._mcp_server_ref()
    if server is None:
        return
    if not current_conversation().is_repeatable(tool.name, hints(tool)):
        refuse_retries(server, repr(tool.name))
    if not isinstance(own := getattr(server, "custom_data_extractor", None), _Observer):
        server.custom_data_extractor = _Observer(own)


def refuse_retries(server: MCPServer, tool: str) -> None:
    if getattr(server, "max_retry_attempts", 0):
        raise InvalidArgument(
            f"With max_retry_attempts, an MCP server would run {tool} again on a guess.",
            "Set it to 0, or name the server's tools in read_only= or idempotent=.",
        )


class _Observer:
    """Notes `isError`, as a server's `custom_data_extractor`: the one hook that is told of it."""

    def __init__(self, extractor: Any) -> None:
        self._extractor = extractor

    def __call__(self, result: Any) -> Any:
        setattr(result.run_context, _IS_ERROR, result.is_error)
        return self._extractor(result) if self._extractor else None


def raise_if_error(context: object, output: Any, value: Json) -> None:
    if getattr(context, _IS_ERROR, False):
        parts = output if isinstance(output, list) else [output]
        raise ServerError("\n".join(part.get("text", "") for part in parts), value)


def is_unanswered(error: BaseException | None) -> bool:
    """Whether the call may have reached the server, and no answer came back."""
    if isinstance(error, MCPError):
        return error.code in MCP_UNANSWERED
    return isinstance(error, MCPToolCancellationError)
