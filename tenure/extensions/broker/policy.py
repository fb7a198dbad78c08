"""The schema and loading of `policy.toml`: the operator's rules, and the services they name."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults)

import hashlib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from tenure import logs
from tenure.extensions import POLICY
from tenure.extensions.documents import Table, read_document
from tenure.extensions.manifest import Guarantee, Name
from tenure.extensions.urls import SecureUrl
from tenure.kernel.errors import CannotStart, InvalidArgument
from tenure.kernel.events import LOCAL
from tenure.ports.secrets import is_reference

STORED = "stored"

Operation = Literal["run", "program", "build", "describe", "reconcile"]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _any_case(*choices: str) -> BeforeValidator:
    return BeforeValidator(lambda value: word if (word := str(value).lower()) in choices else value)


def _pattern(text: str) -> str:
    # A pattern that can never match would quietly switch a deny rule off.
    if not text or text != text.strip() or "," in text:
        raise ValueError(f'{text!r} matches nothing; for several, write ["one", "another"]')
    return text


def _command_pattern(text: str) -> str:
    if not text.startswith("effect:") and (" " in text or not set(text) & set(".*")):
        raise ValueError('write "EXTENSION.COMMAND", "EXTENSION.*" or "effect:NAME"')
    return text


def _subject_pattern(text: str) -> str:
    if text not in (LOCAL, "*") and ":" not in text:
        raise ValueError(
            'write "local", "LOGIN:USER", "token:NAME", "TENANT/token:NAME", "tenant:NAME" or "*"'
        )
    return text


def _approver_pattern(text: str) -> str:
    if text not in (LOCAL, "*") and not text.startswith("token:") and "/token:" not in text:
        raise ValueError('write "local", "token:NAME", "TENANT/token:NAME" or "*"')
    return text


def _reference(text: str) -> str:
    if not is_reference(text):
        raise ValueError(
            'never the secret itself: write "env:NAME", "file:PATH" or "keyring:SERVICE/USER"'
        )
    return text


def _stored_or_reference(text: str) -> str:
    return text if text == STORED else _reference(text)


def _declared(table: str) -> AfterValidator:
    def check(pattern: str, info: ValidationInfo) -> str:
        known = (info.context or {}).get(table)
        names = known if isinstance(known, dict) else {}
        if pattern != "*" and not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"there is no [{table}.{pattern}]")
        return pattern

    return AfterValidator(check)


_Pattern = Annotated[str, AfterValidator(_pattern)]
_CommandPattern = Annotated[_Pattern, AfterValidator(_command_pattern)]
_SubjectPattern = Annotated[_Pattern, AfterValidator(_subject_pattern)]
_T = TypeVar("_T")
_OneOrMore = Annotated[list[_T], Field(min_length=1), BeforeValidator(_listed)]
_Reference = Annotated[str, AfterValidator(_reference)]
_Operation = Annotated[Operation, _any_case(*get_args(Operation))]
_Seconds = Annotated[float, Field(gt=0)]


class _Rule(Table):
    subject: _OneOrMore[_SubjectPattern] = ["*"]
    command: _OneOrMore[_CommandPattern] = ["*"]
    resource: _OneOrMore[Annotated[_Pattern, _declared("resources")]] = ["*"]
    operation: _OneOrMore[_Operation] = list(get_args(Operation))

    def applies_to(self, subjects: Iterable[str]) -> bool:
        return any(_matches(subject, self.subject) for subject in subjects)

    def covers(self, command: str, resource: str | None, operation: str) -> bool:
        return (
            _matches(command, self.command)
            and _matches(resource or "", self.resource)
            and operation in self.operation
        )


class _Allow(_Rule):
    subject: _OneOrMore[_SubjectPattern]
    command: _OneOrMore[_CommandPattern]
    operation: _OneOrMore[_Operation] = ["run", "build"]
    limit: dict[str, Annotated[float, Field(ge=0)]] = {}
    consent: _Seconds | None = None
    approvers: _OneOrMore[Annotated[_Pattern, AfterValidator(_approver_pattern)]] | None = None
    service: bool = False

    @model_validator(mode="after")
    def _approvers_are_asked(self) -> Self:
        if self.approvers and not self.consent:
            raise ValueError("`approvers` needs `consent`, or no one is asked")
        return self

    @model_validator(mode="after")
    def _has_its_service(self, info: ValidationInfo) -> Self:
        if self.service and not (info.context or {}).get("service"):
            raise ValueError("`service = true` needs a [service] table")
        return self


class Resource(Table):
    """A protected service. Tenure hands out its address and credential only on admission."""

    url: SecureUrl
    guarantees: list[Annotated[Guarantee, _any_case(*get_args(Guarantee))]] = []
    login: Annotated[Name, _declared("logins")] | None = None
    scope: str | None = None
    secret: Annotated[str, AfterValidator(_stored_or_reference)] | None = None

    @model_validator(mode="after")
    def _has_one_credential(self) -> Self:
        if self.login and self.secret:
            raise ValueError("give `login` or `secret`, not both")
        return self


class Provider(Table):
    """An OpenID Connect provider."""

    issuer: SecureUrl
    client_id: str
    scope: str = "openid"
    lifetime: _Seconds = 12 * 3600
    redirect_port: Annotated[int, Field(ge=0, le=65_535)] = 0
    """For a provider that knows the redirect address by its port too. 0 is any free one."""
    send_resource: bool = True
    """Whether it is told which resources a token is for (RFC 8707). Some providers refuse that."""
    endpoints: dict[Literal["device_authorization", "revocation"], SecureUrl] = {}
    """Those that the provider has but leaves out of its metadata."""


class ServiceConfig(Table):
    """The `[service]` table: how to reach the external decision service."""

    url: SecureUrl | None = None
    token: _Reference | None = None
    adapter: str | None = None
    timeout: _Seconds = 2

    @model_validator(mode="after")
    def _has_one_way_in(self) -> Self:
        if (self.url is None) == (self.adapter is None):
            raise ValueError("give either `url` or `adapter`")
        return self


class _Catalogue(Table):
    """A `[[catalogue]]` table. A search fails if a `required` one is down."""

    url: SecureUrl
    required: bool = True


class _Credentials(Table):
    store: Annotated[str, _any_case("keyring", "file")] = "keyring"


class _Limits(Table):
    slots: Annotated[int, Field(ge=1, le=4096)] = 64
    stall: _Seconds = 30
    servers: Annotated[int, Field(ge=1, le=4096)] = 32
    server_idle: _Seconds = 300


class AccessPolicy(Table):
    """The whole of `policy.toml`."""

    allow: list[_Allow] = []
    deny: list[_Rule] = []
    resources: dict[Name, Resource] = {}
    logins: dict[Name, Provider] = {}
    service: ServiceConfig | None = None
    credentials: _Credentials = _Credentials()
    catalogue: list[_Catalogue] = []
    limits: _Limits = _Limits()

    @model_validator(mode="after")
    def _subjects_are_distinct(self) -> Self:
        if taken := self.logins.keys() & {"token", "tenant"}:
            raise ValueError(f"a login cannot be called {taken.pop()}")
        return self


def read_policy(home: Path) -> AccessPolicy:
    path = home / POLICY
    if not path.exists() and not path.is_symlink():
        return AccessPolicy()
    try:
        return read_document(path, AccessPolicy)
    except InvalidArgument as error:
        raise CannotStart(error.message, error.suggestion) from None


def fingerprint(policy: AccessPolicy) -> str:
    """Tells one policy from another in the audit trail. Its comments and layout do not count."""
    digest = hashlib.sha256(policy.model_dump_json(exclude_defaults=True).encode()).hexdigest()
    return f"{digest[:12]}, with {len(policy.allow)} allow and {len(policy.deny)} deny rules"


class PolicyFile:
    """Reloads the policy when its file changes. A bad edit leaves the last good one in force."""

    def __init__(self, home: Path) -> None:
        self._home, self._file = home, home / POLICY
        self._seen = self._stamp()
        self._policy = read_policy(home)

    def current(self) -> AccessPolicy:
        stamp = self._stamp()
        # An editor may empty or remove the file while it saves; that must not drop the deny rules.
        if stamp is not None and stamp != self._seen:
            self._seen = stamp
            try:
                self._policy = read_policy(self._home)
            except CannotStart as error:
                logs.error("policy.reload.refused", keeping="the last good one", error=error)
        return self._policy

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            stat = self._file.stat()
        except OSError:
            return None
        return (stat.st_ino, stat.st_size, stat.st_ctime_ns) if stat.st_size else None


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
