"""Tools whose calls are recorded."""

from __future__ import annotations

import json
import mimetypes
from collections.abc import Awaitable
from copy import copy
from functools import partial
from typing import Any

import agents as sdk
from agents import tool as sdk_tools
from agents.tool import _FailureHandlingFunctionToolInvoker as SdkInvoker
from agents.tool_context import ToolContext

from tenure.integrations.conversation import current_conversation
from tenure.integrations.failures import Failed, NotRun
from tenure.integrations.models import Work
from tenure.integrations.openai_agents import decisions, mcp
from tenure.integrations.openai_agents.decisions import settled
from tenure.integrations.openai_agents.items import arguments_of, packed, unpacked
from tenure.integrations.openai_agents.run import current
from tenure.integrations.openai_agents.sandbox import _Workspace
from tenure.kernel.errors import EffectFailed, InvalidArgument, Uncertain
from tenure.kernel.events import Json
from tenure.values.files import File

_ORIGINAL = "_tenure_original"
_HOSTED = (
    sdk.CodeInterpreterTool,
    sdk.FileSearchTool,
    sdk.HostedMCPTool,
    sdk.ImageGenerationTool,
    sdk.ProgrammaticToolCallingTool,
    sdk.ToolSearchTool,
    sdk.WebSearchTool,
)


def check(tool: sdk.Tool) -> None:
    is_hosted = isinstance(tool, _HOSTED) or (isinstance(tool, sdk.ShellTool) and not tool.executor)
    if not is_hosted and not isinstance(tool, sdk.FunctionTool | sdk.CustomTool):
        raise InvalidArgument(
            f"Tenure cannot record a {type(tool).__name__}, so a replay would run it again.",
            "Offer the same work as a function tool.",
        )


def recorded(tool: sdk.Tool, workspace: _Workspace | None = None) -> sdk.Tool:
    """A copy of the tool. `workspace` is the sandbox that it works in, if it is a capability's."""
    if _ORIGINAL in vars(tool):
        # The SDK may have added an agent's policy for MCP tools.
        decisions.record_policies(tool, tool.name)
        return tool
    check(tool)
    twin: Any = copy(tool)
    if isinstance(tool, sdk.FunctionTool):
        mcp.prepare(tool)
        twin.on_invoke_tool, twin.timeout_seconds = _Invoker(tool, workspace), None
        twin.tool_input_guardrails = decisions.guardrails(tool.tool_input_guardrails, "arguments")
        twin.tool_output_guardrails = decisions.guardrails(tool.tool_output_guardrails, "result")
    elif isinstance(tool, sdk.CustomTool):
        twin.on_invoke_tool = partial(_invoke_custom, tool, workspace)
        twin.on_approval = tool.on_approval and partial(decisions.approval_by, tool.on_approval)
    elif isinstance(tool, sdk.HostedMCPTool) and tool.on_approval_request:
        twin.on_approval_request = partial(decisions.approval_by, tool.on_approval_request)
    else:
        return tool
    decisions.record_policies(twin, tool.name)
    vars(twin)[_ORIGINAL] = tool
    return twin  # type: ignore[no-any-return]


def offered(tool: Json) -> sdk.FunctionTool:
    """An installed command or a front end's tool, whose calls the turn records."""

    async def call(context: Any, arguments: str) -> Any:
        id = context.tool_call_id
        content = await current_conversation().installed_tool(tool, id, arguments_of(arguments))
        return content if isinstance(content, str) else list(map(_output_part, content))

    description = tool["description"]
    if "output" in tool:
        # With `output_json_schema`, the SDK would refuse images, errors and Chat Completions.
        schema = json.dumps(tool["output"], ensure_ascii=False, separators=(",", ":"))
        description += f"\n\nThe JSON Schema of its structured result: {schema}"
    about = tool["name"], description, tool["parameters"]
    return sdk.FunctionTool(*about, call, strict_json_schema=False)


def _output_part(part: str | File) -> Any:
    if isinstance(part, str):
        return sdk.ToolOutputText(text=part)
    if part.media_type.startswith("image/"):
        return sdk.ToolOutputImage(image_url=part.data_url)
    name = part.name or f"file{mimetypes.guess_extension(part.media_type) or ''}"
    return sdk.ToolOutputFileContent(file_data=part.data_url, filename=name)


