"""Makes an extension of an existing MCP server, from the tools that it says it has."""

from pathlib import Path
from typing import Any

import tomlkit

from tenure.extensions.manifest import MANIFEST


def write_manifest(
    folder: Path,
    run: list[str],
    packages: list[str],
    sandbox: dict[str, Any],
    tools: list[dict[str, Any]],
) -> None:
    manifest = {
        "name": folder.name,
        "version": "1",
        "description": f"The MCP server {Path(run[0]).name}.",
        "mode": "mcp",
        "run": run,
        "environment": {"requirements": packages},
        "sandbox": sandbox,
        "commands": {tool["name"]: _command(tool) for tool in tools},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MANIFEST).write_text(tomlkit.dumps(manifest), encoding="utf-8")


def _command(tool: dict[str, Any]) -> dict[str, Any]:
    hints = tool.get("annotations", {})
    kind = "idempotent" if hints.get("idempotentHint") else "effect"
    return {
        "help": tool.get("description", ""),
        "kind": "read" if hints.get("readOnlyHint") else kind,
        "input_schema": _without_nulls(tool["inputSchema"]),
    }


def _without_nulls(schema: Any) -> Any:
    """TOML has no null. Leaving out a rule that needs one only loosens a check the server has."""
    if isinstance(schema, list):
        return [_without_nulls(item) for item in schema]
    if isinstance(schema, dict):
        return {
            key: _without_nulls(value)
            for key, value in schema.items()
            if value is not None and not (isinstance(value, list) and None in value)
        }
    return schema
