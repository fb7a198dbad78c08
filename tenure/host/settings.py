"""The settings model, and where its values come from."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pydantic_core import CoreSchema, SchemaValidator, ValidationError

from tenure.actors.wiring import Limits
from tenure.host import setting_kinds as kinds
from tenure.kernel.errors import CannotStart
from tenure.kernel.results import Policy
from tenure.kernel.transaction import Rules

BACKENDS = "local", "ray"
PREFIX = "TENURE_"
FOR_CLIENTS = ("TENURE_URL", "TENURE_TOKEN")
"""Variables with which commands find a host. They are not its settings."""

# The kernel and the actors also run with no host, so they hold the defaults of their own settings.
_RULES, _LIMITS = Rules(), Limits()


def _setting(default: object, kind: CoreSchema, description: str) -> Any:
    return field(default=default, metadata={"kind": kind, "description": description})


@dataclass(frozen=True, repr=False)  # A URL among them may hold a password.
class Settings:
    """Every setting of a host, with its default, its check and its line in the docs.

    A keyword or flag beats `TENURE_<KEY>`, which beats `.env`, which beats `tenure.toml`.
    """

    home: Path = _setting(
        Path(".tenure"), kinds.PATH, "The folder for the store, blobs and lock. Private to you."
    )
    store: str | None = _setting(
        None,
        kinds.TEXT,
        "A postgresql:// URL, or a reference to one, such as env:NAME. Default: SQLite.",
    )
    redis: str | None = _setting(
        None, kinds.TEXT, "A redis:// URL, to speed up several hosts on PostgreSQL."
    )
    blobs: str | None = _setting(
        None,
        kinds.TEXT,
        "s3://BUCKET/PREFIX or a folder, for large values. Default: with the store.",
    )
    store_connections: int = _setting(8, kinds.COUNT, "The size of the PostgreSQL connection pool.")
    lease_ttl: float = _setting(
        30.0, kinds.SECONDS, "Seconds until other hosts take over a frozen host's sessions."
    )
    workers: int = _setting(
        _LIMITS.workers,
        kinds.integer(0, 256),
        "Processes that run agents. With 0, the host's own does.",
    )
    worker_memory_max: int | None = _setting(
        None, kinds.BYTES, "Bytes, or a size such as 2GiB, above which a worker is replaced."
    )
    worker_block_timeout: float = _setting(
        _LIMITS.worker_block_timeout,
        kinds.SECONDS,
        "Seconds for which a worker's loop may be blocked before it is killed.",
    )
    reload_timeout: float = _setting(
        _LIMITS.reload_timeout,
        kinds.SECONDS,
        "Seconds for running turns to end on the old code after a reload.",
    )
    backend: str = _setting(
        "local",
        kinds.one_of(*BACKENDS),
        "Where agents run: in this process, or in shards on Ray.",
    )
    ray_address: str | None = _setting(
        None, kinds.RAY_HEAD, "HOST:PORT of a Ray head. Default: a private, local cluster."
    )
    ray_shards: int | None = _setting(
        None, kinds.integer(most=256), "Shards on each Ray node. Default: one for each of its CPUs."
    )
    retention: float | None = _setting(
        None, kinds.SECONDS, "Seconds after which events are pruned. Default: keep everything."
    )
    archives: Path | None = _setting(
        None, kinds.PATH, "A folder that events are copied to before they are pruned."
    )
    app_version: str | None = _setting(
        None, kinds.VERSION, "Names the agents' code. Default: a digest of the app's own source."
    )
    renamed_agents: tuple[str, ...] = _setting(
        (), kinds.RENAMES, "OLD=NEW pairs. Sessions stored under the name OLD are run by agent NEW."
    )
    policy: str = _setting(
        _RULES.policy,
        kinds.one_of(*(policy.value for policy in Policy)),
        "What happens to an input that finds its session busy.",
    )
    queue_max: int = _setting(_RULES.queue_max, kinds.COUNT, "Inputs that may wait in one session.")
    coalesce_max: int = _setting(
        _RULES.coalesce_max, kinds.COUNT, "Inputs that may be coalesced into one turn."
    )
    coalesce_quiet: float = _setting(
        _RULES.coalesce_quiet,
        kinds.SECONDS_OR_ZERO,
        "Seconds without a new input before a coalesced turn starts.",
    )
    max_active: int = _setting(
        _LIMITS.max_active, kinds.COUNT, "Turns that may run at once in this process."
    )
    backlog_max: int = _setting(
        _LIMITS.backlog_max, kinds.COUNT, "Sessions per tenant that may wait for a slot or a limit."
    )
    limits: Mapping[str, Mapping[str, int]] | None = _setting(
        None, kinds.LIMITS, 'Shared limits, as {"openai": {"concurrency": 20, "per_minute": 500}}.'
    )
    approvals: str = _setting(
        _RULES.approvals,
        kinds.one_of("ask", "deny", "fail"),
        "What an approval does: ask a person, deny at once, or fail its turn.",
    )
    notify_url: str | None = _setting(
        None, kinds.TEXT, "Gets a signed POST when a question waits for staff or a session is held."
    )
    notify_secret: str | None = _setting(
        None, kinds.TEXT, "The key that signs those POSTs, or env:NAME or file:PATH holding it."
    )
    cancel_timeout: float = _setting(
        _LIMITS.cancel_timeout, kinds.SECONDS, "Seconds for a cancelled turn to clean up."
    )
    shutdown_timeout: float = _setting(
        _LIMITS.shutdown_timeout, kinds.SECONDS, "Seconds for effects to end at shutdown."
    )
    idle_timeout: float = _setting(
        _LIMITS.idle_timeout,
        kinds.SECONDS_OR_ZERO,
        "Seconds before an idle session or waiting turn leaves memory.",
    )
    max_waiting: int = _setting(
        _LIMITS.max_waiting,
        kinds.integer(0),
        "Waiting turns that stay in memory. The others replay when they wake.",
    )
    listen: str | None = _setting(
        None, kinds.TEXT, "HOST:PORT for clients and operators. Port 0 takes a free one."
    )
    socket: Path | None = _setting(None, kinds.PATH, "A Unix socket to serve on. Private to you.")
    tokens: tuple[str, ...] = _setting(
        (), kinds.LIST, "Hashed tokens, as `tenure token create --for-settings` prints them."
    )
    tls_cert: Path | None = _setting(None, kinds.PATH, "A PEM certificate chain, to serve TLS.")
    tls_key: Path | None = _setting(
        None, kinds.PATH, "Its PEM key, unless that is in the same file."
    )
    tls_proxy: bool = _setting(False, kinds.BOOLEAN, "A proxy in front of this host serves TLS.")
    allowed_hosts: tuple[str, ...] = _setting(
        (), kinds.LIST, "Host names that clients may reach this host by."
    )
    allowed_origins: tuple[str, ...] = _setting(
        (), kinds.LIST, "Origins of other web pages that may call it."
    )
    frame_max_bytes: int = _setting(1024 * 1024, kinds.integer(1024), "The largest request.")
    max_connections: int = _setting(4096, kinds.COUNT, "Sockets and event streams open at once.")
    rate_limit: int = _setting(2000, kinds.COUNT, "Requests a second for one token.")
    recovery_strict: bool = _setting(
        False, kinds.BOOLEAN, "Check every log at the start, and refuse to start on any damage."
    )
    required_endpoints: tuple[str, ...] = _setting(
        (),
        kinds.ENDPOINTS,
        "http://, https:// or tcp:// URLs without which this host is not ready.",
    )
    probe_interval: float = _setting(
        5.0, kinds.SECONDS, "Seconds between probes of what this host depends on."
    )
    probe_timeout: float = _setting(2.0, kinds.SECONDS, "Seconds for one probe to answer.")
    probe_smoke: bool = _setting(
        False, kinds.BOOLEAN, "Let operators run real work through /readyz?smoke=full."
    )
    plugins: tuple[str, ...] = _setting(
        (), kinds.LIST, "The plugins to use, by distribution, or none. Default: all."
    )
    otlp_endpoint: str | None = _setting(
        None, kinds.WEB_ADDRESS, "An OTLP/HTTP collector for spans, as http://HOST:4318."
    )


DEFAULTS: dict[str, Any] = {each.name: each.default for each in fields(Settings)}
DESCRIPTIONS: dict[str, str] = {
    each.name: each.metadata["description"] for each in fields(Settings)
}
_KINDS: dict[str, CoreSchema] = {each.name: each.metadata["kind"] for each in fields(Settings)}


def load_settings(given: Mapping[str, object] | None = None, **defaults: object) -> Settings:
    """Reads and checks the settings from all of their sources. `given` holds keywords or flags.

    A value of None in `given` counts as not given. Any source beats `defaults`.
    """
    keywords = {key: value for key, value in (given or {}).items() if value is not None}
    found = {
        key: (value, source) for source, layer in _layers(keywords) for key, value in layer.items()
    }
    values: dict[str, Any] = defaults | {key: _checked(key, *found[key]) for key in found}
    return Settings(**values)


def env_example() -> str:
    """The text of `.env.example`."""
    lines = ["# Copy to .env and uncomment what you change. Durations are seconds."]
    for key, description in DESCRIPTIONS.items():
        lines += ["", f"# {description}", f"# {PREFIX}{key.upper()}={shown_default(key)}"]
    return "\n".join(lines) + "\n"


def shown_default(key: str) -> str:
    """A setting's default as a user would write it, for help texts and the docs."""
    default = DEFAULTS[key]
    if isinstance(default, bool):
        return str(default).lower()
    return "" if default in (None, ()) else str(default).removesuffix(".0")


def _checked(key: str, value: object, source: str) -> Any:
    if key not in _KINDS:
        from difflib import get_close_matches

        near = get_close_matches(key, _KINDS, n=1)
        raise CannotStart(
            f"There is no setting {key!r} (from {source}).",
            f"Did you mean {near[0]!r}?" if near else "`.env.example` lists the settings.",
        )
    try:
        return SchemaValidator(_KINDS[key]).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise CannotStart(
            f"The setting {key!r} (from {source}) is not valid: {problem}.", DESCRIPTIONS[key]
        ) from None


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
    import tomllib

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
