"""The settings as keywords, for type checkers. Nothing imports this module at run time.

`python -m tests.docs.generated` writes the fields, from those of `Settings`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Literal, TypedDict

from tenure.kernel.results import Policy


class SettingKeywords(TypedDict, total=False):
    """A value of None counts as not given."""

    home: str | PathLike[str] | None
    store: str | None
    redis: str | None
    blobs: str | None
    store_connections: int | None
    lease_ttl: float | None
    workers: int | None
    worker_memory_max: int | str | None
    worker_block_timeout: float | None
    reload_timeout: float | None
    backend: Literal["local", "ray"] | None
    ray_address: str | None
    ray_shards: int | None
    retention: float | None
    archives: str | PathLike[str] | None
    app_version: str | None
    renamed_agents: Sequence[str] | None
    policy: Policy | Literal["queue", "reject", "interrupt", "coalesce"] | None
    queue_max: int | None
    coalesce_max: int | None
    coalesce_quiet: float | None
    max_active: int | None
    backlog_max: int | None
    limits: Mapping[str, Mapping[str, int]] | None
    approvals: Literal["ask", "deny", "fail"] | None
    notify_url: str | None
    notify_secret: str | None
    cancel_timeout: float | None
    shutdown_timeout: float | None
    idle_timeout: float | None
    max_waiting: int | None
    listen: str | None
    socket: str | PathLike[str] | None
    tokens: Sequence[str] | None
    tls_cert: str | PathLike[str] | None
    tls_key: str | PathLike[str] | None
    tls_proxy: bool | None
    allowed_hosts: Sequence[str] | None
    allowed_origins: Sequence[str] | None
    frame_max_bytes: int | None
    max_connections: int | None
    rate_limit: int | None
    recovery_strict: bool | None
    required_endpoints: Sequence[str] | None
    probe_interval: float | None
    probe_timeout: float | None
    probe_smoke: bool | None
    plugins: Sequence[str] | None
    otlp_endpoint: str | None
