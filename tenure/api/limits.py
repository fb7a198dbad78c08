"""Adds up what the hosts say of the shared limits."""

from __future__ import annotations

from collections.abc import Iterable

from tenure.actors.shared_limit import strictest
from tenure.kernel.events import Payload
from tenure.kernel.results import WAITERS_LISTED, LimitUse, LimitWaiter


def add_up(hosts: Iterable[dict[str, Payload] | None]) -> list[LimitUse]:
    """Takes each host's `Shares.describe`, or None from one that has no limits or no answer."""
    parts: dict[str, list[Payload]] = {}
    for host in hosts:
        for name, part in (host or {}).items():
            parts.setdefault(name, []).append(part)
    return [_use(name, parts[name]) for name in sorted(parts)]


def _use(name: str, parts: list[Payload]) -> LimitUse:
    quota = strictest(part["quota"] for part in parts)
    waiters = [LimitWaiter(*waiter) for part in parts for waiter in part["waiters"]]
    return LimitUse(
        name,
        quota.get("concurrency"),
        quota.get("per_minute"),
        sum(part["in_use"] for part in parts),
        sum(part["waiting"] for part in parts),
        max(part["last_minute"] for part in parts) if "per_minute" in quota else None,
        max(part["held_for"] for part in parts),
        sorted(waiters, key=lambda waiter: -waiter.seconds)[:WAITERS_LISTED],
    )
