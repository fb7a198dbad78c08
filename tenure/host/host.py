"""A host: one process's runtime, from its settings to its stop."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from tenure import logs
from tenure.actors.wiring import Limits, Observer, Ports
from tenure.api.local import LocalService
from tenure.api.runtime import Runtime
from tenure.api.service import Caller
from tenure.bridge import in_worker, on_scheduler
from tenure.host.agent_names import aliases_for, missing_agents
from tenure.host.app_version import app_version_of
from tenure.host.assembly import (
    adapters_of,
    assemble,
    built_in_probes,
    open_tracer,
    pool,
    service_parts,
    settings_of,
)
from tenure.host.plugins import find_plugins, plugin_probes
from tenure.host.settings import DEFAULTS, Settings
from tenure.host.storage import erasure
from tenure.host.system import System
from tenure.host.tools import Tools
from tenure.journal.reading import Reader
from tenure.kernel.errors import TenureError, UnsupportedCapability
from tenure.kernel.events import Payload
from tenure.kernel.transaction import Rules
from tenure.observability.lifecycle import (
    LOADED,
    PLAN_CREATED,
    STARTED,
    STOPPED,
    HostState,
    Lifecycle,
)
from tenure.observability.meters import Meters, TimedExecutor
from tenure.observability.monitor import Monitor
from tenure.observability.probes import Probe, Prober
from tenure.ports.store import FIRST_KEY
from tenure.supervision.supervisor import Child
from tenure.supervision.tree import SupervisionTree
from tenure.turn.port import Agents, HostPort

if TYPE_CHECKING:
    from tenure.host.ray.gateway import Shards
    from tenure.host.server.server import Server
    from tenure.observability.operations import HostOperations
    from tenure.observability.tracing import Tracer
    from tenure.protocol.context import ServerContext
    from tenure.protocol.server.stdio import Stdio
    from tenure.workers.fleet import Fleet
    from tenure.workers.pool import Pool

_PROBE_THREADS = 64
_SCANS_SECONDS = 1.0
_LARGE_STORE = 500
"""With this many sessions, a host is ready before it has looked through them."""


class Host:
    """One running instance of Tenure: its adapters, its actors, its monitoring and its listeners.

    With no agents, it serves operators: it reads, answers and recovers, and runs nothing.
    """

    ports: Ports
    system: System
    monitor: Monitor
    serving: Server | None = None
    shards: Shards | None = None
    """With the Ray backend, the agents run there, and this host is their gateway."""
    fleet: Fleet | None = None
    """With workers, the agents run there."""
    _notifier: Child | None = None
    _scans: asyncio.Task[None] | None = None

    def __init__(
        self,
        app: Agents | str,
        settings: Settings,
        adapt: Callable[[Ports], Ports] | None = None,
        *,
        takes_tool_calls: bool = False,
        stdio: Stdio | None = None,
        read_only: bool = False,
        observers: Sequence[Observer] = (),
        shard_observer: Callable[[Settings], Observer] | None = None,
        worker_observer: str | None = None,
        read_settings: Callable[[], Settings] | None = None,
    ) -> None:
        """An `app` that is given by name runs in workers, and a reload calls `read_settings`.

        `adapt` may wrap or replace ports, as tests do to add faults or a clock that jumps.

        Calls from `tenure x` and `tenure mcp` are taken by a host that has agents and can be
        reached, and by any that `takes_tool_calls`. With the Ray backend, `shard_observer` is sent
        along with the agents, and is called in each shard. `worker_observer` names such a function
        for each worker to call, as `module:name`.

        A `read_only` host takes no lock and starts no actor, so it recovers and commits nothing.
        """
        self._named = app if isinstance(app, str) else None
        agents: Agents = {} if isinstance(app, str) else app
        self._read_settings, self._worker_observer = read_settings, worker_observer
        self.settings, self._adapt, self._stdio = settings, adapt, stdio
        self._read_only, self._observers = read_only, observers
        self.shutdown_timeout = settings.shutdown_timeout
        """How long the stop may take. Whoever stops the host may allow another time."""
        self.tools, self.agents = Tools(settings), dict(agents)
        self.app_version = (settings.app_version or app_version_of(agents)) if agents else None
        self.process_folder = settings.home.absolute() / "processes"
        """Notes the processes that would have to be ended if this host were killed."""
        self._reachable = bool(settings.listen or settings.socket or stdio)
        self._keeps_log = bool(app) or self._reachable
        """An operator's command on a stopped home is no event in the life of its hosts."""
        takes_tool_calls = self._takes_tool_calls = takes_tool_calls or bool(
            app and self._reachable
        )
        if takes_tool_calls and not self._named:
            self.agents |= self.tools.agents
        if agents and settings.probe_smoke:
            from tenure.observability import smoke

            self.agents[smoke.AGENT] = smoke.agent
        self.aliases = aliases_for(self.agents, settings)
        self.agent_names = list(self.agents)
        if agents and settings.backend == "ray":
            from tenure.host.ray.gateway import Shards

            versioned = replace(settings, app_version=self.app_version)
            self.shards = Shards(
                agents, versioned, shard_observer, Host, takes_tool_calls=takes_tool_calls
            )
        self._resources = ExitStack()

    def runtime(self, caller: Caller = Caller()) -> Runtime:  # noqa: B008 - it is immutable
        return Runtime(_HostService(self, caller))

    @cached_property
    def operations(self) -> HostOperations:
        from tenure.observability.operations import HostOperations

        return HostOperations(
            self.lifecycle,
            self.meters,
            self.monitor.capabilities,
            self.system.tree,
            self.system.ingress,
            self.ports.store,
            self.ports.scheduler,
            self._probing,
            self.settings.probe_timeout,
            self._describe,
            self.missing_agents,
            self.runtime().limits if self.settings.limits else None,
            self._smoke_test if self.settings.probe_smoke else None,
        )

    def server_context(self) -> ServerContext:
        """What the connections of one event loop share."""
        from tenure.protocol.context import ServerContext

        on_served = self.meters.latency["request"].add
        return ServerContext(
            lambda caller: self.runtime(caller).service, self.operations, self.settings, on_served
        )

    # ---- Starting and stopping ----

    async def __aenter__(self) -> Self:
        self.lifecycle, self.meters = Lifecycle(), Meters()
        self.lifecycle.record(STARTED, {"pid": os.getpid(), "agents": list(self.agents)})
        with ExitStack() as resources:
            try:
                await self._start(resources)
            except BaseException as error:
                self.lifecycle.move(HostState.FAILED)
                if self.fleet:
                    await self.fleet.close()
                await self._record_stop(error)
                raise
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, *error: object) -> None:
        with self._resources:
            self.lifecycle.move(HostState.DRAINING)
            if self._scans:
                self._scans.cancel()
            await self.system.stop(self.shutdown_timeout)
            await self.tools.stop()
            if self.shards:
                await self.shards.stop()
            self.lifecycle.move(HostState.STOPPED)
            await self._record_stop()

    async def _start(self, resources: ExitStack) -> None:
        settings, stage = self.settings, self.lifecycle.stage
        with stage("plan"):
            self.plugins = find_plugins(settings)
        with stage("plugins"):
            probes, tracer = plugin_probes(self.plugins), open_tracer(settings, resources)
        with stage("ports"):
            self._build(probes | (self.shards.probes if self.shards else {}), tracer, resources)
            if settings.notify_url and self._keeps_log and not self._read_only:
                from tenure.host.notifier import notifier_branch

                self._notifier = notifier_branch(settings, self.plugins, self.system, resources)
        if self.shards:
            with stage("shards"):
                await self.shards.start(self.system.host, self.ports.scheduler, resources)
        if self.fleet:
            with stage("workers"):
                await self.fleet.start()
        with stage("probes"):
            await self.monitor.probe_at_start()
        with stage("listen"):
            if self._reachable:
                from tenure.host.server.server import Server

                server = Server(settings, self.ports, self.server_context(), self._stdio)
                self.serving = resources.enter_context(server)
        with stage("recovery"):
            await self._recover()
            if not self._read_only:
                await self._begin_scans()
        if tracer:
            tracer.started(self.lifecycle)

    def _build(
        self, probes: Mapping[str, Probe], tracer: Tracer | None, resources: ExitStack
    ) -> None:
        settings, lifecycle, meters = self.settings, self.lifecycle, self.meters
        ports = assemble(settings, resources, lock=not self._read_only, plugins=self.plugins)
        ports = self.shards.adapt(ports) if self.shards else ports
        ports = self._adapt(ports) if self._adapt else ports
        self.adapters = adapters_of(ports)
        plugins = [plugin._asdict() for plugin in self.plugins]
        lifecycle.record(PLAN_CREATED, {"ports": self.adapters, "plugins": plugins})

        ports = replace(ports, writers=TimedExecutor(ports.writers, meters.latency["append"]))
        aliases = {} if self.shards else self.aliases
        agents = {} if self.shards else self.agents.copy()
        agents |= {old: agents[new] for old, new in aliases.items()}
        set_here = {key: getattr(settings, key) for key in Rules._fields if key in DEFAULTS}
        rules = Rules(aliases=aliases, **set_here)
        limits = Limits(**{key: getattr(settings, key) for key in Limits._fields})
        self.ports, self._probing = ports, pool("probe", _PROBE_THREADS, resources)
        """These threads are for probes and reports, which must not wait for sessions' work."""
        built_in = built_in_probes(settings, ports)
        if self._named:
            built_in["workers"] = Probe(
                lambda: self.fleet.check() if self.fleet else None, required=True
            )
        self.monitor = Monitor(
            lifecycle,
            meters,
            ports.store,
            built_in,
            probes,
            settings.probe_timeout,
            ports.scheduler,
            self._probing,
            tracer,
            lambda: self.operations.save_bundle(settings.home),
        )
        app = self._named
        system = self.system = System(
            ports,
            agents,
            rules,
            limits,
            observers=[*self.monitor.observers, *self._observers],
            reader=Reader(ports.store, ports.blobs, meters.latency["load"].add),
            toolbox=self.tools.toolbox,
            process_folder=self.process_folder,
            make_pool=partial(self._make_pool, app, limits, tracer) if app else None,
            app_version=None if self.shards else self.app_version,
        )
        erasing = pool("eraser", 1, resources)
        self._eraser = erasure.Eraser(
            ports.store, ports.blobs, settings.home, ports.scheduler, erasing, system.ingress
        )
        self.service_parts = service_parts(
            system,
            trace=self.monitor.command,
            on_receipt=meters.count_receipt,
            erase=self._eraser.erase,
            erase_tenant=self._eraser.erase_tenant,
            reload=self.reload,
            diagnostics=self.diagnostics,
        )
        if self._keeps_log:
            lifecycle.keep_in(ports.store, system.host, ports.scheduler, self._probing)

    def _make_pool(
        self, app: str, limits: Limits, tracer: Tracer | None, port: HostPort, tree: SupervisionTree
    ) -> Pool:
        from tenure.host.workers import launcher, make_pool

        settings, capabilities = self.settings, self.monitor.capabilities
        options = {"tool_calls": self._takes_tool_calls, "observer": self._worker_observer}
        launch = launcher(app, settings, self._read_settings, capabilities, options)
        where = limits, self.ports, port, tree, self.process_folder
        made = make_pool(*where, launch, capabilities, tracer, self._app_loaded)
        self.fleet = made.fleet
        return made

    def _app_loaded(self, app: Payload, versions: list[str]) -> None:
        """Takes what the newest workers have loaded, and the versions that any worker can run."""
        names = [name for name in app["agents"] if name not in app["aliases"]]
        if (app["version"], names) != (self.app_version, self.agent_names):
            self.lifecycle.record(LOADED, {"version": app["version"], "agents": names})
        self.app_version, self.agent_names, self.aliases = app["version"], names, app["aliases"]
        self.system.set_agents(app["agents"], self.aliases)
        self.system.set_app_versions(versions)

    def _branches(self) -> Iterator[Child]:
        """The root's children that belong to the host, in the order in which they start."""
        settings, capabilities = self.settings, self.monitor.capabilities
        # With only SQLite, and no one to ask for readiness, the journal tells all there is.
        if settings.store or settings.listen or len(capabilities.known) > 1:
            scheduler, interval = self.ports.scheduler, settings.probe_interval
            yield Child("probes", lambda _: Prober.start(scheduler, capabilities, interval))
        if seconds := settings.retention:
            from tenure.actors.retention import Retention

            yield Child(
                "retention", lambda _: Retention.start(self.ports, seconds, settings.archives)
            )
        if self._notifier:
            yield self._notifier
        if self.shards:
            yield self.shards.branch
        if self.serving:
            yield self.serving.branch

    async def _recover(self) -> None:
        system = self.system
        await self.tools.start(
            system.tree,
            sweep=bool(system.rules.agents) and not self.fleet,
            store=self.ports.store,
            read_only=self._read_only,
        )
        if not self._read_only and any(self.process_folder.glob("*")):
            from tenure import processes

            if await in_worker(self.ports.readers, partial(processes.sweep, self.process_folder)):
                system.turn_host.note_orphans()
        if self.settings.recovery_strict:
            from tenure.journal.verify import refuse_damage

            await in_worker(self.ports.readers, partial(refuse_damage, system.reader))
        try:
            if not self._read_only:
                with self.meters.recovery_at_start(self.ports.clock) as report:
                    report["resumed"] = await system.start(list(self._branches()))
            await on_scheduler(self.ports.scheduler, self.monitor.settle)
        except BaseException:
            await system.stop()
            raise

    async def _begin_scans(self) -> None:
        """The scans read a row of every session, so only a small store's start waits."""
        self._eraser.expire_uploads(self.ports.clock)
        is_small = await self._has_few_sessions()
        self._scans = asyncio.create_task(self._scan())
        if is_small:
            await asyncio.wait([self._scans], timeout=_SCANS_SECONDS)

    async def _has_few_sessions(self) -> bool:
        first_keys = partial(self.ports.store.keys, FIRST_KEY, _LARGE_STORE)
        with suppress(TenureError, TimeoutError):  # The store's probe reports its trouble.
            async with asyncio.timeout(_SCANS_SECONDS):
                return len(await in_worker(self.ports.readers, first_keys)) < _LARGE_STORE
        return False

    async def _scan(self) -> None:
        """One scan follows the other, so that they take one core and one connection's cache."""
        await self._eraser.erase([])
        await self._warn_of_missing_agents()

    async def _warn_of_missing_agents(self) -> None:
        if not self.agent_names:
            return
        with suppress(TenureError):  # The store's probe reports its trouble.
            for name, sessions in (await in_worker(self._probing, self.missing_agents)).items():
                hint = f"No running host has it. If it is renamed, set renamed_agents={name}=NEW."
                logs.warning("agent.missing", agent=name, sessions=sessions, hint=hint)

    def missing_agents(self) -> dict[str, int]:
        others = list(self.system.peers.membership.others.values()) if self.system.peers else []
        elsewhere = [name for profile in others for name in profile.agents]
        return missing_agents(self.ports.store, self.agent_names, elsewhere, self.settings)

    async def _record_stop(self, error: BaseException | None = None) -> None:
        state = self.lifecycle.state.value
        self.lifecycle.record(STOPPED, {"state": state, "error": error and type(error).__name__})
        await self.lifecycle.close()

    # ---- For `operations` ----

    def _describe(self) -> Payload:
        system, settings = self.system, settings_of(self.settings, self.plugins)
        return {
            "host": system.host,
            "agents": self.agent_names[:],
            "app_version": self.app_version,
            "workers": self.fleet.describe() if self.fleet else [],
            "read_only": system.journal.down is not None,
            "plan": {"ports": dict(self.adapters), "settings": settings},
            "plugins": [plugin._asdict() for plugin in self.plugins],
            "store": {"adapter": self.adapters["store"], "commits": system.journal.commits},
            "queues": {
                "turns_running": system.limiter.active,
                "max_active": system.limits.max_active,
                "backlog": system.limiter.backlog(),
                "journal": len(system.journal.writes),
                "sessions_in_memory": system.registry.size,
                "connections": self.serving.context.connections if self.serving else 0,
            },
        }

    async def _smoke_test(self) -> list[Payload]:
        from tenure.observability import smoke

        runtime = self.runtime(smoke.CALLER) if smoke.AGENT in self.agent_names else None
        timeout = self.settings.probe_timeout
        return await smoke.smoke_test(self.ports, runtime, self.tools.probe, self._probing, timeout)

    # ---- For the service ----

    async def reload(self) -> str:
        if self.fleet:
            version = await self.fleet.start()
            scan = asyncio.create_task(self._warn_of_missing_agents())
            await asyncio.wait([scan], timeout=_SCANS_SECONDS)
            return version
        raise UnsupportedCapability(
            "This host has no workers, so it cannot load other code while it runs.",
            "Start it with `tenure serve APP --workers N`, or restart it on the new code.",
        )

    async def diagnostics(self) -> dict[str, Any]:
        return await self.operations.diagnostics() | await self.tools.check_policy()


class _HostService(LocalService):
    def __init__(self, host: Host, caller: Caller) -> None:
        super().__init__(host.service_parts, caller)
        self.host = host


def host_of(runtime: Runtime) -> Host | None:
    """The host in this process that a runtime came from, if it came from one."""
    service = runtime.service if isinstance(runtime, Runtime) else None
    return service.host if isinstance(service, _HostService) else None
