"""Which of a provider's own tools can change the world, read from the form that its API takes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

_HARMLESS_TOOLS = (
    *("function", "custom", "namespace", "object"),
    # The provider runs these, and they only read or compute.
    *("web_search", "web_fetch", "file_search", "tool_search", "image_generation", "code_"),
    # The provider only describes these, and the agent runs them.
    *("computer", "bash", "text_editor", "memory", "local_shell", "apply_patch"),
)


def hosted_among(tools: Iterable[object]) -> Iterator[str]:
    """The names of the provider's own tools that may change the world. An unknown kind may."""
    for tool in tools:
        fields = tool if isinstance(tool, dict) else {}
        if isinstance(kind := fields.get("type"), str) and _may_act(kind, fields):
            yield fields.get("server_label") or fields.get("mcp_server_name") or kind


def _may_act(kind: str, tool: dict[str, Any]) -> bool:
    """Code is harmless only in a container that is new, and has no network."""
    container = tool.get("container") or {}
    is_open = isinstance(container, str) or (
        (container.get("network_policy") or {}).get("type", "disabled") != "disabled"
    )
    return is_open or not kind.startswith(_HARMLESS_TOOLS)
