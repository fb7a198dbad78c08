"""What an MCP server's tool returned: as it is recorded, whole, and as one plain value."""

import json
from typing import Any

from pydantic_core import to_json

_MARK = "tenure/mcp-result"


def recorded(result: dict[str, Any]) -> Any:
    """The form in which a tool's result is recorded. One that is a single text is that text."""
    match result:
        case {"content": [{"type": "text", "text": str(text), **more}], **rest}:
            if not (more or rest):
                return text
    return {_MARK: result}


def whole(value: Any, *, is_mcp: bool) -> dict[str, Any]:
    """A command's recorded value in the form of MCP's `CallToolResult`."""
    if is_mcp and _is_marked(value):
        return dict(value[_MARK])
    text = value if isinstance(value, str) else to_json(value).decode()
    return {"content": [{"type": "text", "text": text}]}


def plain(value: Any) -> Any:
    """An MCP tool's structured content if it has any, or else its text, or else its blocks."""
    if not _is_marked(value):
        return value
    result = value[_MARK]
    if result.get("structuredContent") is not None:
        return result["structuredContent"]
    texts = texts_of(result)
    return "\n".join(texts) if len(texts) == len(result["content"]) else result["content"]


def texts_of(result: dict[str, Any]) -> list[str]:
    return [block["text"] for block in result["content"] if block["type"] == "text"]


def is_structure_repeated(result: dict[str, Any]) -> bool:
    """Whether the blocks say all that the structured content does, as MCP asks that they do."""
    structured, texts = result.get("structuredContent"), texts_of(result)
    parsed = [_parsed(text) for text in texts]
    if structured is None or structured in parsed:
        return True
    if not (isinstance(structured, dict) and len(structured) == 1):
        return False
    (wrapped,) = structured.values()  # SDKs wrap a value that is no object under one key.
    return wrapped in (*texts, *parsed, texts, parsed, result["content"])


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _is_marked(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {_MARK}
