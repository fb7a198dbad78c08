"""Toolsets whose tools come from elsewhere: an MCP server's, and those that a function makes.

A replay is offered the tools that were listed at first, even if their source is down or changed.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Self

import pydantic_ai as ai
from pydantic_ai import durable_exec as engine
from pydantic_ai.toolsets.external import TOOL_SCHEMA_VALIDATOR

from tenure.integrations.conversation import current_conversation
from tenure.integrations.failures import Failed
from tenure.integrations.pydantic_ai import mcp
from tenure.integrations.pydantic_ai.policies import Tools, Toolset, lists_as_wrapped
from tenure.kernel.events import Json

_DEFINITIONS = dict[str, ai.ToolDefinition]


@dataclass
class _Listing(ai.WrapperToolset[Any]):
    """Wraps a toolset whose listings are recorded. It fails only if one is not on record."""

    number: int
    _listed: dict[str, Json] = field(default_factory=dict)
    _failure: Exception | None = None
    _is_made: bool = False
    _opened: Toolset | None = None
    _users: int = 0

    async def for_run(self, ctx: ai.RunContext[Any]) -> Toolset:
        own = type(self)(self.wrapped, self.number)
        with own._holding_back():
            await own._make(ctx)
        return own

    async def __aenter__(self) -> Self:
        self._users += 1
        if self._is_made:
            with self._holding_back():
                await self._open()
        return self

    async def __aexit__(self, *args: Any) -> bool | None:
        self._users -= 1
        if self._users or self._opened is None:
            return None
        opened, self._opened = self._opened, None
        return await opened.__aexit__(*args)

    async def for_run_step(self, ctx: ai.RunContext[Any]) -> Toolset:
        """Makes and opens the toolset if that failed before, as its source may be back."""
        with self._holding_back():
            await self._make(ctx)
            await self._open()
            self.wrapped = await self.wrapped.for_run_step(ctx)
        return self

    async def _make(self, ctx: ai.RunContext[Any]) -> None:
        if not self._is_made:
            self.wrapped, self._is_made = await self.wrapped.for_run(ctx), True

    async def _open(self) -> None:
        if self._users and self._opened is None:
            await self.wrapped.__aenter__()
            self._opened = self.wrapped

    @contextmanager
    def _holding_back(self) -> Iterator[None]:
        self._failure = None
        try:
            yield
        except Exception as error:
            self._failure = error

    async def _as_at_first(
        self, name: str, ctx: ai.RunContext[Any], now: Callable[[], Awaitable[Json]]
    ) -> dict[str, Json]:
        """The listing as it was at first. It is a step, which stores only a changed list."""

        async def listing() -> Json:
            if self._failure:
                raise self._failure
            listed = await now()
            return None if listed == self._listed else listed

        conversation = current_conversation()
        key = [self.number, ctx.run_step, conversation.is_nested]
        if (changed := await conversation.turn.step(name, listing, key=key)) is not None:
            self._listed = changed
        return self._listed


class _Server(_Listing):
    """An MCP server's toolset."""

    _lists_without_user_functions = lists_as_wrapped

    async def get_tools(self, ctx: ai.RunContext[Any]) -> Tools:
        server: Any = self.wrapped

        async def now() -> Json:
            tools = {name: tool.tool_def for name, tool in (await server.get_tools(ctx)).items()}
            return engine.JSON_CODEC.dump(_DEFINITIONS, tools)

        tools = engine.JSON_CODEC.load(_DEFINITIONS, await self._as_at_first("MCP tools", ctx, now))
        return {name: server.tool_for_tool_def(tool, ctx=ctx) for name, tool in tools.items()}


@dataclass(kw_only=True)
class _StandIn(ai.ToolsetTool[Any]):
    """A tool that is gone, or takes other arguments now. Only its calls on record have a result."""

    server: Any


class _Dynamic(_Listing):
    """A toolset that a function makes, on a replay too: only real tools can read arguments."""

    async def get_tools(self, ctx: ai.RunContext[Any]) -> Tools:
        tools: Tools = {}

        async def now() -> Json:
            return {name: self._account_of(name, tool) for name, tool in tools.items()}

        if not self._failure:
            with self._holding_back():
                tools = await self.wrapped.get_tools(ctx)
        listed = await self._as_at_first("dynamic tools", ctx, now)
        return {name: self._tool(first, tools.get(name)) for name, first in listed.items()}

    async def call_tool(self, name: str, tool_args: Any, ctx: Any, tool: Any) -> Any:
        if isinstance(tool, _StandIn):
            raise Failed(f"The tool {name!r} has changed or is gone, so this call was given up.")
        return await self.wrapped.call_tool(name, tool_args, ctx, tool)

    def _account_of(self, name: str, tool: ai.ToolsetTool[Any]) -> Json:
        server = mcp.server_of(self.wrapped, name, tool.tool_def)
        return {
            "definition": _definition_of(tool),
            "retries": tool.max_retries,
            "is_checked": tool.args_validator_func is not None,
            "on_error": server and server.tool_error_behavior,
        }

    def _tool(self, first: Json, now: ai.ToolsetTool[Any] | None) -> ai.ToolsetTool[Any]:
        check = _accept if first["is_checked"] else None
        if now and check and not now.args_validator_func:  # A replay must ask for the check's step.
            now = replace(now, args_validator_func=check)
        if now and _definition_of(now) == first["definition"]:
            return now
        definition = engine.JSON_CODEC.load(ai.ToolDefinition, first["definition"])
        if now and now.tool_def.parameters_json_schema == definition.parameters_json_schema:
            return replace(now, tool_def=replace(definition, metadata=now.tool_def.metadata))
        return _StandIn(
            toolset=self.wrapped,
            tool_def=definition,
            max_retries=first["retries"],
            args_validator=TOOL_SCHEMA_VALIDATOR,
            args_validator_func=check,
            server=first["on_error"] and SimpleNamespace(tool_error_behavior=first["on_error"]),
        )


def has_dynamic(toolset: Toolset) -> bool:
    return isinstance(toolset, _Dynamic) or any(map(has_dynamic, toolset._instruction_children()))


def _accept(ctx: ai.RunContext[Any], /, **arguments: Any) -> None:
    pass


def _definition_of(tool: ai.ToolsetTool[Any]) -> Json:
    """A tool's definition as JSON, less its metadata, which may hold anything."""
    return engine.JSON_CODEC.dump(ai.ToolDefinition, replace(tool.tool_def, metadata=None))
