"""Runs a pydantic-ai agent in Tenure's sessions, as one of its durable-execution engines."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import takewhile
from typing import Any

from tenure.integrations import current_turn, needs_extra
from tenure.integrations.conversation import (
    Conversation,
    Options,
    Work,
    is_outage_status,
    recording,
    refusal,
)
from tenure.kernel.errors import NotDone
from tenure.kernel.events import Json
from tenure.turn.turn import Turn

with needs_extra("pydantic-ai"):
    import pydantic_ai as ai
    from pydantic_ai import durable_exec as engine
    from pydantic_ai import exceptions as errors
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.capabilities import ModelFallback, ReinjectSystemPrompt
    from pydantic_ai.durable_exec import _toolset as results

_PACKED = "$pydantic-ai"
_OUTAGES = (
    errors.ModelConnectionError,
    errors.ModelRateLimitError,
    errors.ModelRequestTimeout,
    errors.ModelServerError,
    errors.ModelUnavailableError,
)

_tool_call: ContextVar[tuple[ai.ToolCallPart, ai.ToolDefinition]] = ContextVar("tenure_tool_call")


def durable(
    agent: AbstractAgent[Any, Any],
    *,
    deps: Callable[[Turn], object] | None = None,
    read_only: Collection[str] = (),
    idempotent: Collection[str] = (),
    retries: int = 5,
    last_turns: int | None = None,
    stream: bool = True,
    installed_tools: bool = False,
    **run_options: Any,
) -> Callable[[Turn], Awaitable[Any]]:
    """A Tenure agent that runs `agent`. `run_options` go to `agent.run`."""
    options = Options(read_only, idempotent, retries, last_turns)
    toolsets = run_options.pop("toolsets", ())
    # The system prompt lives in the first message, which may be out of the history by now.
    capabilities = [*run_options.pop("capabilities", ()), ReinjectSystemPrompt()]
    if TenureDurability.from_agent(agent) is None:
        capabilities.append(TenureDurability(name=agent.name or "agent", stream=stream))

    async def run(turn: Turn) -> Any:
        conversation = await Conversation.open(turn, options, _Messages())
        history = _load(conversation.past)
        installed = [await _installed(conversation)] if installed_tools else []
        with conversation.entered():
            result = await agent.run(
                turn.text,
                message_history=history,
                deps=deps and deps(turn),
                toolsets=[*toolsets, *installed],
                capabilities=capabilities,
                **run_options,
            )
        await conversation.note(partial(_dump, result.all_messages()))
        return result.output

    return run


class TenureDurability(engine.BaseDurabilityCapability[ai.tools.AgentDepsT]):
    """The capability that `durable` adds to each run. Outside a turn it does nothing."""

    engine_spec = engine.DurabilityEngineSpec(
        engine_name="Tenure",
        durable_unit_noun="call",
        durable_container_noun="turn",
        codec=engine.JSON_CODEC,
    )

    def __init__(self, *, name: str | None = None, stream: bool = True, models: Any = None) -> None:
        super().__init__(name=name, models=models, event_stream_handler=_emit if stream else None)

    @property
    def in_durable_context(self) -> bool:
        return recording() is not None

    def get_durable_operation_backend(self) -> engine.DurableOperationBackend[Any]:
        config = engine.RoleBasedOperationConfig[Any](model={}, event={}, capability={}, tool={})
        return _Backend(agent_name=self.name, default_model_id=self.default_model_id, config=config)

    async def durable_sleep(self, seconds: float) -> None:
        await current_turn().sleep(max(seconds, 0))

    async def before_node_run(self, ctx: ai.RunContext[Any], *, node: Any) -> Any:
        if conversation := recording():
            if isinstance(node, ai.CallToolsNode):
                await conversation.note(partial(_dump, ctx.messages))
            elif isinstance(node, ai.ModelRequestNode) and (text := await conversation.steering()):
                node.request.parts = [*node.request.parts, ai.UserPromptPart(text)]
        return await super().before_node_run(ctx, node=node)

    async def before_model_request(self, ctx: ai.RunContext[Any], request_context: Any) -> Any:
        if conversation := recording():
            await conversation.note(partial(_dump, ctx.messages))
        return await super().before_model_request(ctx, request_context)

    async def wrap_tool_execute(
        self, ctx: ai.RunContext[Any], *, call: Any, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        token = _tool_call.set((call, tool_def))
        try:
            return await super().wrap_tool_execute(
                ctx, call=call, tool_def=tool_def, args=args, handler=handler
            )
        finally:
            _tool_call.reset(token)

    async def handle_deferred_tool_calls(
        self, ctx: ai.RunContext[Any], *, requests: ai.DeferredToolRequests
    ) -> ai.DeferredToolResults | None:
        if recording() is None or not requests.approvals:
            return None
        answers = await asyncio.gather(*map(_approve, requests.approvals))
        return requests.build_results(approvals=dict(answers))

    def get_wrapper_toolset(self, toolset: ai.AbstractToolset[Any]) -> ai.AbstractToolset[Any]:
        return (super().get_wrapper_toolset(toolset) or toolset).visit_and_replace(_recorded)

    def _wrap_and_register_leaf(self, ts: ai.AbstractToolset[Any]) -> ai.AbstractToolset[Any]:
        """Calls are known by their own ids, so a toolset has no need of one."""
        return super()._wrap_and_register_leaf(ts) if ts._explicit_id else ts


class _Backend(engine.JournalCallableOperationBackend[Any]):
    async def execute(
        self,
        *,
        operation_id: engine.DurableOperationId,
        name: str,
        body: Work,
        cache_key: tuple[object, ...],
        config: Any,
    ) -> object:
        conversation = recording()
        # The event handler only emits text, which has no need of a record.
        if conversation is None or isinstance(operation_id, engine.EventStreamHandlerId):
            return await body()
        if isinstance(operation_id, engine.ToolsetCallToolId):
            return await _call_tool(conversation, body)
        # Messages hold times and ids that each replay makes anew, so they are no part of a key.
        ctx = next((each for each in cache_key if isinstance(each, ai.RunContext)), None)
        key: list[Json] = [name, ctx and ctx.run_step, ctx and ctx.tool_call_id]
        if isinstance(operation_id, engine.ModelRequestId):
            is_outage = partial(_is_outage, ctx)
            return await conversation.model(body, is_outage, _measure, key=key)
        return await conversation.turn.step(name[-256:], body, key=key)


def _recorded(toolset: ai.AbstractToolset[Any]) -> ai.AbstractToolset[Any]:
    is_seen_to = isinstance(toolset, results.DurableToolsetBase) or not toolset._executes_tools
    return toolset if is_seen_to else _UnregisteredToolset(toolset)


class _UnregisteredToolset(ai.WrapperToolset[Any]):
    """One with no id, of the user's own class or given to the run. Else replays would run it."""

    async def call_tool(self, name: str, tool_args: Any, ctx: Any, tool: Any) -> Any:
        call = partial(self.wrapped.call_tool, name, tool_args, ctx, tool)
        if (conversation := recording()) is None or tool.tool_def.durable is False:
            return await call()

        async def body() -> Json:
            result = await results.wrap_tool_call_result(call())
            return engine.JSON_CODEC.dump(engine.CallToolResult, result)

        recorded = await _call_tool(conversation, body)
        return results.unwrap_tool_call_result(
            engine.JSON_CODEC.load(engine.CallToolResult, recorded)
        )


