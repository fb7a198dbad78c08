"""What the SDK hides of a local MCP server's answers."""

from __future__ import annotations

from typing import Any

import agents as sdk
from agents.exceptions import MCPToolCancellationError
from mcp import MCPError
from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT

from tenure.integrations.conversation import Hints
from tenure.integrations.failures import ServerError
from tenure.integrations.openai_agents.run import conversation
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json

_IS_ERROR = "_tenure_is_error"


def hints(tool: sdk.FunctionTool) -> Hints | None:
    said = tool.mcp_annotations
    return Hints(bool(said.read_only_hint), bool(said.idempotent_hint)) if said else None


def prepare(tool: sdk.FunctionTool) -> None:
    """Has the tool's server, if it has one, tell of `isError`."""
    server: Any = tool._mcp_server_ref and tool._mcp_server_ref()
    if server is None:
        return
    retries = getattr(server, "max_retry_attempts", 0)
    if retries and not conversation().is_repeatable(tool.name, hints(tool)):
        raise InvalidArgument(
            f"With max_retry_attempts, an MCP server would run {tool.name!r} again on a guess.",
            "Set it to 0, or name the server's tools in read_only= or idempotent=.",
        )
    if not isinstance(own := getattr(server, "custom_data_extractor", None), _Observer):
        server.custom_data_extractor = _Observer(own)


class _Observer:
    """A server's `custom_data_extractor` is the one hook that is told of `isError`."""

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
        return error.code in (REQUEST_TIMEOUT, CONNECTION_CLOSED)
    return isinstance(error, MCPToolCancellationError)
