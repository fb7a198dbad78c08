"""Where in a run's tree of toolsets each call is recorded.

That is at the first toolset on its way that may act: a wrapper of the user's own, or a leaf.
pydantic-ai's own wrappers only rename, filter and ask, so they run again on a replay, and
`policies` records what they decide.
"""

from __future__ import annotations

from collections import Counter
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pydantic_ai as ai
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.durable_exec._toolset import run_args_validator
from pydantic_ai.toolsets import DynamicToolset

from tenure.integrations.context import setting
from tenure.integrations.conversation import current_conversation, recording
from tenure.integrations.pydantic_ai import deferred, mcp, policies
from tenure.integrations.pydantic_ai.calls import _Call
from tenure.integrations.pydantic_ai.gates import _Gated, _RecordHooks
from tenure.integrations.pydantic_ai.listings import _Dynamic, _Listing, _Server, _StandIn
from tenure.integrations.pydantic_ai.policies import Tools, Toolset, lists_as_wrapped

_running: ContextVar[ai.ToolCallPart | None] = ContextVar("tenure_tool_call", default=None)


class _RecordTools(_RecordHooks):
    """The outermost capability, so that it sees the toolsets that the others add."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[AbstractCapability])

    def get_wrapper_toolset(self, toolset: Toolset) -> Toolset | None:
        return _Gated(_recorded(toolset, Counter())) if recording() else None

    async def handle_deferred_tool_calls(
        self, ctx: ai.RunContext[Any], *, requests: ai.DeferredToolRequests
    ) -> ai.DeferredToolResults | None:
        return await deferred.answer(ctx, requests)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None


def _recorded(toolset: Toolset, found: Counter[type]) -> Toolset:
    """A copy of the tree with recording wrappers. `found` numbers each kind of listing."""
    if isinstance(toolset, ai.WrapperToolset):
        inner, toolset = _recorded(toolset.wrapped, found), copy(toolset)
        toolset.wrapped = inner
    elif isinstance(toolset, ai.CombinedToolset):
        inners, toolset = [_recorded(each, found) for each in toolset.toolsets], copy(toolset)
        toolset.toolsets = inners
    elif kind := _listing_for(toolset):
        found[kind] += 1
        return _Recorded(kind(toolset, found[kind] - 1))
    else:
        return _Recorded(toolset) if toolset._executes_tools else toolset
    is_built_in = type(toolset).call_tool.__module__.startswith("pydantic_ai.")
    if is_built_in or current_conversation().is_format_1:  # Format 1 records at leaves.
        return policies.recorded(toolset)
    return _RecordedWrapper(toolset)


def _listing_for(toolset: Toolset) -> type[_Listing] | None:
    if isinstance(toolset, DynamicToolset) and not current_conversation().is_format_1:
        return _Dynamic
    return _Server if mcp.is_server(toolset) else None


@dataclass
class _Recorded(ai.WrapperToolset[Any]):
    """Wraps a toolset, so that its calls are recorded."""

    _lists_without_user_functions = lists_as_wrapped

    async def get_tools(self, ctx: ai.RunContext[Any]) -> Tools:
        tools = await policies.tools_of(self.wrapped, ctx)
        return {name: _with_recorded_validator(tool) for name, tool in tools.items()}

    async def call_tool(self, name: str, tool_args: Any, ctx: Any, tool: Any) -> Any:
        conversation, call = recording(), ctx._tool_call
        is_unrecorded = tool.tool_def.durable is not False and _running.get() is not call
        if not (conversation and call and is_unrecorded):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)

        async def body(guarded: ai.RunContext[Any]) -> Any:
            with setting(_running, call):
                return await self.wrapped.call_tool(name, tool_args, guarded, tool)

        server = mcp.server_of(self.wrapped, name, tool.tool_def)
        server = tool.server if isinstance(tool, _StandIn) else server
        timeout = tool.tool_def.timeout or getattr(tool.toolset, "timeout", None)
        return await _Call(
            conversation, ctx, body, server, timeout, self._passes_context(tool)
        ).as_tool(call.tool_name, call.tool_call_id, call.args_as_dict(), tool.tool_def.annotations)

    def _passes_context(self, tool: Any) -> bool:
        """Whether the user's code may get the run context, as all but a plain function does."""
        if type(self.wrapped).call_tool is not ai.FunctionToolset.call_tool:
            return True
        schema = getattr(getattr(tool, "call_func", None), "__self__", None)
        return getattr(schema, "takes_ctx", True)


class _RecordedWrapper(_Recorded):
    """Goes around a wrapper of the user's own, which may act before or after the tool does."""

    async def get_tools(self, ctx: ai.RunContext[Any]) -> Tools:
        return await self.wrapped.get_tools(ctx)


def _with_recorded_validator(tool: ai.ToolsetTool[Any]) -> ai.ToolsetTool[Any]:
    """The tool, with its check of arguments as a step: that may look something up."""
    if tool.args_validator_func is None or tool.tool_def.durable is False:
        return tool

    async def validate(ctx: ai.RunContext[Any], /, **arguments: Any) -> None:
        body = partial(run_args_validator, tool, arguments)
        await _Call(current_conversation(), ctx, body).as_step(f"check {ctx.tool_name}")

    return replace(tool, args_validator_func=validate)
