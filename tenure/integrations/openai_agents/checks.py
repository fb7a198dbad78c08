"""What is refused before anything runs."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import agents as sdk
from agents.sandbox.snapshot import NoopSnapshot, NoopSnapshotSpec

from tenure.integrations.openai_agents import handoffs, mcp, models, tools
from tenure.integrations.openai_agents.run import Agent
from tenure.integrations.options import Options, check_factory
from tenure.kernel.errors import InvalidArgument

MEMORY = ("session", "conversation_id", "previous_response_id", "auto_previous_response_id")


def check_arguments(agent: object, context: object) -> None:
    if not isinstance(agent, sdk.Agent):
        kind = type(agent)
        raise InvalidArgument(
            f"durable() takes an agents.Agent, not a {kind.__module__}.{kind.__name__}.",
            "Pass one, or import durable from your own framework's module.",
        )
    check_factory("context", context)


def check_run(options: Mapping[str, Any]) -> None:
    """Refuses what cannot be recorded among the keywords of `Runner.run` or `as_tool`."""
    for name in MEMORY:
        if options.get(name) not in (None, False):
            raise InvalidArgument(
                f"A durable agent takes no {name!r}.",
                "Leave it out: Tenure's session keeps the conversation.",
            )
    config = options.get("run_config")
    if config and config.input_queue is not None:
        raise InvalidArgument("A durable agent takes no 'input_queue'.", "Use session.steer().")
    snapshot = config and config.sandbox and not config.sandbox.session and config.sandbox.snapshot
    if isinstance(snapshot, NoopSnapshot | NoopSnapshotSpec):
        raise InvalidArgument(
            "With a NoopSnapshot, a replay would find the sandbox empty.",
            "Leave `snapshot` out, or give a local or a remote one.",
        )


def check_agents(top: Agent, options: Options) -> list[str] | None:
    """Checks every agent that `top` can reach.

    It gives the names of their tools, if they have no others than those of `top`'s MCP servers.
    """
    names = list[str]()
    is_complete = not any(getattr(server, "tool_filter", None) for server in top.mcp_servers)
    for agent in _reachable(top):
        if any(each.type == "memory" for each in getattr(agent, "capabilities", ())):
            raise InvalidArgument(
                "Tenure cannot record a sandbox's Memory, which a replay would write again.",
                "Leave that capability out: Tenure's session keeps the conversation.",
            )
        if not (options.read_only or options.idempotent or options.trust_hints):
            for server in agent.mcp_servers:
                mcp.refuse_retries(server, "a tool")
        for tool in agent.tools:
            tools.check(tool)
            if getattr(tool, "_agent_instance", None):
                check_run(_as_tool_keywords(tool))
        for handoff in (each for each in agent.handoffs if isinstance(each, sdk.Handoff)):
            names.append(name := handoff.tool_name)
            if handoffs.parts_of(handoff)[0] is None:
                is_complete = False
                if not (options.is_read_only(name) or options.is_idempotent(name)):
                    raise handoffs.unrecordable(handoff)
        names += [*(tool.name for tool in agent.tools), *models.acting(agent.tools)]
        is_complete &= agent is top or not agent.mcp_servers
        is_complete &= type(agent).get_all_tools is sdk.Agent.get_all_tools
    return names if is_complete else None


def _reachable(top: Agent) -> Iterator[Agent]:
    agents = [top]
    for agent in agents:
        yield agent
        targets = [handoffs.parts_of(each)[0] for each in agent.handoffs]
        for other in (*targets, *(each for tool in agent.tools for each in _agents_of(tool))):
            if other and not any(other is each for each in agents):
                agents.append(other)


def _agents_of(tool: sdk.Tool) -> list[Agent]:
    """The agent that a tool is, or those that its function names and so may run."""
    if agent := getattr(tool, "_agent_instance", None):
        return [agent]
    if not inspect.isfunction(function := getattr(tool, "__wrapped__", None)):
        return []
    return [each for each in _named_by(function).values() if isinstance(each, sdk.Agent)]


def _as_tool_keywords(tool: Any) -> dict[str, Any]:
    invoker = getattr(tool.on_invoke_tool, "_invoke_tool_impl", tool.on_invoke_tool)
    return _named_by(invoker) if inspect.isfunction(invoker) else {}


def _named_by(function: Any) -> dict[str, Any]:
    try:
        found = inspect.getclosurevars(function)
    except ValueError:  # It names a variable that has no value yet.
        return {}
    return {**found.globals, **found.nonlocals}
