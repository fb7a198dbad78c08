"""The assembly plan: the adapter behind each port, and the settings that would choose it again."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic_core import to_jsonable_python

from tenure.actors.wiring import Ports
from tenure.host.plugins import Plugin
from tenure.host.settings import PREFIX, Settings
from tenure.kernel.events import Payload

_MAY_HOLD_A_PASSWORD = "store", "redis"


def adapters_of(ports: Ports) -> dict[str, str]:
    adapters = {"store": ports.store, "blobs": ports.blobs, "clock": ports.clock, "ids": ports.ids}
    if ports.cluster:
        adapters |= {"leases": ports.cluster.leases, "bus": ports.cluster.bus}
    return {port: type(adapter).__name__ for port, adapter in adapters.items()}


def settings_of(settings: Settings, plugins: Sequence[Plugin]) -> Payload:
    """Paths are absolute and the plugins are listed, so that it means the same in any folder.

    A URL that may hold a password becomes a reference. Left out, it would quietly mean SQLite.
    """
    given = {key: value for key, value in vars(settings).items() if value is not None}
    values: Payload = to_jsonable_python(given)
    values["plugins"] = sorted({plugin.distribution for plugin in plugins}) or ["none"]
    for key, value in given.items():
        if isinstance(value, Path) or (key == "blobs" and value and "://" not in value):
            values[key] = str(Path(value).expanduser().absolute())
        elif key in _MAY_HOLD_A_PASSWORD and value and not value.startswith(("env:", "file:")):
            values[key] = f"env:{PREFIX}{key.upper()}" if {*"@?"} & {*value} else value
    return values


def as_toml(plan: Payload) -> str:
    lines = [f"# {port}: {adapter}" for port, adapter in plan["ports"].items()]
    for key, value in plan["settings"].items():
        lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}")
    return "\n".join(lines)
