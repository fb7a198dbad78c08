"""What `durable` refuses before anything runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic_ai as ai
from pydantic_ai import durable_exec as engine
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls, WrapperCapability
from pydantic_ai.native_tools import AbstractNativeTool

from tenure.integrations.options import Options, check_factory
from tenure.integrations.pydantic_ai import mcp, policies
from tenure.integrations.pydantic_ai.capability import TenureDurability
from tenure.kernel.errors import InvalidArgument, UnsupportedCapability

_KEEPS_MESSAGES = "The session keeps the messages, so leave it out."
REFUSED = {
    "user_prompt": "Send the prompt to the session.",
    "message_history": _KEEPS_MESSAGES,
    "conversation": _KEEPS_MESSAGES,
    "deferred_tool_results": "Answer the session's questions instead.",
    "cancellation_token": "Use session.interrupt().",
    "usage": "Every replay would add to it. Give the session a budget of tokens.",
    "run_id": "Each turn is a run, and gets an id of its own.",
}
_VARYING_HOOKS = ("prepare_tools", "get_wrapper_toolset", "for_run")


def check_agent(agent: AbstractAgent[Any, Any], deps: object, keywords: dict[str, Any]) -> None:
    if not isinstance(agent, AbstractAgent):
        kind = type(agent)
        raise InvalidArgument(
            f"durable() takes a pydantic-ai agent, not a {kind.__module__}.{kind.__name__}.",
            "Pass an Agent, or import durable from your own framework's module.",
        )
    check_factory("deps", deps)
    for keyword, instead in REFUSED.items():
        if keyword in keywords:
            raise UnsupportedCapability(f"durable() cannot pass on {keyword}.", instead)
    for capability in _capabilities(agent, keywords):
        if reason := _why_not(capability):
            raise UnsupportedCapability(
                f"{type(capability).__name__} cannot run under Tenure. {reason}", "Leave it out."
            )


def _why_not(capability: AbstractCapability[Any]) -> str | None:
    if isinstance(capability, engine.BaseDurabilityCapability):
        return None if isinstance(capability, TenureDurability) else "A run has only one engine."
    if isinstance(capability, HandleDeferredToolCalls):
        waits = capability._takes_token(capability.handler)
        return "Its handler takes a resume token, and Tenure asks by itself." if waits else None
    return capability.durable_unsupported_reason(TenureDurability.engine_spec)


def check_marks(
    agent: AbstractAgent[Any, Any], options: Options, run: dict[str, Any], installed: bool
) -> list[AbstractCapability[Any]]:
    """Checks the tool names in the options, or gives a capability that does once they are known."""
    toolsets = [*agent.toolsets, *(run.get("toolsets") or ())]
    capabilities, given = list(_capabilities(agent, run)), run.get("capabilities") or ()
    native = [tool for each in capabilities for tool in each.get_native_tools()]
    may_vary = (
        "spec" in run
        or not all(map(_is_fixed, toolsets))
        or not all(isinstance(tool, AbstractNativeTool) for tool in native)
        or not all(isinstance(each, AbstractCapability) for each in given)
        or any(map(_may_change_tools, capabilities))
        or any(each.get_toolset() for each in given)
    )
    if may_vary or not (options.read_only or options.idempotent or options.user_approves):
        return []
    functions = [each for each in toolsets if isinstance(each, ai.FunctionToolset)]
    names = [
        *_output_functions(run.get("output_type") or agent.output_type),
        *(tool.unique_id for tool in native),
        *(name for each in functions for name in each.tools),
    ]
    if installed or len(functions) < len(toolsets):
        return [_CheckMarks(options, names)]
    options.check_tools(names)
    return []


@dataclass
class _CheckMarks(AbstractCapability[Any]):
    """Checks the tool names in the options once the servers have listed their tools."""

    options: Options
    names: list[str]

    async def prepare_tools(
        self, ctx: ai.RunContext[Any], tool_defs: list[ai.ToolDefinition]
    ) -> list[ai.ToolDefinition]:
        if ctx.run_step <= 1:
            self.options.check_tools([*self.names, *(tool.name for tool in tool_defs)])
        return tool_defs


def _capabilities(agent: AbstractAgent[Any, Any], run: dict[str, Any]) -> Iterator[Any]:
    """Those of the agent and of the run's keywords, with the ones inside wrappers."""
    for root in (agent.root_capability, *(run.get("capabilities") or ())):
        for capability in policies.leaves(root) if isinstance(root, AbstractCapability) else ():
            yield capability
            while isinstance(capability, WrapperCapability):
                yield (capability := capability.wrapped)


def _may_change_tools(capability: AbstractCapability[Any]) -> bool:
    kind = type(capability)
    if kind.__name__ in ("ToolSearch", "_RecordTools") or isinstance(capability, TenureDurability):
        return False
    is_own = (
        getattr(kind, hook) is not getattr(AbstractCapability, hook) for hook in _VARYING_HOOKS
    )
    return bool(capability.defer_loading) or any(is_own)


def _is_fixed(toolset: ai.AbstractToolset[Any]) -> bool:
    """Whether it shows all its tools at its first listing."""
    if type(toolset) is ai.CombinedToolset:
        return all(map(_is_fixed, toolset.toolsets))
    if isinstance(toolset, ai.WrapperToolset):
        names = ("Prefixed", "Renamed", "ApprovalRequired", "CapabilityOwned")
        return type(toolset).__name__.removesuffix("Toolset") in names and _is_fixed(
            toolset.wrapped
        )
    return isinstance(toolset, ai.FunctionToolset | ai.ExternalToolset) or mcp.is_server(toolset)


def _output_functions(spec: Any) -> Iterator[str]:
    if isinstance(spec, Sequence):
        yield from (name for each in spec for name in _output_functions(each))
    elif isinstance(spec, ai.ToolOutput):
        yield from _output_functions(spec.output)
    elif isinstance(spec, ai.TextOutput):
        yield from _output_functions(spec.output_function)
    elif isinstance(spec, ai.NativeOutput | ai.PromptedOutput):
        yield from (*_output_functions(spec.outputs), "output")
    elif callable(spec) and not isinstance(spec, type):
        yield getattr(spec, "__name__", "output")
