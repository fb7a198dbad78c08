"""The settings model, and where its values come from."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tenure.kernel.errors import CannotStart

PREFIX = "TENURE_"
FOR_CLIENTS = ("TENURE_URL", "TENURE_TOKEN")
"""Variables with which commands find a host. They are not its settings."""

ENDPOINTS_MAX = 32


def _not_blank(value: object) -> object:
    """An empty path would mean the current folder, and is more often a variable that is unset."""
    if isinstance(value, str) and not value.strip():
        raise ValueError("the path is empty")
    return value


def _address(url: str, schemes: tuple[str, ...]) -> str:
    """Addresses are shown in plans and reports, so none may hold a credential."""
    try:
        parts = urlsplit(url)
        whole = parts.hostname and (parts.port or parts.scheme != "tcp")
    except ValueError:
        whole = False
    if not (whole and parts.scheme in schemes and url.isascii()) or {*"@?"} & {*url}:
        form = " or ".join(f"{scheme}://HOST:PORT" for scheme in schemes)
        raise ValueError(f"an address is {form} in ASCII, with no user, password or query")
    return url


def _endpoints(urls: tuple[str, ...]) -> tuple[str, ...]:
    if len(urls) > ENDPOINTS_MAX:
        raise ValueError(f"there may be {ENDPOINTS_MAX} at most")
    return tuple(_address(url, ("http", "https", "tcp")) for url in urls)


def _collector(url: str) -> str:
    return _address(url, ("http", "https"))


def _ray_head(address: str) -> str:
    try:
        if "/" not in address:
            return _address(f"tcp://{address}", ("tcp",)).removeprefix("tcp://")
    except ValueError:
        pass
    raise ValueError("it is the head's HOST:PORT, such as 10.0.0.5:6379, with no scheme")


Seconds = Annotated[float, Field(gt=0, le=10**9)]
Count = Annotated[int, Field(ge=1)]
Place = Annotated[Path, BeforeValidator(_not_blank), AfterValidator(Path.expanduser)]
Words = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda v: v.replace(",", " ").split() if isinstance(v, str) else v),
]


class Settings(BaseModel):
    """A keyword or flag beats `TENURE_<KEY>`, which beats `.env`, which beats `tenure.toml`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    home: Place = Field(
        default=Path(".tenure"),
        description="The folder for the store, blobs and lock. Private to you.",
    )
    store: str | None = Field(
        default=None,
        repr=False,
        description="A postgresql:// URL, or env:NAME or file:PATH holding one. Default: SQLite.",
    )
    redis: str | None = Field(
        default=None,
        repr=False,
        description="A redis:// URL, to speed up several hosts on PostgreSQL.",
    )
    blobs: str | None = Field(
        default=None,
        repr=False,
        description="s3://BUCKET/PREFIX or a folder, for large values. Default: with the store.",
    )
    store_connections: Count = Field(
        default=8, description="The size of the PostgreSQL connection pool."
    )
    lease_ttl: Seconds = Field(
        default=30, description="Seconds until a frozen host's sessions move. Renewed each third."
    )
    backend: Literal["local", "ray"] = Field(
        default="local", description="Where agents run: in this process, or in shards on Ray."
    )
    ray_address: Annotated[str, AfterValidator(_ray_head)] | None = Field(
        default=None, description="HOST:PORT of a Ray head. Default: a private, local cluster."
    )
    ray_shards: Annotated[int, Field(ge=1, le=256)] | None = Field(
        default=None, description="Shards on each Ray node. Default: one for each of its CPUs."
    )
    retention: Seconds | None = Field(
        default=None, description="Seconds after which events are pruned. Default: keep everything."
    )
    archives: Place | None = Field(
        default=None, description="A folder that events are copied to before they are pruned."
    )
    policy: Literal["queue", "reject", "interrupt", "coalesce"] = Field(
        default="queue", description="What happens to an input that finds its session busy."
    )
    queue_max: Count = Field(default=32, description="Inputs that may wait in one session.")
    coalesce_max: Count = Field(
        default=256, description="Inputs that may be coalesced into one turn."
    )
    coalesce_quiet: float = Field(
        default=0, ge=0, description="Seconds without a new part before a coalesced turn starts."
    )
    max_active: Count = Field(
        default=500, description="Turns that may run at once in this process."
    )
    backlog_max: Count = Field(
        default=10_000, description="Sessions per tenant that may wait for a slot."
    )
    approvals: Literal["ask", "deny", "fail"] = Field(
        default="ask", description="With no one to ask: deny each approval, or fail its turn."
    )
    cancel_timeout: Seconds = Field(
        default=10, description="Seconds for a cancelled turn to clean up."
    )
    shutdown_timeout: Seconds = Field(
        default=30, description="Seconds for running effects at a stop."
    )
    idle_timeout: float = Field(
        default=30, ge=0, le=10**9, description="Seconds before an idle session leaves memory."
    )
    listen: str | None = Field(
        default=None, description="HOST:PORT for clients and operators. Port 0 takes a free one."
    )
    socket: Place | None = Field(
        default=None, description="A Unix socket to serve on. Private to you."
    )
    tokens: Words = Field(
        default=(),
        description="Hashed tokens, as `tenure token create --for-settings` prints them.",
    )
    tls_cert: Place | None = Field(
        default=None, description="A PEM certificate chain, to serve TLS."
    )
    tls_key: Place | None = Field(
        default=None, description="Its PEM key, unless that is in the same file."
    )
    tls_proxy: bool = Field(default=False, description="A proxy in front of this host serves TLS.")
    allowed_hosts: Words = Field(
        default=(), description="Host names that clients may reach this host by."
    )
    allowed_origins: Words = Field(
        default=(), description="Origins of other web pages that may call it."
    )
    frame_max_bytes: int = Field(
        default=1024 * 1024, ge=1024, description="The size of one request."
    )
    max_connections: Count = Field(
        default=4096, description="Sockets and event streams open at once."
    )
    rate_limit: Count = Field(default=2000, description="Requests a second for one token.")
    recovery_strict: bool = Field(
        default=False,
        description="Check every log at the start, and refuse to start on any damage.",
    )
    required_endpoints: Annotated[Words, AfterValidator(_endpoints)] = Field(
        default=(),
        description="http://, https:// or tcp:// URLs without which this host is not ready.",
    )
    probe_interval: Seconds = Field(
        default=5, description="Seconds between probes of what this host depends on."
    )
    probe_timeout: Seconds = Field(default=2, description="Seconds for one probe to answer.")
    probe_smoke: bool = Field(
        default=False, description="Let operators run real work through /readyz?smoke=full."
    )
    plugins: Words = Field(
        default=(), description="The plugins to use, by distribution, or none. Default: all."
    )
    otlp_endpoint: Annotated[str, AfterValidator(_collector)] | None = Field(
        default=None, description="An OTLP/HTTP collector for spans, as http://HOST:4318."
    )


