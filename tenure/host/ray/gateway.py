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
from tenure.adapters.ray.driver_process import START_SECONDS, DriverConfig, DriverProcess, reach
from tenure.adapters.ray.private import PrivateCluster as PrivateCluster
from tenure.adapters.ray.sources import imported_sources
from tenure.host.assembly import pool
from tenure.host.ray.shard import ShardPlan
from tenure.host.settings import DEFAULTS, Settings
from tenure.kernel.errors import CannotStart, DependencyUnavailable, TenureError
from tenure.observability.probes import Probe
from tenure.ports.runtime import Executor, Scheduler
from tenure.supervision.actor import Actor
from tenure.supervision.supervisor import Child
from tenure.turn.port import Agents

_LOOK_SECONDS = 1.0
_OF_GATEWAYS = (
    *("backend", "ray_address", "ray_shards", "retention", "archives", "required_endpoints"),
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
        self._liaison = DriverProcess()
        self.probes = {"ray": Probe(self._check, required=True)}

    def adapt(self, ports: Ports) -> Ports:
        assert ports.cluster
        self._leases, bus = ports.cluster.leases, self._liaison.bus.before(ports.cluster.bus)
        return replace(ports, cluster=ports.cluster._replace(bus=bus))

    async def start(self, gateway: str, scheduler: Scheduler, resources: ExitStack) -> None:
        """Returns when every live node has its shards, or at length with those that opened."""
        address, private = self._settings.ray_address, None
        if not address:
            private = resources.enter_context(closing(PrivateCluster()))
            address = private.address
        mend = partial(self._liaison.mend, self._orders(gateway, address), private)
        resources.callback(self._close)
        await asyncio.to_thread(mend)
        await self._all_open(address)
        workers = pool("ray", 1, resources)
        keeper = partial(_Keeper.start, scheduler, workers, self._liaison, mend)
        self.branch = Child("ray", lambda cause: keeper())

    async def stop(self) -> None:
        await asyncio.to_thread(self._close)

    def _close(self) -> None:
        self._liaison.close(self._settings.shutdown_timeout + 5)

    async def _all_open(self, address: str) -> None:
        give_up = time.monotonic() + START_SECONDS
        while time.monotonic() < give_up:
            if report := self._liaison.report:
                if report.refusal:
                    raise CannotStart(*report.refusal)
                if not report.nodes:
                    raise CannotStart(
                        "No node of the Ray cluster has a CPU, so none can run a shard.",
                        "Add one with `ray start --address`.",
                    )
                if not report.missing:
                    return
            await asyncio.sleep(0.05)
        if not ((report := self._liaison.report) and report.hosts):
            raise CannotStart(
                f"Ray at {address} cannot be joined: no shard opened in {START_SECONDS:g} s.",
                "What Ray wrote to stderr may say why. The agent's import may be too slow.",
            )

    def _check(self) -> None:
        report = self._liaison.report
        if not report:
            raise DependencyUnavailable("The Ray cluster does not answer.")
        if not report.hosts:
            raise DependencyUnavailable(report.refusal[0] if report.refusal else "No shard is up.")
        if not any(m.status == "alive" and m.host in report.hosts for m in self._leases.members()):
            raise DependencyUnavailable("No shard holds a lease in this gateway's database.")

    def _orders(self, gateway: str, address: str) -> DriverConfig:
        import cloudpickle

        settings, here = self._settings, Path.cwd()
        try:
            code = cloudpickle.dumps((dict(self._agents), self._observer))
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
            runtime_env = _shipping(here, settings)
            names = dict.fromkeys(name for entry in path for name in _true_names(entry))
            path = [name.relative_to(here) for name in names if _is_within(name, here)]
        usual = {key: DEFAULTS[key] for key in _OF_GATEWAYS}
        if settings.blobs and "://" not in settings.blobs:
            usual["blobs"] = str(Path(settings.blobs).expanduser().absolute())
        theirs = replace(settings, **usual, home=settings.home.absolute())
        plan = ShardPlan(
            code, list(map(str, path)), sources, theirs, self._takes_tool_calls, self._make_host
        )
        alike = to_json([vars(theirs) | {"home": None}, self._takes_tool_calls])
        opener, identity = pickle.dumps(plan.open), code + alike
        return DriverConfig(address, gateway, opener, identity, runtime_env, settings.ray_shards)


def _shipping(here: Path, settings: Settings) -> dict[str, Any]:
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
    paths = [path for each in (*keys, *data) if each for path in _true_names(Path(each))]
    within = [path.relative_to(here) for path in paths if _is_within(path, here)]
    literal = [re.sub(r"[][*?\\]", r"\\\g<0>", f"/{path}") for path in dict.fromkeys(within)]
    return {"working_dir": str(here), "excludes": [".?*", "node_modules", "/tenure.toml", *literal]}


def _true_names(path: Path) -> list[Path]:
    """Ray follows links, so it would send a file under each name that leads to it."""
    path = path.expanduser().absolute()
    return [each.resolve() / path.relative_to(each) for each in (path, *path.parents)]


def _is_within(path: Path, folder: Path) -> bool:
    return path.is_relative_to(folder) and ".." not in path.parts


class _Keeper(Actor):
    """Sees that the gateway has a driver. Killing it ends neither that nor any shard."""

    def __init__(
        self,
        scheduler: Scheduler,
        workers: Executor,
        liaison: DriverProcess,
        mend: Callable[[], None],
    ) -> None:
        super().__init__(scheduler)
        self._workers, self._liaison, self._mend = workers, liaison, mend
        self._trouble: str | None = None

    def on_start(self) -> None:
        self.after(_LOOK_SECONDS, self._look)

    def detail(self) -> dict[str, Any]:
        report = self._liaison.report
        counts = {"nodes": report.nodes, "shards": len(report.hosts)} if report else {}
        return counts | {"trouble": self._trouble}

    def _look(self) -> None:
        self.offload(self._workers, self._mend, self._looked)

    def _looked(self, _: object, error: BaseException | None) -> None:
        if error and not isinstance(error, TenureError):
            raise error
        report = self._liaison.report
        refusal = (report.refusal and report.refusal[0]) if report else "It does not answer."
        trouble = str(error) if error else refusal and logs.redact(refusal)
        if trouble and trouble != self._trouble:
            logs.warning("ray.trouble", reason=trouble)
        self._trouble = trouble
        self.after(_LOOK_SECONDS, self._look)


def drain(settings: Settings, node: str, seconds: float) -> None:
    """For a command's own short process, since it imports Ray."""
    if not settings.ray_address:
        raise CannotStart("No Ray cluster is named.", "Give --ray-address, or set ray_address.")
    require_extra()
    os.environ.update(reach(settings.ray_address))
    from ray.exceptions import RayError

    from tenure.adapters.ray import nodes

    try:
        nodes.drain(settings.ray_address, node, seconds)
    except RayError as error:
        raise DependencyUnavailable(f"Ray refuses: {error}", "Check RAY_AUTH_TOKEN.") from None


def require_extra() -> None:
    with extras.importing("ray", "The Ray backend needs"):
        extras.require_modules("ray", "cloudpickle", "psutil")