class _Invoker(SdkInvoker):
    """Records a function tool's own outcome, and only then turns a failure into text.

    The SDK checks the arguments for a callable `needs_approval` only through this base class.
    """

    def __init__(self, tool: sdk.FunctionTool, workspace: _Workspace | None) -> None:
        self._tool, self._workspace = tool, workspace
        self._bare = sdk_tools.set_function_tool_failure_error_function(copy(tool), None)
        self._bare.timeout_behavior, self._bare._is_agent_tool = "raise_exception", False
        own = tool.on_invoke_tool
        self._own = own if isinstance(own, SdkInvoker) else None
        self._invoke_tool_impl = self._own._invoke_tool_impl if self._own else own

    def __agents_bind_function_tool__(self, function_tool: sdk.FunctionTool) -> _Invoker:
        return self

    async def __call__(self, ctx: ToolContext[Any], input: str) -> Any:
        if (edit := current.get().edits.pop(ctx.tool_call_id, None)) is not None:
            input = ctx.tool_arguments = json.dumps(edit)
            ctx._function_tool_arguments = None
        try:
            return unpacked(await self._call(ctx, input))
        except InvalidArgument:
            raise  # It is for the agent's author, and the SDK would show it to no one.
        except NotRun as error:
            return await self._handle(ctx, input, sdk.ModelBehaviorError(str(error)))
        except Failed as error:
            return str(error) if error.value is None else unpacked(error.value)
        except Exception as error:
            seconds = self._tool.timeout_seconds
            if seconds and isinstance(error, sdk.ToolTimeoutError | EffectFailed):
                return await self._handle_timeout(ctx, error, seconds)
            return await self._handle(ctx, input, error)

    async def _call(self, context: ToolContext[Any], arguments: str) -> Json:
        tool, conversation = self._tool, current_conversation()
        if tool._is_agent_tool and current.get().top:
            conversation.track(usage=context.usage)
        about = tool.name, context.tool_call_id, arguments_of(arguments)
        call = partial(conversation.tool, *about, hints=mcp.hints(tool))
        return await _in(self._workspace, call, partial(self._run, context, arguments))

    async def _run(self, context: ToolContext[Any], arguments: str) -> Json:
        tool = self._tool
        self._check_arguments(context, arguments)
        try:
            result = await sdk_tools._invoke_function_tool_with_metadata(
                function_tool=self._bare, context=context, arguments=arguments
            )
        except Exception as error:
            is_unstarted = context.tool_call_id not in current.get().delegated
            if tool._is_agent_tool and is_unstarted and isinstance(error, sdk.ModelBehaviorError):
                raise NotRun(error.message) from error
            is_unknown = isinstance(error, sdk.ToolTimeoutError) or mcp.is_unanswered(error)
            if is_unknown and not current_conversation().is_repeatable(tool.name, mcp.hints(tool)):
                raise Uncertain(str(error)) from error
            raise
        value = packed(result.output, tool, context)
        mcp.raise_if_error(context, result.output, value)
        if result.is_sdk_generated_error:  # This tool wraps another, which has handled a failure.
            raise Failed(str(result.output), value)
        return value

    def _check_arguments(self, context: ToolContext[Any], arguments: str) -> None:
        """Parses the arguments before the body runs, so a failure is known to be harmless."""
        name = context.tool_name
        try:
            if self._tool._mcp_tool_binding:
                sdk_tools._parse_function_tool_json_input(tool_name=name, input_json=arguments)
            elif not context._function_tool_arguments:
                probe: Any = self.prepare_arguments(arguments, name)
                context._function_tool_arguments = probe and probe.owner(arguments, name)
        except sdk.ModelBehaviorError as error:
            raise NotRun(error.message) from error

    async def _handle(self, context: ToolContext[Any], arguments: str, error: Exception) -> Any:
        """Leaves the failure to the SDK, as if the tool had just raised it."""

        async def fail(*_: object) -> None:
            raise error

        if not self._own and not self._tool._mcp_tool_binding:
            raise error
        report = self._own._on_handled_error if self._own else lambda *_: None
        return await SdkInvoker(fail, report, function_tool=self._tool)(context, arguments)

    async def _handle_timeout(
        self, context: ToolContext[Any], error: Exception, seconds: float
    ) -> Any:
        """Handles a timeout as the SDK does, or a person's verdict that such a call failed."""
        verdict = ""
        if isinstance(error, EffectFailed):
            verdict, error = f" {error}", sdk.ToolTimeoutError(self._tool.name, seconds)
        if self._tool.timeout_behavior == "raise_exception":
            raise error
        if self._tool.timeout_error_function:
            return await settled(self._tool.timeout_error_function(context, error))
        setattr(context, sdk_tools._DEFAULT_FAILURE_HANDLED_ATTR, True)
        return f"{error}{verdict}"


async def _invoke_custom(
    tool: sdk.CustomTool, workspace: _Workspace | None, context: ToolContext[Any], input: str
) -> Json:
    async def run() -> str:
        return str(await settled(tool.on_invoke_tool(context, input)))

    call = partial(current_conversation().tool, tool.name, context.tool_call_id, input)
    return await _in(workspace, call, run)


def _in(workspace: _Workspace | None, call: Any, run: Work) -> Awaitable[Json]:
    return workspace.keep(call, run) if workspace else call(run)
