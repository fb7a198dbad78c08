"""A host: one process's runtime, from its settings to its stop."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any, Self

from tenure.actors.bridge import in_worker
from tenure.actors.system import System
from tenure.actors.wiring import Agent, Agents, Limits, Ports
from tenure.api.local import Hooks, LocalService
from tenure.api.runtime import Runtime
from tenure.api.service import Caller
from tenure.host.assembly import assemble
from tenure.host.settings import Settings, load_settings
from tenure.host.tools import Tools
from tenure.journal import loading
from tenure.kernel.change import Rules
from tenure.kernel.errors import CannotStart, InvalidArgument
from tenure.values import checks

if TYPE_CHECKING:
    from tenure.host.serving import Serving
    from tenure.protocol.stdio import Stdio

DEFAULT_AGENT = "default"


@asynccontextmanager
async def open(agent: Agent | Agents, **settings: Any) -> AsyncIterator[Runtime]:
    """Runs an agent, or a mapping of names to agents, in this process and on this event loop.

    Turns that were unfinished at the last stop or crash go on by themselves.
    """
    async with Host(named_agents(agent), load_settings(settings)) as host:
        yield host.runtime()


def named_agents(agent: Agent | Agents) -> dict[str, Agent]:
    """A lone agent is named `default`, so that renaming its function strands no session."""
    agents = dict(agent) if isinstance(agent, Mapping) else {DEFAULT_AGENT: agent}
    for name, fn in agents.items():
        checks.name(name, "An agent's name")
        if not callable(fn):
            raise InvalidArgument(
                f"Agent {name!r} is a {type(fn).__name__}, not a function.",
                "Write it as: async def agent(turn: tenure.Turn)",
            )
    return agents


class Host(Hooks):
    """With no agents, it serves operators: it reads, answers and recovers, and runs nothing."""

    system: System
    serving: Serving | None = None
    recovered = False

    def __init__(
        self,
        agents: Agents,
        settings: Settings,
        adapt: Callable[[Ports], Ports] | None = None,
        *,
        takes_tool_calls: bool = False,
        stdio: Stdio | None = None,
    ) -> None:
        """`adapt` may wrap or replace ports, as tests do to add faults or a clock that jumps.

        A host that others can reach `takes_tool_calls`, from `tenure x` and `tenure mcp`.
        """
        self.tools = Tools(settings.home)
        self.agents = {**agents, **self.tools.agents} if takes_tool_calls else agents
        self.settings, self._adapt, self._stdio = settings, adapt, stdio
        self._resources = ExitStack()

    def runtime(self, caller: Caller = Caller()) -> Runtime:  # noqa: B008 - it is immutable
        return Runtime(LocalService(self.system, caller, self))

    async def __aenter__(self) -> Self:
        settings = self.settings
        with ExitStack() as resources:
            ports = assemble(settings, resources)
            ports = self._adapt(ports) if self._adapt else ports
            rules = Rules(**{key: getattr(settings, key) for key in Rules._fields[1:]})
            limits = Limits(**{key: getattr(settings, key) for key in Limits._fields})
            self.system = System(ports, self.agents, rules, limits)
            self.prepare(self.system)
            if settings.listen or settings.socket or self._stdio:
                from tenure.host.serving import Serving

                self.serving = resources.enter_context(Serving(self, self._stdio))
            await self.tools.start(self.system)
            if settings.recovery_strict:
                await in_worker(ports.readers, self._refuse_damage)
            try:
                await self.system.start()
            except BaseException:
                await self.system.stop()
                raise
            self.recovered, self._resources = True, resources.pop_all()
        return self

    async def __aexit__(self, *error: object) -> None:
        with self._resources:
            await self.system.stop()
            await self.tools.stop()

    def prepare(self, system: System) -> None:
        """For subclasses: the system is built, and has not started."""

    async def diagnostics(self) -> dict[str, Any]:
        system = self.system
        return {
            "agents": list(self.agents),
            "read_only": system.journal.down is not None,
            "sessions_in_memory": system.directory.size,
            "turns_running": system.slots.active,
            "commits": system.journal.commits,
        }

    def _refuse_damage(self) -> None:
        ports = self.system.ports
        for key in self.system.reader.every_key():
            if lost := loading.replay(ports.store, ports.blobs, key, ports.store.head(key)).damaged:
                raise CannotStart(
                    f"The log of session {key.id!r} is damaged at seq {lost[0]}, and "
                    "recovery_strict is on.",
                    "Run `tenure verify --repair`, or restore a backup.",
                )
