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

from tenure.actors.wiring import Limits, Ports
from tenure.host.settings import Settings
from tenure.kernel.errors import CannotStart
from tenure.kernel.events import Payload
from tenure.observability.probes import Capabilities
from tenure.supervision.tree import SupervisionTree
from tenure.turn.port import HostPort
from tenure.workers.fleet import Fleet
from tenure.workers.pool import Pool
from tenure.workers.process import WorkerProcess
from tenure.workers.store import store_requests
from tenure.workers.tool_calls import show_tool_calls

if TYPE_CHECKING:
    from tenure.observability.tracing import Tracer

COMMAND = sys.executable, "-m", "tenure.host.worker_main"

_READ_AT_RELOAD = "app_version", "renamed_agents"


def launcher(
    app: str,
    settings: Settings,
    read_settings: Callable[[], Settings] | None,
    capabilities: Capabilities,
    options: Payload,
) -> Callable[[], Payload]:
    """What gives the parameters of a worker's `initialize`, at the start and at each reload.

    `read_settings` reads them again, for those that belong to the code which a reload brings.
    """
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
        return where | options | {"gated": gated, "settings": to_jsonable_python(values)}

    return launch


def make_pool(
    limits: Limits,
    ports: Ports,
    host: HostPort,
    tree: SupervisionTree,
    process_folder: Path,
    launch: Callable[[], Payload],
    capabilities: Capabilities,
    tracer: Tracer | None,
    on_app: Callable[[Payload, list[str]], None],
) -> Pool:
    make_fleet = partial(
        Fleet,
        ports.scheduler,
        ports.randomness,
        limits,
        spawn=partial(WorkerProcess, COMMAND, process_folder),
        launch=launch,
        host=host,
        requests=store_requests(ports.store, ports.readers),
        features_off=lambda: {f: c.name for c in capabilities.down() for f in c.features},
        on_app=on_app,
        on_tool_calls=partial(show_tool_calls, tree),
    )
    return Pool(make_fleet, tracer.traceparent if tracer else None)


def _current_folder() -> str:
    """By the path that the shell took, so that a reload follows a link which a deploy has moved."""
    with suppress(KeyError, OSError):
        if os.path.isabs(entered := os.environ["PWD"]) and os.path.samefile(entered, "."):
            return entered
    return os.getcwd()
