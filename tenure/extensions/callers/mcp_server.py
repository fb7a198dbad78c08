"""Serves the allowed commands over MCP, on the official SDK."""

import asyncio
import json
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mcp_types as types
from mcp import MCPError
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server

from tenure.api.runtime import Runtime
from tenure.extensions.broker.admission import Rules
from tenure.extensions.callers.front import Front, Report
from tenure.extensions.profile import Profile
from tenure.extensions.scope import report_of
from tenure.extensions.tools import Tool, installed_tools, offered_tools
from tenure.kernel.errors import TenureError

_Context = ServerRequestContext[Any, Any]

Identify = Callable[[_Context], tuple[str, Runtime]]
"""Who is calling, by the transport's word alone, and the runtime as they may use it."""


class ToolServer:
    def __init__(self, home: Path, identify: Identify, budget: Mapping[str, float] | None) -> None:
        self._home, self._identify, self._budget = home, identify, budget
        self._profile, self._rules = Profile(home / "extensions"), Rules(home)
        self._calls: set[asyncio.Task[Report]] = set()
        self.server: Server[Any] = Server(
            "tenure", version=version("tenure"), on_list_tools=self._list, on_call_tool=self._call
        )

    async def drain(self, seconds: float) -> None:
        """Let cancelled calls clean up and record their outcomes."""
        if self._calls:
            await asyncio.wait(self._calls, timeout=seconds)

    async def _list(self, ctx: _Context, _: object) -> types.ListToolsResult:
        tools = offered_tools(self._profile, self._rules, self._identify(ctx)[0])
        return types.ListToolsResult(tools=[_listed(tool) for tool in tools])

    async def _call(
        self, ctx: _Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        subject, runtime = self._identify(ctx)
        tool = next(
            (t for t in installed_tools(self._profile) if t.bound_name == params.name), None
        )
        if tool is None:
            problem = "No such tool. If it was listed earlier, it has been updated: list again."
            raise MCPError(types.INVALID_PARAMS, problem)
        front = _McpFront(
            subject=subject,
            session_id=f"mcp:{subject}",
            budget=self._budget,
            binding=tool.extension.binding,
        )
        front.context = ctx
        try:
            order = {"tool": tool.name, "arguments": tool.checked(params.arguments or {})}
            slots = self._rules.policy.current().limits.slots
            self._calls.add(
                call := asyncio.create_task(front.call(runtime, self._home, slots, **order))
            )
            call.add_done_callback(self._calls.discard)
            return _result(tool, await asyncio.shield(call))
        except TenureError as error:
            return _result(tool, Report(error=error))
        finally:
            front.cancel()  # If the request was cancelled, the call still ends and is recorded.


class _McpFront(Front):
    context: _Context
    _steps = 0

    async def progress(self, message: str, fraction: float | None) -> None:
        self._steps += 1  # MCP wants a number that only ever grows.
        text = message if fraction is None else f"{message} ({fraction:.0%})"
        await self.context.session.report_progress(self._steps, message=text)


def _listed(tool: Tool) -> types.Tool:
    return types.Tool(
        name=tool.bound_name,
        title=tool.name,
        description=tool.description,
        input_schema=tool.parameters,
        annotations=types.ToolAnnotations(
            read_only_hint=tool.kind == "read", idempotent_hint=tool.kind != "effect"
        ),
    )


def _result(tool: Tool, report: Report) -> types.CallToolResult:
    """Printed output is never the result. A passthrough's comes apart, labelled as what it is."""
    if report.error:
        texts = [f"{report.outcome}: {report.error}", *report.warnings]
        structured: dict[str, Any] = report_of(report.error)
    elif tool.command.mode == "passthrough":
        structured = {"result": {"exit_code": 0}}
        printed = [name for name in ("stdout", "stderr") if report.value[name]]
        texts = ["It exited with status 0.", *(f"{n}:\n{report.value[n]}" for n in printed)]
    else:
        value = report.value
        structured = {"result": value}
        texts = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]
    return types.CallToolResult(
        content=[types.TextContent(text=text) for text in texts],
        structured_content=structured,
        is_error=report.error is not None,
    )
