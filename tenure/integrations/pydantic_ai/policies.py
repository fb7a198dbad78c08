"""Records which tools a run offers, and which calls need approval.

The functions that say so may look something up. A replay gets the answers that they gave at first.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import pydantic_ai as ai
from pydantic_ai.capabilities import AbstractCapability, Hooks, WrapperCapability

from tenure.integrations.conversation import recording
from tenure.kernel.events import Json

Toolset = ai.AbstractToolset[Any]
Tools = dict[str, ai.ToolsetTool[Any]]

_OWN = ("tenure.integrations.", "pydantic_ai.durable_exec.", "pydantic_ai.capabilities.instrument")


async def first_answer(name: str, key: list[Json], answer: Json) -> Json:
    """Records `answer` as a step. A replay gets the recorded one, whatever it passes in."""

    async def give() -> Json:
        return answer

    conversation = recording()
    if conversation is None or conversation.is_format_1:
        return answer
    return await conversation.turn.step(name, give, key=key)


def leaves(tree: AbstractCapability[Any] | Toolset) -> list[Any]:
    """The single capabilities or toolsets that a combined one is made of."""
    found: list[Any] = []
    tree.apply(found.append)
    return found


def has_hook(ctx: ai.RunContext[Any], *hooks: str) -> bool:
    """Whether the run has one of these hooks. A run with none needs no step for them."""

    def has(capability: AbstractCapability[Any], hook: str) -> bool:
        method = getattr(type(capability), hook)
        if method is getattr(Hooks, hook) and isinstance(capability, Hooks):
            return bool(capability._get(hook))
        if method is getattr(WrapperCapability, hook) and isinstance(capability, WrapperCapability):
            return any(has(each, hook) for each in leaves(capability.wrapped))
        is_inherited = method is getattr(AbstractCapability, hook)
        return not (is_inherited or method.__module__.startswith(_OWN))

    return any(has(each, hook) for each in ctx.capabilities.values() for hook in hooks)


def recorded(toolset: Toolset) -> Toolset:
    """One of pydantic-ai's own wrappers, with its function's answers on record if it has one."""
    if type(toolset) is ai.ApprovalRequiredToolset:
        return _Approving(toolset.wrapped, toolset.approval_required_func)
    return _Choosing(toolset) if type(toolset) in _CHOOSERS else toolset


_CHOOSERS = (ai.FilteredToolset, ai.PreparedToolset)


@dataclass
class _Approving(ai.ApprovalRequiredToolset[Any]):
    """Asks for approval if the toolset's function said so at first."""

    async def call_tool(self, name: str, tool_args: Any, ctx: Any, tool: Any) -> Any:
        if not ctx.tool_call_approved:
            is_needed = bool(self.approval_required_func(ctx, tool.tool_def, tool_args))
            if await first_answer("approval required", [ctx.run_step, ctx.tool_call_id], is_needed):
                raise ai.ApprovalRequired
        return await self.wrapped.call_tool(name, tool_args, ctx, tool)


def lists_as_wrapped(wrapper: ai.WrapperToolset[Any]) -> bool:
    """pydantic-ai's `_lists_without_user_functions`, for a wrapper that adds no such function."""
    return wrapper.wrapped._lists_without_user_functions()


@dataclass
class _Choosing(ai.WrapperToolset[Any]):
    """Goes around a toolset that filters or prepares the tools of another."""

    _lists_without_user_functions = lists_as_wrapped

    async def get_tools(self, ctx: ai.RunContext[Any]) -> Tools:
        chooser: Any = copy(self.wrapped)
        function = getattr(chooser, "prepare_func", None)
        is_own = getattr(function, "__module__", "").startswith("pydantic_ai.")
        if is_own and not has_hook(ctx, "prepare_tools"):
            return await self.wrapped.get_tools(ctx)
        every = await chooser.wrapped.get_tools(ctx)
        chooser.wrapped = _Listed(chooser.wrapped, every)
        return await _as_at_first(ctx, await chooser.get_tools(ctx), every.get)


@dataclass
class _Listed(ai.WrapperToolset[Any]):
    """A toolset whose tools are listed already."""

    tools: Tools

    async def get_tools(self, ctx: ai.RunContext[Any]) -> Tools:
        return self.tools


async def tools_of(toolset: Toolset, ctx: ai.RunContext[Any]) -> Tools:
    """The tools of a leaf, where each may have a `prepare` function of its own."""
    tools = await toolset.get_tools(ctx)
    if not isinstance(toolset, ai.FunctionToolset):
        return tools
    if not any(tool.prepare for tool in toolset.tools.values()):
        return tools

    def unprepared(name: str) -> ai.ToolsetTool[Any] | None:
        tool = toolset.tools.get(name)
        return toolset.tool_for_tool_def(tool.tool_def, ctx=ctx) if tool else None

    return await _as_at_first(ctx, tools, unprepared)


async def _as_at_first(
    ctx: ai.RunContext[Any], now: Tools, find: Callable[[str], ai.ToolsetTool[Any] | None]
) -> Tools:
    """The tools and kinds that were offered at first. `find` gives one now left out."""
    kinds = [[name, tool.tool_def.kind] for name, tool in now.items()]
    tools: Tools = {}
    for name, kind in await first_answer("tools offered", [ctx.run_step], kinds):
        if tool := now.get(name) or find(name):
            is_same = tool.tool_def.kind == kind
            tools[name] = (
                tool if is_same else replace(tool, tool_def=replace(tool.tool_def, kind=kind))
            )
    return tools
