"""Binds a pool of workers to a host. One that has none never imports this."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import to_jsonable_python

from tenure.actors.wiring import Ports
from tenure.host.settings import Settings
from tenure.kernel.errors import CannotStart
from tenure.kernel.events import Payload
from tenure.observability.probes import Capabilities
from tenure.workers.fleet import Fleet
from tenure.workers.process import WorkerProcess
from tenure.workers.store import store_requests
from tenure.workers.worker import WorkerLimits

if TYPE_CHECKING:
    from tenure.observability.tracing import Tracer

COMMAND = sys.executable, "-m", "tenure.host.worker_main"

_READ_AT_RELOAD = "app_version", "renamed_agents"


def make_fleet(
    app: str,
    settings: Settings,
    read_settings: Callable[[], Settings] | None,
    ports: Ports,
    process_folder: Path,
    capabilities: Capabilities,
    tracer: Tracer | None,
    observer: str | None,
    *,
    takes_tool_calls: bool,
) -> Fleet:
    """`read_settings` reads them again, for those that belong to the code which a reload brings."""
    if settings.backend == "ray":
        raise CannotStart(
            "The Ray backend runs agents in its shards, so it takes no workers.",
            "Leave 'workers' at 0, and set 'ray_shards' for the processes on each node.",
        )
    path, folder, home = sys.path[:], _current_folder(), settings.home.absolute()

    def launch() -> Payload:
        now = read_settings() if read_settings else settings
        chosen = replace(settings, home=home, **{key: getattr(now, key) for key in _READ_AT_RELOAD})
        # A worker uses no store or notifier, but keeps them and their secrets from its tools.
        values = vars(replace(chosen, tokens=()))
        where = {"app": app, "folder": folder, "path": path}
        gated = any(each.features for each in capabilities.known.values())
        options = {"tool_calls": takes_tool_calls, "gated": gated, "observer": observer}
        return where | options | {"settings": to_jsonable_python(values)}

    limits = WorkerLimits(**{key: getattr(settings, key) for key in WorkerLimits._fields})
    spawn = partial(WorkerProcess, COMMAND, process_folder)
    fleet = Fleet(ports.scheduler, ports.randomness, limits, spawn, launch)
    fleet.features_off = lambda: {f: c.name for c in capabilities.down() for f in c.features}
    fleet.requests = store_requests(ports.store, ports.readers)
    if tracer:
        fleet.traceparent = tracer.traceparent
    return fleet


def _current_folder() -> str:
    """By the path that the shell took, so that a reload follows a link which a deploy has moved."""
    with suppress(KeyError, OSError):
        if os.path.isabs(entered := os.environ["PWD"]) and os.path.samefile(entered, "."):
            return entered
    return os.getcwd()
