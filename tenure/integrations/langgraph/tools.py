"""A `ToolNode`'s calls as effects. Its wrappers, and so all middleware, run around them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from copy import copy
from functools import partial
from traceback import walk_tb
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.tools.base import _handle_tool_error, _handle_validation_error
from langgraph._internal._constants import CONFIG_KEY_SEND
from langgraph.errors import is_invalid_resume
from langgraph.prebuilt.tool_node import ToolCallRequest
from pydantic import ValidationError

from tenure.integrations.context import setting
from tenure.integrations.conversation import current_conversation
from tenure.integrations.failures import MCP_UNANSWERED, Failed, NotRun, ServerError
from tenure.integrations.langgraph import sends, threads, values
from tenure.integrations.langgraph.analysis import _Facts
from tenure.integrations.langgraph.calls import _Call
from tenure.integrations.langgraph.edits import _Edits
from tenure.integrations.langgraph.gates import _Gate
from tenure.integrations.langgraph.interrupts import _Questions
from tenure.integrations.langgraph.messages import answers_in, blocks_of
from tenure.integrations.langgraph.scope import _CallRun, _Scope, current, here
from tenure.integrations.models import Work
from tenure.integrations.options import Hints
from tenure.kernel.errors import InvalidArgument, Uncertain
from tenure.kernel.events import Json
from tenure.values import exceptions

Execute = Callable[[ToolCallRequest], Awaitable[Any]]

_RAISED = "$raised"


async def run_tool_node(node: Any, facts: _Facts, state: Any, config: RunnableConfig) -> Any:
    """Runs a `ToolNode`. If a call fails, the others end first, so a retry finds them done."""
    original, scope, calls = node.bound, here(), list[Any]()
    if timeout := sends.timeout_sent(config):
        node = node.copy({"timeout": timeout})

    async def wrapper(request: ToolCallRequest, execute: Execute) -> Any:
        calls.append(asyncio.current_task())
        own = scope.at([request.tool_call["id"], len(calls)])
        try:
            return await _wrapped(node, facts, own, request, execute)
        except _Unhandled as unhandled:
            escaped.append(unhandled.error)
            return ToolMessage("", tool_call_id=request.tool_call["id"])

    escaped: list[Exception] = []
    twin = copy(original)
    twin.func, twin.afunc, twin._awrap_tool_call = twin._func, twin._afunc, wrapper
    try:
        output = await twin.ainvoke(state, config)
    except Exception:
        await asyncio.gather(*calls, return_exceptions=True)
        raise
    if escaped:
        raise escaped[0]
    return output


class _Unhandled(Exception):
    """An error that must end the node. `ToolNode` shows the model any that a wrapper raises."""

    def __init__(self, error: Exception) -> None:
        self.error = error


async def _wrapped(
    node: Any, facts: _Facts, scope: _Scope, request: ToolCallRequest, execute: Execute
) -> Any:
    """Runs the node's own wrapper, again after each `interrupt()` that it calls."""
    tool_node, config = node.bound, request.runtime.config

    async def handler(request: ToolCallRequest, kind: type[_ToolCall] = _ToolCall) -> Any:
        own = here().at([here().next_number(), request.tool_call["name"]])
        if request.tool and not isinstance(request.tool, _InstalledTool):
            twin = copy(request.tool)
            vars(twin)["ainvoke"] = partial(invoke, kind, request.tool, request.state, own)
            request = request.override(tool=twin)
        return await execute(request)

    async def invoke(
        kind: type[_ToolCall], tool: BaseTool, state: Any, own: _Scope, given: Json, config: Any
    ) -> Any:
        call = kind(tool, given, own, state, config)
        call.timeout, call.untracked = node.timeout, facts.untracked
        return await call.output()

    async def recall(name: str | None, id: str) -> Any:
        tool: Any = name and (tool_node.tools_by_name.get(name) or Tool(name, str, ""))
        call: Any = request.tool_call | {"id": id}
        with setting(current, passing):
            return await handler(request.override(tool=tool, tool_call=call), _RefusedCall)

    def sync_handler(request: ToolCallRequest) -> Any:
        return threads.on_loop(partial(gate.let_through, request), "A tool")

    async def wrapper() -> Any:
        answering = questions.answering(config, config["configurable"][CONFIG_KEY_SEND])
        with setting(current, passing), setting(var_child_runnable_config, answering):
            if facts.is_sync:
                return await threads.in_thread(tool_node._wrap_tool_call, request, sync_handler)
            return await tool_node._awrap_tool_call(request, gate.let_through)

    if not (tool_node._awrap_tool_call or tool_node._wrap_tool_call):
        try:
            with setting(current, scope):
                return await handler(request)
        except Exception as error:
            raise _Unhandled(error) from None
    questions = _Questions(scope.finished.setdefault(f"{scope.path} answers", []))
    while True:
        gate, passing = _Gate(scope, questions, handler), scope.at("pass")
        if "output" in (decision := await gate.run(wrapper, recall)):
            return decision["output"]
        try:
            await questions.ask(decision["question"])
        except Exception as error:
            raise _Unhandled(error) from None


