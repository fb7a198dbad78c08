"""Makes an extension of an existing MCP server, from the tools that it says it has."""

import hashlib
import json
import os
import re
import shutil
import tempfile
import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import tomlkit
from pydantic import ValidationError

from tenure.extensions import locking
from tenure.extensions.files import private_folder
from tenure.extensions.install.installer import Installer
from tenure.extensions.manifest import COMMAND_PATTERN, MANIFEST, Kind, Manifest, read_manifest
from tenure.extensions.profile import ExtensionProfile, Installed, Revision
from tenure.extensions.sandbox.layout import installation_of, is_inside, system_paths
from tenure.extensions.sandbox.permissions import Permissions
from tenure.extensions.sandbox.sandboxes import gives_working_folder
from tenure.extensions.schemas import fault_in
from tenure.kernel.errors import Conflict, DependencyUnavailable, InvalidArgument, TenureError

_ListTools = Callable[[str], list[Any]]
"""Runs the installed server of this name, in its sandbox, and gives the tools that it lists."""
_Warn = Callable[[str], object]
_SCRIPTS = ".py", ".js", ".mjs", ".cjs"
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")


def draft(home: Path, name: str, **keys: Any) -> dict[str, Any]:
    """The checked manifest of a new server, with these keys and no commands yet."""
    if name in ExtensionProfile(home / "extensions").current().extensions:
        raise Conflict(
            f"{name} is installed already.",
            f"Run `tenure ext update {name}` for its new tools, or `tenure ext remove {name}`.",
        )
    manifest = {"name": name, "version": "1", "mode": "mcp"} | {k: v for k, v in keys.items() if v}
    try:
        Manifest.model_validate(manifest)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(str(key) for key in problem["loc"] if key not in ("server", "[key]"))
        message = problem["msg"].removeprefix("Value error, ")
        raise InvalidArgument(
            f"{name} cannot be added: {where and where + ': '}{message}.",
            "See `tenure ext add-mcp --help`.",
        ) from None
    return manifest


def add(
    home: Path,
    manifest: dict[str, Any],
    list_tools: _ListTools,
    warn: _Warn,
    *,
    trust_hints: bool = False,
) -> Revision:
    """Installs a `draft` with its server's tools. If they cannot be listed, nothing stays."""
    _write(folder := _folder(home, name := manifest["name"]), manifest)
    Installer(home).install(str(folder), trust_hints=trust_hints)
    try:
        return refresh(home, name, list_tools, warn)
    except BaseException:
        Installer(home).remove(name)
        raise


def asked_for_server(words: Sequence[str], given: Permissions) -> dict[str, Any]:
    """The `[sandbox]` table for a server's command line: what is `given`, and the paths it names.

    It may read its program and each file, with a script's neighbours, and write in each folder.
    """
    named = [os.path.normpath(word) for word in words if os.path.isabs(word)]
    files = [word for word in named if os.path.isfile(word)]
    read = {path for file in files for path in installation_of(file)}
    scripts = (os.path.dirname(file) for file in files if file.endswith(_SCRIPTS))
    read |= set(filter(gives_working_folder, scripts))
    system = system_paths(words[0]) if words else []
    outermost = [path for path in read if not is_inside(path, [*system, *read - {path}])]
    paths = Permissions(read=outermost, write=[word for word in named if os.path.isdir(word)])
    return paths.plus(given).model_dump(exclude_defaults=True)


def was_added(home: Path, installed: Installed) -> bool:
    """Whether `add` made this extension, so that its commands come from its server."""
    return Path(installed.source) == _folder(home, installed.name).resolve()


def is_an_editors(home: Path, name: str) -> bool:
    """Whether the last server to be added under this name came from an editor."""
    with suppress(TenureError):
        return read_manifest(_folder(home, name)).server.editor_folder is not None
    return False


