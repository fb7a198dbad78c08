"""Installed commands as callers see them. All of it is read from manifests; no code runs."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tenure.extensions.broker.admission import LocalRules
from tenure.extensions.broker.policy import Operation
from tenure.extensions.broker.rules import Request
from tenure.extensions.manifest import Command, Kind, Manifest
from tenure.extensions.profile import ExtensionProfile, Installed, Revision
from tenure.extensions.schemas import checked, problem_with
from tenure.kernel.errors import InvalidArgument, TenureError, UnsupportedCapability

_GRANTS_SECONDS = 0.25


@dataclass(frozen=True)
class Tool:
    """One command of one installed extension."""

    extension: Installed
    manifest: Manifest
    command_name: str | None
    """None for the extension's own `describe`."""
    command: Command

    @property
    def name(self) -> str:
        """What `turn.tool` and the policy call it, such as `hello.greet`."""
        return f"{self.extension.name}.{self.command_name or 'describe'}"

    @property
    def model_name(self) -> str:
        """A name that model providers accept: at most 64 letters, digits, `_` and `-`."""
        plain = re.sub(r"[^\w-]", "_", self.name)
        is_ambiguous = self.name.count(".") > 1 or "_" in self.extension.name
        return _tagged(plain, self.name) if is_ambiguous or len(plain) > 64 else plain

    @property
    def bound_name(self) -> str:
        """`model_name` with a suffix that changes when the tool, its settings or its source do."""
        declared = self.command.model_dump(exclude_defaults=True, exclude={"run", "timeout"})
        source = [self.extension.publisher, self.manifest.server.url]
        identity = [self.name, declared, self.kind, self.settings, source]
        return _tagged(self.model_name, json.dumps(identity, sort_keys=True))

    @property
    def description(self) -> str:
        return self.command.help or self.extension.description

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON Schema of its arguments."""
        return self.command.parameters

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """The JSON Schema of an MCP tool's structured content, if it has one."""
        return self.command.output if self.command.mode == "mcp" else None

    @property
    def kind(self) -> Kind:
        """The kind that Tenure treats it as, which may be stricter than its manifest claims."""
        if self.command.mode == "mcp" and self.command_name and not self.extension.trust_hints:
            return "effect"
        if self.command.kind == "idempotent" and self.command.resource:
            return "effect"  # It is harmless only under one action id, and a new call has another.
        return self.command.kind

    @property
    def operation(self) -> Operation:
        if self.command_name is None:
            return "describe"
        return "program" if self.command.mode == "passthrough" else "run"

    @property
    def settings(self) -> dict[str, Any]:
        declared = self.manifest.settings.items()
        defaults = {name: field["default"] for name, field in declared if "default" in field}
        return defaults | self.extension.settings

    def checked(self, arguments: object) -> dict[str, Any]:
        fix = f"See `tenure x {self.extension.name} {self.command_name} --help`."
        if not isinstance(arguments, dict):
            raise InvalidArgument(f"The arguments of {self.name} must be an object.", fix)
        if self.command.mode != "mcp":
            return checked(arguments, self.parameters, f"input for {self.name}", fix)
        # A server fills in its own defaults, and checks what cannot be checked here.
        if problem := problem_with(arguments, self.parameters, lenient=True):
            raise InvalidArgument(f"Bad input for {self.name}: {problem}.", fix)
        return arguments

    def is_for(self, editors_servers: Collection[str]) -> bool:
        """Whether a session with these servers has it. An editor's is only for its own threads."""
        return not self.manifest.server.editor_folder or self.extension.name in editors_servers

    def request(self, caller: str, arguments: dict[str, Any] | None = None) -> Request:
        """The broker request for a call. With no `arguments`, that of the cheapest call."""
        spend = {
            unit: (arguments or {}).get(amount, 0) if isinstance(amount, str) else amount
            for unit, amount in self.command.spend.items()
        }
        return Request(
            caller,
            self.name,
            self.operation,
            self.command.resource,
            payload=arguments,
            spend=spend,
            requires=list(self.command.requires),
            reads_only=self.kind == "read",
            publisher=self.extension.publisher,
            terms=self.command.terms if self.command_name else None,
            is_new=self.command_name in self.extension.new_commands,
        )


def find_tool(profile: ExtensionProfile, revision: Revision, name: str) -> Tool:
    extension, dot, command = name.partition(".")
    if not dot:
        raise InvalidArgument(
            f"{name!r} is not the name of a command.", "Write EXTENSION.COMMAND, as in hello.greet."
        )
    return tool_of(profile, revision[extension], command)


def tool_of(profile: ExtensionProfile, extension: Installed, command: str | None) -> Tool:
    manifest = profile.manifest(extension.digest)
    if command is not None:
        command = manifest.resolve(command)
        return Tool(extension, manifest, command, manifest.commands[command])
    if manifest.run is None and manifest.server.url is None:
        raise UnsupportedCapability(
            f"{extension.name} has no program of its own to describe it.",
            f"`tenure x {extension.name} --help` shows what its manifest says.",
        )
    describe = Command(kind="read", mode=manifest.mode, run=manifest.run, timeout=600)
    return Tool(extension, manifest, None, describe)


def installed_tools(profile: ExtensionProfile) -> Iterator[Tool]:
    for extension in profile.current().extensions.values():
        for name in profile.manifest(extension.digest).commands:
            yield tool_of(profile, extension, name)


def offered_tools(
    profile: ExtensionProfile, rules: LocalRules, caller: str, editors_servers: Collection[str] = ()
) -> list[Tool]:
    """The tools that the local rules allow `caller`. Each call still needs admission."""
    offered = []
    rules.grants.refresh_within(_GRANTS_SECONDS)
    for tool in installed_tools(profile):
        with suppress(TenureError):
            if tool.is_for(editors_servers):
                rules.evaluate(tool.request(caller))
                offered.append(tool)
    return offered


def _tagged(name: str, identity: str) -> str:
    return f"{name[:55]}_{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