class _ToolCall(_Call):
    """One call of a tool, as a step or an effect."""

    is_tool = updates_state = True

    def __init__(self, tool: BaseTool, call: Json, scope: _Scope, state: Any, config: Any) -> None:
        shown = tool.args
        self._arguments = {name: value for name, value in call["args"].items() if name in shown}
        if isinstance(tool.args_schema, dict):
            self._arguments = {k: v for k, v in call["args"].items() if _is_json(v)}
        sees_state = len(self._arguments) < len(call["args"])
        super().__init__(tool.name, scope, state if sees_state else None, config)
        self._tool, self._call, self._hints = tool, call, hints_of(tool)
        self.is_effect = not self.conversation.is_repeatable(tool.name, self._hints)

    async def output(self) -> Any:
        """What the tool returned. A failure comes back in the form in which LangChain had it."""
        id = self._call["id"]
        try:
            return values.tool_output(id, self.name, await self.result())
        except Failed as failure:
            if failure.value is None:
                return ToolMessage(str(failure), tool_call_id=id, name=self.name, status="error")
            if isinstance(failure.value, dict) and _RAISED in failure.value:
                raise exceptions.rebuild(failure.value[_RAISED]) from None
            return values.load(failure.value)

    def record(self, work: Work) -> Any:
        id, hints = self._call["id"], self._hints
        return self.conversation.tool(self.name, id, self._arguments, work, hints=hints)

    def begin(self) -> _CallRun:
        return _CallRun(may_act=True)

    def interrupted(self, edits: _Edits) -> None:
        """Undoes in-place edits, unless they may be those of a call that ran beside it."""
        if not self.is_concurrent:
            edits.undo()
        elif edits.made(self.name):
            raise InvalidArgument(
                f"The state was changed in place while {self.name!r} ran beside another call, and "
                "it then called interrupt(). Run again, it might make that change twice.",
                "Return the change in a Command(update=...).",
            )

    async def run(self, state: Any, config: RunnableConfig) -> Any:
        handled: list[Exception] = []
        tool, call = _reporting_errors(self._tool, handled.append), self._with_config(config)
        try:
            if _is_sync(tool):
                output = await threads.in_thread(tool.invoke, call, config)
            else:
                output = await tool.ainvoke(call, config)
        except ValidationError as error:
            if _is_about_arguments(error):
                raise NotRun(str(error), {_RAISED: exceptions.record(error)}) from error
            raise
        for message in answers_in(output, self._call["id"]):
            if message.status == "error":
                self._fail(message, output, handled[0] if handled else None)
        return output

    def _with_config(self, config: RunnableConfig) -> Json:
        """The call, with this config in its `runtime`, which a tool may pass to a sub-agent."""
        arguments = dict(self._call["args"])
        for name, value in arguments.items():
            if name not in self._arguments and hasattr(value, "tool_call_id"):
                arguments[name] = copy(value)
                arguments[name].config = config
        return self._call | {"args": arguments}

    def _fail(self, message: ToolMessage, output: Any, error: Exception | None) -> None:
        """Raises the failure that LangChain has turned into an error message."""
        artifact = message.artifact if isinstance(message.artifact, dict) else {}
        if artifact.get("exit_code") is not None:
            return  # A shell command has run to its end, and its status is its result.
        from_mcp = error is not None and _is_mcp(self._tool)
        cause = error.__cause__ if error else None
        is_lost = artifact.get("timed_out") or isinstance(cause, TimeoutError)
        if self.is_effect and (is_lost or (from_mcp and cause and _is_lost(cause))):
            raise Uncertain(str(message.text))
        kind = Failed
        if error and _is_about_arguments(error):
            kind = NotRun
        elif from_mcp:
            kind = ServerError
        raise kind(str(message.text), values.dump(output))