def refresh(
    home: Path, name: str, list_tools: _ListTools, warn: _Warn, operation: str | None = None
) -> Revision:
    """Takes the newest packages that a server's requirements allow, and lists its tools again.

    The rest of its manifest stays, with the operator's edits.
    """
    profile, folder = ExtensionProfile(home / "extensions"), _folder(home, name)
    if operation and (published := profile.published_by(operation)):
        return profile.revision(published)
    _lock_again(folder, warn)
    before, edited = profile.current(), Installer(home).update(name)
    manifest = tomllib.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
    commands = _commands(list_tools(name), manifest.get("commands", {}), warn)
    if commands != manifest.get("commands", {}):
        _write(folder, manifest | {"commands": commands})
    listed = Installer(home, operation=operation).update(name)
    return edited if before.number < edited.number == listed.number else listed


def _lock_again(folder: Path, warn: _Warn) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            if locking.lock(Path(scratch), read_manifest(folder)):
                shutil.copyfile(Path(scratch, locking.LOCK), folder / locking.LOCK)
        except DependencyUnavailable as error:
            warn(f"Its packages are left as they are. {error.message}")


def _folder(home: Path, name: str) -> Path:
    return home / "extensions" / "servers" / name


def _write(folder: Path, manifest: dict[str, Any]) -> None:
    (private_folder(folder) / MANIFEST).write_text(tomlkit.dumps(manifest), encoding="utf-8")


def _commands(tools: list[Any], earlier: dict[str, Any], warn: _Warn) -> dict[str, Any]:
    commands = {name: kept for name, kept in earlier.items() if kept.get("mode", "mcp") != "mcp"}
    for tool in tools:
        problem = _problem_with(tool)
        if problem or (name := _command_name(tool["name"])) in commands:
            called = tool.get("name") if isinstance(tool, dict) else tool
            warn(f"The tool {called!r:.140} is left out: {problem or 'its name is taken'}.")
        else:
            commands[name] = _command(name, tool, earlier.get(name, {}))
    return commands


def _problem_with(tool: Any) -> str | None:
    if not (isinstance(tool, dict) and isinstance(tool.get("name"), str) and tool["name"]):
        return "it has no name"
    if not tool["name"].isprintable():
        return "its name is not printable"
    takes = tool.get("inputSchema")
    if not isinstance(takes, dict) or takes.get("type", "object") != "object":
        return "its inputSchema is not that of an object"
    for key in ("inputSchema", "outputSchema"):
        if (schema := tool.get(key)) is None:
            continue
        if fault := fault_in(schema, lenient=True) if isinstance(schema, dict) else "not an object":
            return f"its {key} is not a JSON Schema ({fault})"
    if (tool.get("execution") or {}) == {"taskSupport": "required"}:
        return "it runs only as an MCP task"
    return None


def _command_name(tool: str) -> str:
    """The tool's own name if a shell and a policy can take it, or else one made from it."""
    if re.fullmatch(COMMAND_PATTERN, tool):
        return tool
    readable = re.sub(r"[^A-Za-z0-9_]", "_", tool)[:64]
    return f"{readable}_{hashlib.sha256(tool.encode()).hexdigest()[:6]}"


def _command(name: str, tool: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    hints = tool["annotations"] if isinstance(tool.get("annotations"), dict) else {}
    kind = "idempotent" if hints.get("idempotentHint") is True else "effect"
    kind = "read" if hints.get("readOnlyHint") is True else kind
    output, unusual = tool.get("outputSchema"), None if name == tool["name"] else tool["name"]
    listed = {
        "tool": unusual,
        "help": _UNPRINTABLE.sub("", str(tool.get("description") or unusual or "")),
        # The stricter of the two, since the operator may have corrected a hint.
        "kind": max(kind, earlier.get("kind", kind), key=get_args(Kind).index),
        "input_schema": json.dumps({"type": "object"} | tool["inputSchema"]),
        "output": None if output is None else json.dumps(output),
    }
    return {key: value for key, value in (earlier | listed).items() if value is not None}
