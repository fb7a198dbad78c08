"""Names agents, and matches the names that sessions are stored under to those that hosts have."""

from __future__ import annotations

import inspect
import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import AsyncContextDecorator

from tenure.host.setting_kinds import renames
from tenure.host.settings import Settings
from tenure.kernel.errors import InvalidArgument
from tenure.observability.lifecycle import LOADED, STARTED
from tenure.ports.store import HostRecords
from tenure.turn.port import Agent, Agents
from tenure.values import checks

DEFAULT_AGENT = "default"

BUILT_IN = "tenure.tools", "tenure.probe"
"""The agents that a host adds to the app's."""
_HOST_LOG_READ = 10_000


def named_agents(agent: Agent | Agents) -> dict[str, Agent]:
    """A lone agent is named `default`, so that renaming its function strands no session."""
    agents = dict(agent) if isinstance(agent, Mapping) else {DEFAULT_AGENT: agent}
    for name, fn in agents.items():
        checks.name(name, "An agent's name")
        if not callable(fn):
            kind = type(fn)
            raise InvalidArgument(
                f"Agent {name!r} is not a function. Its type is {kind.__module__}.{kind.__name__}.",
                "Write `async def agent(turn)`, or wrap a framework's agent in its `durable()`.",
            )
        if _makes_a_context(fn):
            raise InvalidArgument(
                f"Agent {name!r} is a context manager, and not a function of a turn.",
                "A lifespan is the whole app: a function with no parameters, given uncalled.",
            )
    return agents


def _makes_a_context(fn: Agent) -> bool:
    is_wrapped = hasattr(fn, "__wrapped__") and not inspect.iscoroutinefunction(fn)
    is_maker = is_wrapped and inspect.isasyncgenfunction(inspect.unwrap(fn))
    return is_maker or isinstance(fn, AsyncContextDecorator)


def aliases_for(agents: Collection[str], settings: Settings) -> dict[str, str]:
    """The other names that these agents answer to: `default` for the first, and their old ones."""
    first = {DEFAULT_AGENT: own[0]} if (own := own_agents(agents)) else {}
    wanted = first | renames(settings.renamed_agents)
    return {old: new for old, new in wanted.items() if old not in agents and new in agents}


def missing_agents(
    store: HostRecords, agents: Collection[str], elsewhere: Collection[str], settings: Settings
) -> dict[str, int]:
    """The stored agents that no running host has, each with its count of open sessions. It blocks.

    `elsewhere` are the agents of other hosts. If no host runs any, the last that did stands in.
    """
    if not own_agents([*agents, *elsewhere]) and not (agents := _at_last_start(store)):
        return {}
    known = {*agents, *aliases_for(agents, settings), *elsewhere, *BUILT_IN}
    return {name: count for name, count in sorted(store.agents().items()) if name not in known}


def own_agents(agents: Iterable[str]) -> list[str]:
    """Those that are the app's."""
    return [name for name in agents if name not in BUILT_IN]


def _at_last_start(store: HostRecords) -> list[str]:
    for _, body in reversed(store.host_log(_HOST_LOG_READ)):
        event = json.loads(body)
        if event["type"] in (STARTED, LOADED) and (
            agents := own_agents(event["payload"]["agents"])
        ):
            return agents
    return []
