"""`backend="ray"`: the host becomes a gateway, and its agents run in shards on Ray's nodes."""

from __future__ import annotations

import asyncio
import os
import pickle
import re
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from tenure import extras, logs
from tenure.actors.wiring import Observer, Ports
from tenure.adapters.ray.driver_process import (
    START_SECONDS,
    DriverConfig,
    DriverProcess,
    environment_for,
)
from tenure.adapters.ray.private import PrivateCluster as PrivateCluster
from tenure.adapters.ray.sources import imported_sources
from tenure.host.app_version import lifespan_of
from tenure.host.assembly import pool
from tenure.host.ray.shard import ShardPlan
from tenure.host.settings import DEFAULTS, Settings
from tenure.kernel.errors import CannotStart, DependencyUnavailable, TenureError
from tenure.observability.probes import Probe
from tenure.ports.runtime import Executor, Scheduler
from tenure.supervision.actor import Actor
from tenure.supervision.supervisor import Child
from tenure.turn.port import Agents

_CHECK_SECONDS = 1.0
_GATEWAY_SETTINGS = (
    *("backend", "ray_address", "ray_shards", "retention", "archives", "required_endpoints"),
    *("notify_url", "notify_secret"),
    *("listen", "socket", "tokens", "tls_cert", "tls_key", "allowed_hosts", "allowed_origins"),
)