def load_settings(given: Mapping[str, object] | None = None) -> Settings:
    """A value of None in `given` counts as not given."""
    keywords = {key: value for key, value in (given or {}).items() if value is not None}
    values: dict[str, object] = {}
    sources: dict[str, str] = {}
    for source, layer in _layers(keywords):
        values |= layer
        sources |= dict.fromkeys(layer, source)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            near = get_close_matches(key, Settings.model_fields, n=1)
            raise CannotStart(
                f"There is no setting {key!r} (from {sources[key]}).",
                f"Did you mean {near[0]!r}?" if near else "`.env.example` lists the settings.",
            ) from None
        raise CannotStart(
            f"The setting {key!r} (from {sources[key]}) is not valid: {problem['msg']}.",
            Settings.model_fields[key].description or "",
        ) from None


def env_example() -> str:
    lines = ["# Copy to .env and uncomment what you change. Durations are seconds."]
    for key, field in Settings.model_fields.items():
        default = "" if field.default in (None, ()) else str(field.default)
        value = default.lower() if isinstance(field.default, bool) else default
        lines += ["", f"# {field.description}", f"# {PREFIX}{key.upper()}={value}"]
    return "\n".join(lines) + "\n"


def _layers(keywords: dict[str, object]) -> Iterator[tuple[str, Mapping[str, object]]]:
    toml, dotenv = Path("tenure.toml"), Path(".env")
    if toml.is_file():
        yield str(toml), _read_toml(toml)
    if dotenv.is_file():
        yield str(dotenv), _from_variables(_read_dotenv(dotenv))
    yield "the environment", _from_variables(os.environ)
    yield "a keyword or flag", keywords


def _from_variables(variables: Mapping[str, str | None]) -> dict[str, object]:
    return {
        name[len(PREFIX) :].lower(): value.strip()
        for name, value in variables.items()
        if name.upper().startswith(PREFIX) and name not in FOR_CLIENTS and value and value.strip()
    }


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(path))
    except tomllib.TOMLDecodeError as error:
        raise CannotStart(f"{path} is not valid TOML: {error}.", "Mend that line.") from None


def _read_dotenv(path: Path) -> dict[str, str | None]:
    from io import StringIO

    from dotenv import dotenv_values
    from dotenv.parser import parse_stream

    text = _text(path)
    for line in parse_stream(StringIO(text)):
        broken = line.error or (line.key and line.value is None)
        if broken and PREFIX in line.original.string.upper():
            raise CannotStart(
                f"{path} has a setting that cannot be read, at or after line {line.original.line}.",
                "Write it as TENURE_KEY=value.",
            )
    return dotenv_values(stream=StringIO(text))


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise CannotStart(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except OSError as error:
        raise CannotStart(f"{path} cannot be read: {error.strerror}.", "Check it.") from None
