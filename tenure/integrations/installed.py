"""Installed tools as a model gets them: which are offered, and what it sees of their results."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from pydantic_core import to_json

from tenure import logs
from tenure.extensions.servers.results import is_structure_repeated
from tenure.integrations.content import Content
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.turn.tools import ToolInfo
from tenure.values.files import File


def patterns_of(installed_tools: object) -> list[str]:
    """The patterns that `durable(installed_tools=)` stands for."""
    if isinstance(installed_tools, bool):
        return ["*"] if installed_tools else []
    patterns: list[Any] = [None]
    if isinstance(installed_tools, Collection) and not isinstance(installed_tools, str):
        patterns = list(installed_tools)
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise InvalidArgument(
            f"installed_tools must be True or a list of patterns, not {installed_tools!r:.80}.",
            'Write it as installed_tools=["git.*", "time.convert_time"].',
        )
    return patterns


def described(tools: Iterable[ToolInfo], patterns: list[str]) -> list[Json]:
    """The tools that match a pattern, as data."""
    chosen = [tool for tool in tools if any(_matches(tool, pattern) for pattern in patterns)]
    for pattern in patterns:
        # It is no error, since what is installed and allowed varies with the time and the tenant.
        if pattern != "*" and not any(_matches(tool, pattern) for tool in chosen):
            logs.warning("tool.pattern.unmatched", pattern=pattern)
    return [
        {"name": tool.model_name, "description": tool.description}
        | {"parameters": tool.parameters, "command": tool.name}
        | ({"output": tool.output_schema} if tool.output_schema else {})
        for tool in chosen
    ]


def result_content(result: Json) -> Content:
    """The text and files of a result that has MCP's form."""
    parts = [_part(block) for block in result["content"]]
    if not is_structure_repeated(result):
        parts.append(to_json(result["structuredContent"]).decode())
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else [part for part in parts if part]


def _matches(tool: ToolInfo, pattern: str) -> bool:
    names = tool.name, tool.model_name, tool.name.partition(".")[0]
    return any(fnmatchcase(name, pattern) for name in names)


def _part(block: Json) -> str | File:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image" | "audio"}:
            return _file(block["data"], block["mimeType"], None)
        case {"type": "resource", "resource": {"text": str(text), "uri": uri}}:
            return f"{uri}:\n{text}"
        case {"type": "resource", "resource": {"blob": str(data), "uri": uri} as resource}:
            media_type = resource.get("mimeType") or "application/octet-stream"
            if media_type.startswith("text/") or media_type.endswith("json"):
                with suppress(ValueError):  # Every model reads text, and few take it as a file.
                    return f"{uri}:\n{b64decode(data).decode()}"
            return _file(data, media_type, uri.rpartition("/")[2])
    return to_json(block).decode()


def _file(data: str, media_type: str, name: str | None) -> str | File:
    try:
        return File.from_json(
            {"data": "".join(data.split()), "media_type": media_type, "name": name}
        )
    except InvalidArgument as refusal:
        return f"[A file is left out. {refusal.message}]"