class Shards:
    """A gateway's shards, wherever they are."""

    def __init__(
        self,
        agents: Agents,
        settings: Settings,
        observer: Callable[[Settings], Observer] | None,
        make_host: Callable[..., object],
        *,
        takes_tool_calls: bool,
    ) -> None:
        if not settings.store:
            raise CannotStart(
                "The Ray backend needs PostgreSQL, since SQLite serves only one process.",
                "Set 'store' to a postgresql:// URL, or 'backend' to local.",
            )
        require_extra()
        self._agents, self._settings, self._takes_tool_calls = agents, settings, takes_tool_calls
        self._observer, self._make_host = observer, make_host
        self.probes = {"ray": Probe(self._check, required=True)}

    def adapt(self, ports: Ports) -> Ports:
        """Puts Ray's calls before the store's bus."""
        assert ports.cluster
        self._leases, self._driver = ports.cluster.leases, DriverProcess(ports.cluster.bus)
        return replace(ports, cluster=ports.cluster._replace(bus=self._driver.bus))

    async def start(self, gateway: str, scheduler: Scheduler, resources: ExitStack) -> None:
        """Returns when every live node has its shards, or at the timeout with those that opened."""
        address, private = self._settings.ray_address, None
        if not address:
            private = resources.enter_context(closing(PrivateCluster()))
            address = private.address
        ensure_running = partial(
            self._driver.ensure_running, self._config(gateway, address), private
        )
        resources.callback(self._close)
        await asyncio.to_thread(ensure_running)
        await self._all_open(address)
        workers = pool("ray", 1, resources)
        watchdog = partial(_DriverWatchdog.start, scheduler, workers, self._driver, ensure_running)
        self.branch = Child("ray", lambda cause: watchdog())

    async def stop(self) -> None:
        await asyncio.to_thread(self._close)

    def _close(self) -> None:
        self._driver.close(self._settings.shutdown_timeout + 5)

    async def _all_open(self, address: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            if status := self._driver.status:
                if status.refusal:
                    raise CannotStart(*status.refusal)
                if not status.nodes:
                    raise CannotStart(
                        "No node of the Ray cluster has a CPU, so none can run a shard.",
                        "Add one with `ray start --address`.",
                    )
                if not status.missing:
                    return
            await asyncio.sleep(0.05)
        if not ((status := self._driver.status) and status.hosts):
            raise CannotStart(
                f"Ray at {address} cannot be joined: no shard opened in {START_SECONDS:g} s.",
                "What Ray wrote to stderr may say why. The agent's import may be too slow.",
            )

    def _check(self) -> None:
        status = self._driver.status
        if not status:
            raise DependencyUnavailable("The Ray cluster does not answer.")
        if not status.hosts:
            raise DependencyUnavailable(status.refusal[0] if status.refusal else "No shard is up.")
        if not any(m.status == "alive" and m.host in status.hosts for m in self._leases.members()):
            raise DependencyUnavailable("No shard holds a lease in this gateway's database.")

    def _config(self, gateway: str, address: str) -> DriverConfig:
        import cloudpickle

        settings, here = self._settings, Path.cwd()
        try:
            app = lifespan_of(self._agents) or dict(self._agents)  # What it opened cannot travel.
            code = cloudpickle.dumps((app, self._observer))
        except Exception as error:
            raise CannotStart(
                f"The agent cannot be sent to Ray's nodes: {error}.",
                "Make it a top-level function of a module that you import, so that each shard "
                "imports it for itself.",
            ) from None
        path = [Path(entry).absolute() for entry in sys.path]
        runtime_env: dict[str, Any] = {}
        sources = {} if settings.ray_address else imported_sources()
        if settings.ray_address:
            runtime_env = _runtime_env(here, settings)
            names = dict.fromkeys(name for entry in path for name in _aliases(entry))
            path = [name.relative_to(here) for name in names if _is_within(name, here)]
        usual = {key: DEFAULTS[key] for key in _GATEWAY_SETTINGS}
        if settings.blobs and "://" not in settings.blobs:
            usual["blobs"] = str(Path(settings.blobs).expanduser().absolute())
        theirs = replace(settings, **usual, home=settings.home.absolute())
        plan = ShardPlan(
            code, list(map(str, path)), sources, theirs, self._takes_tool_calls, self._make_host
        )
        alike = to_json([vars(theirs) | {"home": None}, self._takes_tool_calls])
        opener, identity = pickle.dumps(plan.open), code + alike
        return DriverConfig(address, gateway, opener, identity, runtime_env, settings.ray_shards)


def _runtime_env(here: Path, settings: Settings) -> dict[str, Any]:
    """The current folder, less what `.gitignore` names and what holds secrets or data."""
    if Path.home().resolve().is_relative_to(here):
        raise CannotStart(
            f"The current folder goes to Ray's nodes, and {here} holds far more than an agent.",
            "Start in the folder of the agent's code.",
        )
    urls = settings.store or "", settings.redis or ""
    secrets = [each.removeprefix("file:") for each in urls if each.startswith("file:")]
    keys = settings.tls_key, settings.tls_cert, *secrets
    data = settings.home, settings.socket, settings.blobs, settings.archives
    paths = [path for each in (*keys, *data) if each for path in _aliases(Path(each))]
    within = [path.relative_to(here) for path in paths if _is_within(path, here)]
    literal = [re.sub(r"[][*?\\]", r"\\\g<0>", f"/{path}") for path in dict.fromkeys(within)]
    return {"working_dir": str(here), "excludes": [".?*", "node_modules", "/tenure.toml", *literal]}


def _aliases(path: Path) -> list[Path]:
    """The names that lead to a file. Ray follows links, so it would send it under each."""
    path = path.expanduser().absolute()
    return [each.resolve() / path.relative_to(each) for each in (path, *path.parents)]


def _is_within(path: Path, folder: Path) -> bool:
    return path.is_relative_to(folder) and ".." not in path.parts


class _DriverWatchdog(Actor):
    """Sees that the gateway has a driver. Killing it ends neither that nor any shard."""

    def __init__(
        self,
        scheduler: Scheduler,
        workers: Executor,
        driver: DriverProcess,
        ensure_running: Callable[[], None],
    ) -> None:
        super().__init__(scheduler)
        self._workers, self._driver, self._ensure_running = workers, driver, ensure_running
        self._trouble: str | None = None

    def on_start(self) -> None:
        self.after(_CHECK_SECONDS, self._check)

    def detail(self) -> dict[str, Any]:
        status = self._driver.status
        counts = {"nodes": status.nodes, "shards": len(status.hosts)} if status else {}
        return counts | {"trouble": self._trouble}

    def _check(self) -> None:
        self.offload(self._workers, self._ensure_running, self._checked)

    def _checked(self, _: object, error: BaseException | None) -> None:
        if error and not isinstance(error, TenureError):
            raise error
        status = self._driver.status
        refusal = (status.refusal and status.refusal[0]) if status else "It does not answer."
        trouble = str(error) if error else refusal and logs.redact(refusal)
        if trouble and trouble != self._trouble:
            logs.warning("ray.trouble", reason=trouble)
        self._trouble = trouble
        self.after(_CHECK_SECONDS, self._check)


def drain(settings: Settings, node: str, seconds: float) -> None:
    """Drains a node. It imports Ray, so it is only for a command's own short process."""
    if not settings.ray_address:
        raise CannotStart("No Ray cluster is named.", "Give --ray-address, or set ray_address.")
    require_extra()
    os.environ.update(environment_for(settings.ray_address))
    from ray.exceptions import RayError

    from tenure.adapters.ray import nodes

    try:
        nodes.drain(settings.ray_address, node, seconds)
    except RayError as error:
        raise DependencyUnavailable(f"Ray refuses: {error}", "Check RAY_AUTH_TOKEN.") from None


def require_extra() -> None:
    with extras.importing("ray", "The Ray backend needs"):
        extras.require_modules("ray", "cloudpickle")
