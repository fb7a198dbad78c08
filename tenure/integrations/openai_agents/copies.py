"""Copies of agents and of a run's config, all of whose calls go through the record."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cache
from typing import Any

import agents as sdk
from agents._public_agent import get_public_agent

from tenure.integrations.conversation import current_conversation
from tenure.integrations.openai_agents import decisions, handoffs, models, sandbox, tools
from tenure.integrations.openai_agents.run import Agent, current


def of_config(config: sdk.RunConfig) -> sdk.RunConfig:
    return replace(
        config,
        model=models.recorded(config.model),
        model_provider=models._Provider(config.model_provider),
        input_guardrails=decisions.guardrails(config.input_guardrails, "run input"),
        output_guardrails=decisions.guardrails(config.output_guardrails, "run output"),
        sandbox=sandbox.recorded(config.sandbox),
    )


def of_agent(agent: Agent) -> Agent:
    agent, copies = original_of(agent), current.get().copies
    if id(agent) not in copies:
        twin: Any = copy(agent)
        copies[id(agent)] = agent, twin
        twin.__class__ = _recording(twin.__class__)
        vars(twin).pop("_sandbox_concurrency_guard", None)
        twin._original, twin._original_tools = agent, None
        twin.handoffs = list(agent.handoffs)
        twin.input_guardrails = decisions.guardrails(agent.input_guardrails, "input")
        twin.output_guardrails = decisions.guardrails(agent.output_guardrails, "output")
        _follow_tools(twin)
    found: Agent = copies[id(agent)][1]
    return found


def original_of(agent: Agent) -> Agent:
    found: Agent = vars(agent).get("_original", agent)
    return found


def _of_handoff(handoff: Any) -> Any:
    if "_original" in vars(handoff):
        return handoff
    if isinstance(handoff, sdk.Agent):
        return of_agent(handoff)
    twin = handoffs.recorded(handoff, of_agent)
    vars(twin)["_original"] = handoff
    return twin


def _of_tool(tool: sdk.Tool, workspace: sandbox._Workspace | None = None) -> sdk.Tool:
    copies = current.get().copies
    if id(tool) not in copies:
        copies[id(tool)] = tool, tools.recorded(tool, workspace)
    found: sdk.Tool = copies[id(tool)][1]
    return found


def _follow_tools(twin: Any) -> None:
    """Wraps the original agent's tools again if code has changed them during the run."""
    if twin._original_tools != (ids := list(map(id, twin._original.tools))):
        twin._original_tools, twin.tools = ids, list(map(_of_tool, twin._original.tools))


@cache
def _recording(kind: type) -> type:
    """The agent's class with `_Recording` mixed in. That survives the SDK's `clone`."""
    if issubclass(kind, _Recording):
        return kind
    wrapped = {"model": _wrapping(kind, "model", models.recorded)}
    wrapped["handoffs"] = _wrapping(kind, "handoffs", _of_handoffs)
    return type(kind.__name__, (_Recording, kind), {"__module__": kind.__module__} | wrapped)


def _wrapping(kind: type, name: str, wrap: Callable[[Any], Any]) -> property:
    """An attribute that is wrapped as it is read, since a hook may set it at any time."""
    inherited: Any = getattr(kind, name, None)
    is_computed = inspect.isdatadescriptor(inherited)

    def read(agent: Agent) -> Any:
        value = inherited.__get__(agent) if is_computed else vars(agent).get(name, inherited)
        vars(agent)[name] = value = wrap(value)
        return value

    def write(agent: Agent, value: Any) -> None:
        if is_computed:
            inherited.__set__(agent, value)
        else:
            vars(agent)[name] = value

    return property(read, write)


def _of_handoffs(given: list[Any]) -> list[Any]:
    if given and current.get(None) is not None:
        given[:] = map(_of_handoff, given)
    return given


class _Recording(sdk.Agent[Any]):
    """A copy of an agent, whose model, tools and handoffs are recorded."""

    async def get_all_tools(self, run_context: Any) -> list[sdk.Tool]:
        """The recorded tools. The SDK asks before each model call and approved tool call."""
        run, twin = current.get(), get_public_agent(self)
        if run.top and run.agent is not None and run.agent is not twin:
            await handoffs.note_move(current_conversation().turn, run.top, original_of(twin))
        run.agent, run.context = twin, run_context
        if "_original" in vars(twin):
            _follow_tools(twin)
        for tool in getattr(self, "_sandbox_capability_tools", None) or ():
            _of_tool(tool, sandbox.workspace_of(self))
        run.tools = list(map(_of_tool, await super().get_all_tools(run_context)))
        offered = [*run.tools, *run.installed]
        if run.check_marks and original_of(twin) is run.top:
            run.check_marks(offered)
        if run.client_tools:
            taken = {*(tool.name for tool in offered), *map(_handoff_name, self.handoffs)}
            offered += (tool for tool in run.client_tools if tool.name not in taken)
        return offered


def _handoff_name(handoff: Any) -> str:
    is_agent = isinstance(handoff, sdk.Agent)
    return sdk.Handoff.default_tool_name(handoff) if is_agent else str(handoff.tool_name)
