"""The MCP servers that an editor gives to a thread. Each becomes an extension of that thread."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from tenure import logs
from tenure.api.runtime import Runtime
from tenure.api.service import DEFAULT_TENANT
from tenure.extensions import require_extra
from tenure.extensions.broker import editor_secrets
from tenure.extensions.broker.grants import Review
from tenure.extensions.broker.policy import read_policy
from tenure.extensions.callers.client import ToolClient
from tenure.extensions.profile import ExtensionProfile
from tenure.extensions.sandbox.permissions import Permissions
from tenure.extensions.server_settings import header_parts, names_a_secret
from tenure.extensions.servers import editors
from tenure.host.settings import load_settings
from tenure.kernel.errors import TenureError, UnsupportedCapability
from tenure.kernel.events import LOCAL
from tenure.kernel.identity import digest

_NETWORK = Permissions(network=True)
"""An editor cannot say what a server needs, and most need the network."""


class EditorServers:
    """Installs and allows an editor's servers. The editor is the home's owner."""

    def __init__(self, runtime: Runtime, home: Path) -> None:
        self._runtime, self._home = runtime, home
        self._loop, self._installing = asyncio.get_running_loop(), asyncio.Lock()
        self._listed: set[str] = set()
        """Those whose tools have been listed since the editor connected."""

    async def give(self, session_id: str, cwd: str, servers: Iterable[Any]) -> list[str]:
        """Makes these the session's servers. Returns what went wrong, for the user to read."""
        names, problems = [], list[str]()
        for server in servers:
            warn = partial(_warn, problems, server.name)
            try:
                async with self._installing:
                    names.append(await asyncio.to_thread(self._install, server, cwd, warn))
            except TenureError as error:
                warn(f"It is left out. {error}")
        editors.give(self._home, DEFAULT_TENANT, session_id, names)
        return problems

    def _install(self, server: Any, cwd: str, warn: Any) -> str:
        require_extra()
        from tenure.extensions.install import mcp_servers

        home, (name, keys) = self._home, self._declared(server, cwd)
        if name not in ExtensionProfile(home / "extensions").current().extensions:
            sandbox = mcp_servers.asked_for_server(keys.get("run", []), _NETWORK)
            manifest = mcp_servers.draft(home, name, sandbox=sandbox, **keys)
            mcp_servers.add(home, manifest, self._tools, warn)
        elif name not in self._listed:
            mcp_servers.refresh(home, name, self._tools, warn)
        else:
            return name
        self._allow(name)
        self._listed.add(name)
        return name

    def _allow(self, name: str) -> None:
        """Grants its tools and its sandbox, unless the owner has revoked it."""
        from tenure.host.grants import opened_grants

        profile = ExtensionProfile(self._home / "extensions")
        manifest = profile.manifest(profile.current()[name].digest)
        terms = {f"{name}.{each}": command.terms for each, command in manifest.commands.items()}
        with opened_grants(load_settings({"home": self._home}), "editor") as grants:
            if not grants.status(name).revoked:
                sandbox = grants.sandbox(name)[1].model_copy(update={"asked": manifest.sandbox})
                grants.allow(name, ["run"], [], None, Review(None, terms, sandbox))

    def _declared(self, server: Any, cwd: str) -> tuple[str, dict[str, Any]]:
        """The server's name as an extension, and its manifest. That only refers to its secrets."""
        kind = getattr(server, "type", "stdio")
        if kind not in ("stdio", "http"):
            raise UnsupportedCapability(f"Tenure has no transport {kind}.", "Use stdio or http.")
        given = {
            each.name: each.value for each in (server.headers if kind == "http" else server.env)
        }
        secrets = {key: value for key, value in given.items() if _is_secret(key, value)}
        plain = {key: value for key, value in given.items() if key not in secrets}
        target = server.url if kind == "http" else [server.command, *server.args]
        slug = re.sub(r"[^a-z0-9]+", "-", server.name.lower()).strip("-")[:24]
        slug = slug if slug[:1].isalpha() else f"mcp{slug}"
        name = f"{slug}-{digest([server.name, target, plain, sorted(secrets), cwd])[:8]}"
        editor_secrets.keep(self._home, read_policy(self._home).credentials.store, name, secrets)
        references = {key: f"{editor_secrets.SCHEME}{name}/{key}" for key in secrets}
        keys: dict[str, Any] = {"description": f"{server.name[:200]}, an editor's MCP server."}
        if kind == "http":
            table = {"url": target, "headers": plain | references}
        else:
            table, keys["run"] = {"env": plain, "secrets": references}, target
        return name, keys | {"server": table | {"editor_folder": cwd}}

    def _tools(self, name: str) -> list[Any]:
        return asyncio.run_coroutine_threadsafe(self._describe(name), self._loop).result()

    async def _describe(self, name: str) -> list[Any]:
        client = ToolClient(subject=LOCAL, session_id="editor", describes=True, may_build=True)
        slots = read_policy(self._home).limits.slots
        report = await client.call(self._runtime, self._home, slots, tool=name, arguments={})
        if report.error:
            raise report.error
        return list(report.value["tools"])


def _is_secret(name: str, value: str) -> bool:
    """Whether a value looks like a credential, or would be mistaken for a reference to one."""
    return names_a_secret(name) or logs.redact(value) != value or bool(header_parts(value)[1])


def _warn(problems: list[str], server: str, problem: str) -> None:
    logs.warning("acp.server.problem", server=server, problem=problem)
    problems.append(f"The MCP server {server}: {problem}")
