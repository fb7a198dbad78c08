"""The manifest, `tenure-extension.toml`: all that is known of an extension without running it."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from tenure.extensions.documents import Table, read_document
from tenure.extensions.sandbox.permissions import Permissions
from tenure.extensions.server_settings import ServerSettings
from tenure.kernel.errors import InvalidArgument, NotFound

MANIFEST = "tenure-extension.toml"
NAME_PATTERN = r"^[a-z][a-z0-9_-]{0,39}$"
COMMAND_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$"


def _plain_requirement(text: str) -> str:
    from packaging.requirements import Requirement

    if Requirement(text).url:
        raise ValueError("a requirement names a package and its versions, never a URL")
    return text


def _from_json(schema: object) -> object:
    """A whole schema may be written as JSON text, since TOML has no null."""
    return json.loads(schema) if isinstance(schema, str) else schema


Name = Annotated[str, Field(pattern=NAME_PATTERN)]
_SUFFIXES = r"(-[0-9A-Za-z][0-9A-Za-z.-]{0,39}|(a|b|rc)[0-9]{1,9})?(\+[0-9A-Za-z.-]{1,40})?"
Version = Annotated[str, Field(pattern=r"^[0-9]{1,9}(\.[0-9]{1,9}){0,3}" + _SUFFIXES + "$")]
Kind = Literal["read", "idempotent", "effect"]
Schema = dict[str, JsonValue]
Guarantee = Literal["idempotency", "lookup"]
_CommandName = Annotated[str, Field(pattern=COMMAND_PATTERN)]
_WholeSchema = Annotated[Schema, BeforeValidator(_from_json)]
_Program = Annotated[list[Annotated[str, Field(pattern=r"^[^\x00]+$")]], Field(min_length=1)]

_PASSTHROUGH_INPUT: Schema = {
    "type": "object",
    "properties": {
        "args": {
            "type": "array",
            "items": {"type": "string", "pattern": "^[^\\u0000]*$"},
            "default": [],
            "description": "The program's arguments.",
        }
    },
    "additionalProperties": False,
}


class _Environment(Table):
    """A Python environment, built from wheels on first use."""

    requirements: list[Annotated[str, AfterValidator(_plain_requirement)]] = []
    index: bool = True


class Command(Table):
    """A `[commands.NAME]` table of the manifest."""

    help: str = ""
    kind: Kind = "effect"
    aliases: list[_CommandName] = []
    mode: Literal["managed", "passthrough", "mcp"] = "managed"
    run: _Program | None = None
    tool: str | None = None
    """What its MCP server calls it, if that differs from the command's name."""
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 60
    input: dict[str, Schema] = {}
    input_schema: _WholeSchema | None = None
    output: _WholeSchema | None = None
    resource: Name | None = None
    credential_env: Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")] | None = None
    spend: dict[str, str | Annotated[float, Field(ge=0)]] = {}
    requires: list[Guarantee] = []
    precondition: str | None = None
    reconcile: str | None = None

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.input and self.input_schema is not None:
            raise ValueError("give `input` or `input_schema`, not both")
        if self.mode == "passthrough" and (self.input or self.input_schema or self.output):
            raise ValueError("a passthrough command has no typed input or output")
        if self.resource is None and (self.requires or self.credential_env):
            raise ValueError("`requires` and `credential_env` need a `resource`")
        if self.mode == "managed" and self.credential_env:
            raise ValueError("a managed command gets its credential from `call.admit()`")
        if self.kind == "read" and (self.spend or self.reconcile or self.precondition):
            raise ValueError("a read has no `spend`, `precondition` or `reconcile`")
        for unit, amount in self.spend.items():
            if isinstance(amount, str) and not self._always_has_number(amount):
                raise ValueError(f"spend.{unit} must name a number input that is not optional")
        return self

    def _always_has_number(self, name: str) -> bool:
        field = self.input.get(name, {})
        return field.get("type") in ("integer", "number") and not field.get("optional")

    @property
    def terms(self) -> str:
        """What the operator allows it on. If an update changes these, it waits for `allow`."""
        how = ["passthrough"] if self.mode == "passthrough" else []
        return ", ".join([self.kind, *how, *([f"on {self.resource}"] if self.resource else [])])

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON Schema of the whole input."""
        if self.mode == "passthrough":
            return _PASSTHROUGH_INPUT
        return self.input_schema if self.input_schema is not None else object_schema(self.input)


class Manifest(Table):
    name: Name
    version: Version
    description: Annotated[str, Field(max_length=500)] = ""
    run: _Program | None = None
    mode: Literal["managed", "mcp"] = "managed"
    environment: _Environment = _Environment()
    server: ServerSettings = ServerSettings()
    sandbox: Permissions = Permissions()
    settings: dict[str, Schema] = {}
    commands: Annotated[dict[_CommandName, Command], Field(max_length=500)] = {}

    @field_validator("commands", mode="before")
    @classmethod
    def _inherit(cls, commands: Any, info: Any) -> Any:
        """A command runs as its extension does, unless it says otherwise."""
        if not isinstance(commands, dict):
            return commands
        shared = {key: info.data[key] for key in ("run", "mode") if key in info.data}
        return {
            name: shared | command if isinstance(command, dict) else command
            for name, command in commands.items()
        }

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        taken = set(self.commands)
        for name, command in self.commands.items():
            if command.run is None and not (command.mode == "mcp" and self.server.url):
                raise ValueError(f"neither command {name} nor the extension says what to `run`")
            for alias in command.aliases:
                if alias in taken:
                    raise ValueError(f"the name {alias} is used twice")
                taken.add(alias)
            for helper in filter(None, (command.precondition, command.reconcile)):
                found = self.commands.get(helper)
                if found is None or (found.kind, found.mode) != ("read", "managed"):
                    raise ValueError(f"{name} refers to {helper}, which is not a managed read")
        return self

    def resolve(self, name: str) -> str:
        """The command that `name` means. An alias has no identity or rights of its own."""
        for real, command in self.commands.items():
            if name == real or name in command.aliases:
                return real
        raise NotFound(
            f"{self.name} has no command {name!r}.",
            f"Its commands are: {', '.join(self.commands) or 'none'}.",
        )


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise InvalidArgument(
            f"There is no {MANIFEST} at the top of {folder}.",
            "Start an extension with `tenure ext init NAME`.",
        )
    return read_document(folder / MANIFEST, Manifest)


def object_schema(fields: dict[str, Schema]) -> dict[str, Any]:
    """The JSON Schema of `fields`. One is required unless it has `default` or `optional`."""
    return {
        "type": "object",
        "properties": {
            name: {key: value for key, value in field.items() if key != "optional"}
            for name, field in fields.items()
        },
        "required": [
            name
            for name, field in fields.items()
            if "default" not in field and not field.get("optional")
        ],
        "additionalProperties": False,
    }