class _RefusedCall(_ToolCall):
    """A call that a wrapper passed on at first, and refuses now. It gives what is on record."""

    async def run(self, state: Any, config: RunnableConfig) -> Any:
        raise Failed("This call was given up before it had ended, as it is no longer allowed.")


def _reporting_errors(tool: BaseTool, tell: Callable[[Exception], object]) -> BaseTool:
    """A copy of a tool that passes `tell` each error which it handles by itself."""

    def handle(handler: Any, flag: Any, error: Exception) -> Any:
        if is_invalid_resume(error):
            raise error
        tell(error)
        return handler(error, flag=flag)

    twin = copy(tool)
    if flag := tool.handle_tool_error:
        twin.handle_tool_error = partial(handle, _handle_tool_error, flag)
    if other := tool.handle_validation_error:
        twin.handle_validation_error = partial(handle, _handle_validation_error, other)
    return twin


def _is_about_arguments(error: Exception) -> bool:
    """Whether the error arose before the tool's body, which may raise the same kind."""
    names = [frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)]
    # The frames above the tool's own are those of its thread, which may have a `_run` too.
    start = next((at for at, name in enumerate(names) if name in ("invoke", "ainvoke")), 0)
    return "_parse_input" in names and not {"_run", "_arun"} & set(names[start:])


def _is_json(value: object) -> bool:
    return isinstance(value, str | int | float | list | dict | None)


def _is_sync(tool: BaseTool) -> bool:
    if isinstance(tool, StructuredTool | Tool):
        return tool.coroutine is None
    return type(tool)._arun is BaseTool._arun and type(tool).ainvoke is BaseTool.ainvoke


def _is_mcp(tool: BaseTool) -> bool:
    module = getattr(getattr(tool, "coroutine", None), "__module__", None) or ""
    return module.startswith(("langchain.mcp", "langchain_mcp"))


def _is_lost(cause: BaseException) -> bool:
    """Whether an MCP call got no answer. A JSON-RPC error is one, unless the client made it up."""
    status = getattr(getattr(cause, "response", None), "status_code", None)
    return status not in (401, 403) and getattr(cause, "code", None) in (None, *MCP_UNANSWERED)


def hints_of(tool: BaseTool) -> Hints:
    """An MCP tool's annotations, from where `langchain.mcp` or an older adapter puts them."""
    metadata = tool.metadata or {}
    given = metadata.get("mcp", {}).get("tool", {}).get("annotations") or metadata
    return Hints(
        (given.get("read_only_hint") or given.get("readOnlyHint")) is True,
        (given.get("idempotent_hint") or given.get("idempotentHint")) is True,
    )


class _InstalledTool(BaseTool):
    """A command of an extension, or a front end's tool. The turn records its calls."""

    command: Json

    @classmethod
    def of(cls, tool: Json) -> _InstalledTool:
        name, description = tool["name"], tool["description"]
        made = cls(name=name, description=description, args_schema=tool["parameters"], command=tool)
        made.metadata = {"output_schema": tool["output"]} if "output" in tool else None
        return made

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> ToolMessage:
        scope, id = here(), input["id"]
        if (path := scope.at(["installed", id]).path) not in scope.finished:
            content = await current_conversation().installed_tool(self.command, id, input["args"])
            scope.finished[path] = blocks_of(content)
        return ToolMessage(scope.finished[path], tool_call_id=id, name=self.name)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        raise InvalidArgument(f"{self.name!r} is for a ToolNode to call.", "Use turn.tool here.")
