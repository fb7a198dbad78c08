"""Serves the allowed commands over MCP, on the official SDK."""

import asyncio
import json
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mcp_types as types
from mcp import MCPError
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.models import InitializationOptions

from tenure.api.local import LocalService
from tenure.api.runtime import Runtime
from tenure.api.service import Caller
from tenure.extensions.broker.admission import LocalRules
from tenure.extensions.broker.grants import Grants
from tenure.extensions.broker.rules import without_tenant
from tenure.extensions.callers.client import CallReport, ToolClient
from tenure.extensions.callers.list_changes import ListChanges
from tenure.extensions.outcomes import report_of
from tenure.extensions.profile import ExtensionProfile
from tenure.extensions.tools import Tool, installed_tools, offered_tools
from tenure.kernel.errors import DependencyUnavailable, TenureError
from tenure.kernel.events import LOCAL

_Context = ServerRequestContext[Any, Any]

Attach = Callable[[Caller], AbstractAsyncContextManager[Runtime]]
"""Gives a runtime for the length of one call."""

LINGER_SECONDS = 3.0
"""A host is kept this long for the next call. Then the home is free for other programs."""


class ToolServer:
    """An MCP server that lists the allowed commands, and runs each call through a host."""

    def __init__(
        self, home: Path, grants: Grants, attach: Attach, budget: Mapping[str, float] | None
    ) -> None:
        self._home, self._attach, self._budget = home, attach, budget
        self._profile, self._rules = ExtensionProfile(home / "extensions"), LocalRules(home, grants)
        self._calls: dict[asyncio.Task[None], ToolClient] = {}
        self._closing = asyncio.Event()
        self._host_kept_until, self._unanswered = 0.0, set[asyncio.Future[CallReport]]()
        self._changes = ListChanges(lambda subject: [t.bound_name for t in self._offered(subject)])
        self.server: Server[Any] = _Server(
            "tenure",
            version=version("tenure"),
            on_list_tools=self._list,
            on_call_tool=self._call,
            on_subscriptions_listen=self._listen,
        )

    async def close(self, seconds: float) -> None:
        """Take no new call, let those under way end, and cancel what would outlast `seconds`."""
        self._closing.set()
        self._changes.close()
        for share in (0.7, 0.3):
            if self._calls:
                await asyncio.wait(self._calls, timeout=seconds * share)
            for client in self._calls.values():
                client.cancel()

    def _offered(self, subject: str) -> list[Tool]:
        return offered_tools(self._profile, self._rules, subject)

    async def _list(self, ctx: _Context, _: object) -> types.ListToolsResult:
        tools = self._offered(subject := _caller(ctx).subject)
        self._changes.listed(ctx, subject, [tool.bound_name for tool in tools])
        return types.ListToolsResult(tools=[_listed(tool) for tool in tools])

    async def _listen(self, ctx: _Context, params: Any) -> types.SubscriptionsListenResult:
        return await self._changes.listen(ctx, _caller(ctx).subject, params)

    async def _call(
        self, ctx: _Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        caller = _caller(ctx)
        alike = (t for t in installed_tools(self._profile) if t.model_name[:55] == params.name[:-9])
        tool = next((each for each in alike if each.bound_name == params.name), None)
        if tool is None:
            problem = "No such tool. If it was listed earlier, it has been updated: list again."
            raise MCPError(types.INVALID_PARAMS, problem)
        client = _McpClient(
            context=ctx,
            subject=caller.subject,
            session_id=f"mcp:{caller.name}",
            budget=self._budget,
            timeout=tool.command.timeout,
            binding=tool.extension.binding,
        )
        try:
            if self._closing.is_set():
                raise DependencyUnavailable("The server is stopping.", "Nothing was started.")
            arguments, whole = tool.checked(params.arguments or {}), tool.command.mode == "mcp"
            content = {"tool": tool.name, "arguments": arguments, "whole": whole}
            report: asyncio.Future[CallReport] = asyncio.get_running_loop().create_future()
            call = asyncio.create_task(self._run_call(tool, caller, client, content, report))
            self._calls[call] = client
            call.add_done_callback(self._calls.pop)
            self._unanswered.add(report)
            report.add_done_callback(self._unanswered.discard)
            return _result(tool, await asyncio.shield(report))
        except TenureError as error:
            return _result(tool, CallReport(error=error))
        finally:
            client.cancel()  # If the request was cancelled, the call still ends and is recorded.

    async def _run_call(
        self,
        tool: Tool,
        caller: Caller,
        client: ToolClient,
        content: dict[str, Any],
        report: asyncio.Future[CallReport],
    ) -> None:
        limits = self._rules.policy.current().limits
        keeps_server = tool.command.mode == "mcp" and tool.manifest.server.lifetime != "call"
        linger = limits.server_idle if keeps_server else LINGER_SECONDS
        try:
            async with self._attach(caller) as runtime:
                report.set_result(await client.call(runtime, self._home, limits.slots, **content))
                self._host_kept_until = max(self._host_kept_until, time.monotonic() + linger)
                if isinstance(runtime.service, LocalService):
                    await self._keep_host()
        except Exception as error:
            if not report.done():
                report.set_exception(error)

    async def _keep_host(self) -> None:
        """Waits while this process's own host may be needed. MCP servers last only as it does."""
        while not self._closing.is_set():
            time_left = self._host_kept_until - time.monotonic()
            if time_left <= 0 and not self._unanswered:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), max(time_left, 0.1))


class _Server(Server[Any]):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        """Says that the list of tools may change. Over HTTP, the SDK has no option for that."""
        return super().create_initialization_options(NotificationOptions(tools_changed=True))


def _caller(ctx: _Context) -> Caller:
    """Who is calling, as the transport says. Over stdio it is the local user."""
    if ctx.request is None:
        return Caller(name=LOCAL)
    token = ctx.request.user.access_token
    return Caller(token.subject, without_tenant(token.client_id), token.client_id)


@dataclass(kw_only=True)
class _McpClient(ToolClient):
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
        output_schema=tool.output_schema,
        annotations=types.ToolAnnotations(
            read_only_hint=tool.kind == "read", idempotent_hint=tool.kind != "effect"
        ),
    )


def _result(tool: Tool, report: CallReport) -> types.CallToolResult:
    """The MCP result of a call. A passthrough's printed output is labelled apart from it."""
    structured: dict[str, Any] | None
    if report.error:
        texts = [f"{report.outcome}: {report.error}", *report.warnings]
        # Some clients check an error's structured content against the output schema too.
        structured = None if tool.output_schema else report_of(report.error)
    elif tool.command.mode == "mcp":
        return types.CallToolResult.model_validate(report.value)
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
