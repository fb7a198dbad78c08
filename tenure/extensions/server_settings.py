"""The manifest's `[server]` table: how an MCP server is reached, and how long it is kept."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from tenure.extensions.documents import Table
from tenure.extensions.urls import SecureUrl
from tenure.ports.secrets import is_reference

_Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_Header = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_SECRET_NAME = re.compile(
    r"(^|[_-])(auth|authorization|cookie|credentials?|pat|pass|passwd)$|(key|token|secret|password)$",
    re.IGNORECASE,
)


class _OAuth(Table):
    """Where a remote server's tokens come from. With no `client_id`, each login registers one."""

    issuer: SecureUrl
    resource: SecureUrl
    client_id: str = ""
    scope: str = ""
    redirect_port: Annotated[int, Field(ge=0, le=65_535)] = 0
    send_resource: bool = True


class ServerSettings(Table):
    """All but `lifetime` is for the operator to say, so no publisher's release may have it."""

    lifetime: Literal["session", "tenant", "call"] = "session"
    env: dict[_Variable, _Text] = {}
    secrets: dict[_Variable, str] = {}
    url: SecureUrl | None = None
    headers: dict[_Header, _Text] = {}
    oauth: _OAuth | None = None
    editor_folder: str | None = None
    """Set if an editor gave the server. It runs in this folder, and only for that editor."""

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        for name, reference in self.secrets.items():
            if not is_reference(reference):
                raise ValueError(f"{name} takes a reference such as env:NAME, never the secret")
        for name, value in self.headers.items():
            if names_a_secret(name) and not header_parts(value)[1]:
                raise ValueError(f"{name} takes a reference such as 'Bearer env:NAME'")
        if self.url and (self.env or self.secrets):
            raise ValueError("a remote server takes headers, and no variables")
        if not self.url and (self.headers or self.oauth):
            raise ValueError("headers and OAuth are for a remote server, which has a URL")
        if self.url and "@" in urlsplit(self.url).netloc:
            raise ValueError("give the password in a header, not in the URL")
        return self

    @property
    def is_operators(self) -> bool:
        return bool(self.model_fields_set - {"lifetime"})


def header_parts(value: str) -> tuple[str, str | None]:
    """A header's own text, and the reference to a secret that follows it, if there is one."""
    if is_reference(value):
        return "", value
    scheme, space, rest = value.partition(" ")
    return (scheme + space, rest) if is_reference(rest) else (value, None)


def names_a_secret(name: str) -> bool:
    """Whether a header or a variable is called as credentials usually are."""
    return _SECRET_NAME.search(name) is not None