class _ToolFailed(Exception):
    """pydantic-ai hands over a tool's failure as a value. Tenure must not take it for success."""

    def __init__(self, result: Json) -> None:
        super().__init__(result.get("message", result["kind"]))
        self.result = result


class _ToolDeferred(_ToolFailed, NotDone):
    pass


_FAILURES = {
    "approval_required": _ToolDeferred,
    "call_deferred": _ToolDeferred,
    "model_retry": _ToolFailed,
    "run_cancelled": _ToolFailed,
    "tool_failed": _ToolFailed,
    "validation_error": _ToolFailed,
}


async def _call_tool(conversation: Conversation, body: Work) -> Json:
    """A plain result is recorded as it is, so that a person can give one with `resolve`."""
    call, tool = _tool_call.get()
    marks = tool.annotations or ai.tools.ToolAnnotations()

    async def run() -> Json:
        result = await body()
        if failure := _FAILURES.get(result["kind"]):
            raise failure(result)
        plain = result == _unpacked(value := result.get("result"))
        return value if plain else {_PACKED: result}

    try:
        value = await conversation.tool(
            call.tool_name,
            call.tool_call_id,
            call.args_as_dict(),
            run,
            read_only=bool(marks.read_only),
            idempotent=bool(marks.idempotent),
        )
    except _ToolFailed as failure:
        return failure.result
    return _unpacked(value)


def _unpacked(value: Json) -> Json:
    if isinstance(value, dict) and _PACKED in value:
        return value[_PACKED]
    return {"result": value, "kind": "tool_return"}


async def _installed(conversation: Conversation) -> ai.AbstractToolset[Any]:
    def offered(tool: Json) -> ai.Tool[Any]:
        async def call(ctx: ai.RunContext[Any], /, **arguments: Json) -> str:
            return await conversation.installed_tool(tool, str(ctx.tool_call_id), arguments)

        about = tool["name"], tool["description"], tool["parameters"]
        made = ai.Tool[Any].from_schema(call, *about, takes_ctx=True)
        made.durable = False
        return made

    return ai.FunctionToolset(list(map(offered, await conversation.installed_tools())))


async def _approve(call: ai.ToolCallPart) -> tuple[str, ai.ToolApproved | ai.ToolDenied]:
    asked = await current_turn().approve(call.tool_name, preview=call.args_as_dict(), editable=True)
    if asked:
        return call.tool_call_id, ai.ToolApproved(override_args=asked.arguments)
    return call.tool_call_id, ai.ToolDenied(refusal(asked))


async def _emit(ctx: ai.RunContext[Any], events: AsyncIterable[ai.AgentStreamEvent]) -> None:
    conversation = recording()
    async for event in events:
        match event:
            case (
                ai.PartStartEvent(part=ai.TextPart(content=text))
                | ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text))
            ) if conversation:
                conversation.say(text)


def _measure(answer: Json) -> tuple[bool, int]:
    response = answer.get("response", answer)
    spoke = any(part["part_kind"] == "text" and part["content"] for part in response["parts"])
    return spoke, response["usage"]["input_tokens"] + response["usage"]["output_tokens"]


def _is_outage(ctx: ai.RunContext[Any] | None, error: BaseException) -> bool:
    """An agent that names a fallback has said what is to happen instead of a pause."""
    if ctx and any(isinstance(each, ModelFallback) for each in ctx.capabilities.values()):
        return False
    if isinstance(error, errors.FallbackExceptionGroup):
        return all(_is_outage(ctx, each) for each in error.exceptions)
    return isinstance(error, _OUTAGES) or is_outage_status(getattr(error, "status_code", None))


def _dump(messages: Sequence[ai.ModelMessage]) -> list[Json]:
    """Each run brings its own instructions, so they are not kept with every request.

    The system prompt is kept apart, lest putting it back should store an old request again.
    """
    dumped: list[Json] = ai.ModelMessagesTypeAdapter.dump_python(list(messages), mode="json")
    for message in dumped:
        message.pop("instructions", None)
    parts = dumped[0]["parts"]
    if (prompt := list(takewhile(_is_system_prompt, parts))) and prompt != parts:
        dumped[0]["parts"] = parts[len(prompt) :]
        dumped.insert(0, {"kind": "request", "parts": prompt})
    return dumped


def _load(messages: list[Json]) -> list[ai.ModelMessage]:
    match messages:
        case [{"parts": prompt}, {"kind": "request"} as first, *rest] if all(
            map(_is_system_prompt, prompt)
        ):
            messages = [first | {"parts": prompt + first["parts"]}, *rest]
    return ai.ModelMessagesTypeAdapter.validate_python(messages)


def _is_system_prompt(part: Json) -> bool:
    return bool(part["part_kind"] == "system-prompt")


class _Messages:
    def user(self, text: str, id: str) -> Json:
        return _dump([ai.ModelRequest.user_text_prompt(text)])[0]

    def assistant(self, text: str, id: str) -> Json:
        answer = ai.ModelResponse([ai.TextPart(text)])
        return ai.ModelMessagesTypeAdapter.dump_python([answer], mode="json")[0]

    def texts(self, message: Json) -> Iterator[str]:
        return (part["content"] for part in message["parts"] if part["part_kind"] == "text")

    def calls(self, message: Json) -> Iterator[tuple[str, str]]:
        for part in message["parts"]:
            if part["part_kind"] == "tool-call":
                yield part["tool_call_id"], part["tool_name"]

    def results(self, message: Json) -> Iterator[str]:
        if message["kind"] == "request":
            yield from (part["tool_call_id"] for part in message["parts"] if "tool_call_id" in part)

    def result(self, id: str, tool: str, value: Json, *, ok: bool) -> Json:
        content = _unpacked(value).get("result")
        part = ai.ToolReturnPart(tool, content, id, outcome="success" if ok else "interrupted")
        return _dump([ai.ModelRequest([part])])[0]
