"""`TenureDurability`: the hooks by which a run is recorded."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import pydantic_ai as ai
from pydantic_ai import durable_exec as engine
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import OutputContext, ReinjectSystemPrompt
from pydantic_ai.models import Model
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_core import to_jsonable_python

from tenure.integrations.conversation import current_conversation, current_turn, recording
from tenure.integrations.pydantic_ai import messages, models
from tenure.integrations.pydantic_ai.calls import _Call
from tenure.integrations.pydantic_ai.models import emit
from tenure.integrations.pydantic_ai.toolsets import _RecordTools


class TenureDurability(engine.BaseDurabilityCapability[ai.tools.AgentDepsT]):
    """The capability that `durable` adds to each run. Outside a turn it does nothing."""

    engine_spec = engine.DurabilityEngineSpec(
        engine_name="Tenure",
        durable_unit_noun="call",
        durable_container_noun="turn",
        codec=engine.JSON_CODEC,
        wrapped_toolset_kinds=frozenset(),  # `_RecordTools` sees to every kind, with an id or none.
    )

    def __init__(self, *, name: str | None = None, stream: bool = True, models: Any = None) -> None:
        super().__init__(name=name, models=models, event_stream_handler=emit if stream else None)

    @property
    def in_durable_context(self) -> bool:
        return recording() is not None

    def get_durable_operation_backend(self) -> engine.DurableOperationBackend[Any]:
        config = engine.RoleBasedOperationConfig[Any](model={}, event={}, capability={}, tool={})
        return models._Backend(
            agent_name=self.name, default_model_id=self.default_model_id, config=config
        )

    def _companion_capabilities(self) -> list[Any]:
        return [_RecordTools(), *super()._companion_capabilities()]

    def _register_toolsets(self, agent: AbstractAgent[Any, Any]) -> None:
        """Does nothing. Calls are known by their own ids, so a toolset needs none."""

    def _has_unbound_operations(self, capability: Any) -> bool:
        """Saves a search through the classes that `durable` adds to every run, which have none."""
        is_ours = type(capability) in (TenureDurability, _RecordTools, ReinjectSystemPrompt)
        return not is_ours and super()._has_unbound_operations(capability)

    # ---- What a replay must find the same ----

    async def durable_sleep(self, seconds: float) -> None:
        await current_turn().sleep(max(seconds, 0))

    def get_default_run_id(self) -> str | None:
        return str(current_turn().uuid()) if recording() else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return engine.conversation_id_from_run_id(run_id) if recording() else None

    def get_run_clock(self) -> Callable[[], datetime] | None:
        return current_turn().now if recording() else None

    async def wrap_run(self, ctx: ai.RunContext[Any], *, handler: Any) -> ai.AgentRunResult[Any]:
        """Enforces a run's deadline by a durable sleep, which survives a parked turn."""
        conversation = recording()
        if conversation is None or conversation.is_nested or ctx.deadline is None:
            return await super().wrap_run(ctx, handler=handler)
        expiring = asyncio.create_task(_expire(ctx, ctx.deadline))
        try:
            return await super().wrap_run(ctx, handler=handler)
        finally:
            expiring.cancel()

    # ---- The conversation ----

    async def before_node_run(self, ctx: ai.RunContext[Any], *, node: Any) -> Any:
        if conversation := recording():
            if isinstance(node, ai.CallToolsNode):
                await messages.note(conversation, ctx.messages)
            elif isinstance(node, ai.ModelRequestNode):
                content = await conversation.steering_content(ctx.run_step)
                parts = [ai.UserPromptPart(messages.prompt_of(content))] if content else []
                node.request.parts = [*node.request.parts, *parts]
        return await super().before_node_run(ctx, node=node)

    async def before_model_request(self, ctx: ai.RunContext[Any], request_context: Any) -> Any:
        if conversation := recording():
            await messages.note(conversation, ctx.messages)
        return await super().before_model_request(ctx, request_context)

    async def wrap_output_process(
        self, ctx: ai.RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        """Records an output function as a tool call, whatever the mode of output."""
        conversation, call = recording(), output_context.tool_call
        is_final = output_context.has_function and not ctx.partial_output
        if not (conversation and is_final) or conversation.is_format_1:
            return await handler(output)
        id = call.tool_call_id if call else f"output-{ctx.run_step}"
        arguments = call.args_as_dict() if call else to_jsonable_python(output, fallback=repr)

        async def body(guarded: ai.RunContext[Any]) -> Any:
            try:
                return await handler(output)
            except ai.exceptions.ToolRetryError as retry:
                raise ai.ModelRetry(str(retry.tool_retry.content)) from retry

        recorded = _Call(conversation, ctx, body)
        return await recorded.as_tool(output_context.function_name or "output", id, arguments)

    # ---- Model requests ----

    async def wrap_model_request(
        self, ctx: ai.RunContext[Any], *, request_context: Any, handler: Any
    ) -> ai.ModelResponse:
        """Blocks downloads by hooks such as `FileUnderstanding`. A stream opens outside this."""
        with messages.without_downloads([*ctx.messages, *request_context.messages]):
            return await super().wrap_model_request(
                ctx, request_context=request_context, handler=handler
            )

    async def _model_request_operation(self, params: Any) -> ai.ModelResponse:
        with messages.without_downloads(params.messages):
            return await super()._model_request_operation(_fitted(params))

    async def _model_request_stream_operation(self, params: Any) -> Any:
        with messages.without_downloads(params.messages):
            return await super()._model_request_stream_operation(_fitted(params))

    def _model_stream_event_handler(self) -> Any:
        return emit

    def _completed_stream_result(
        self, params: Any, model: Any, streamed: Any, response: ai.ModelResponse, start: Any
    ) -> Any:
        models.check_finished(streamed, response)
        return super()._completed_stream_result(params, model, streamed, response, start)

    # ---- Model instances. A request runs in this process, so none needs to be registered. ----

    def _bind_models(self, agent: AbstractAgent[Any, Any]) -> None:
        if agent.model is not None:
            super()._bind_models(agent)

    def _find_model_id(self, model: Model[Any]) -> str | None:
        inner = model
        while not (found := super()._registered_model_id(inner))[0]:
            if not isinstance(inner, WrapperModel):
                return models.lend(model, model.model_id)
            inner = inner.wrapped
        return found[1] if inner is model else models.lend(model, found[1])

    def _registered_model_id(self, model: Model[Any]) -> tuple[bool, str | None]:
        """Counts a lent model as registered, or pydantic-ai would close it after a request."""
        is_registered, id = super()._registered_model_id(model)
        return is_registered or models.is_lent(model), id

    def _find_registered_model_id_for_hook(self, model: Model[Any]) -> str | None:
        return self._find_model_id(model)

    async def _resolve_model_for_request(
        self, model_id: str | None, run_context: ai.RunContext[Any]
    ) -> Model[Any]:
        return models.lent(model_id) or await super()._resolve_model_for_request(
            model_id, run_context
        )


def with_durability(
    agent: AbstractAgent[Any, Any], given: Sequence[Any], *, stream: bool, name: str | None = None
) -> list[Any]:
    """The capabilities for a run of `agent`, which may have a `TenureDurability` already."""
    if TenureDurability.from_agent(agent) or any(isinstance(c, TenureDurability) for c in given):
        return list(given)
    return [TenureDurability(name=name or agent.name or "agent", stream=stream), *given]


async def _expire(ctx: ai.RunContext[Any], deadline: datetime) -> None:
    turn = current_turn()
    await turn.sleep(max((deadline - turn.now()).total_seconds(), 0))
    assert ctx._cancellation
    ctx._cancellation.expire()


def _fitted(params: Any) -> Any:
    return replace(params, messages=messages.fit(current_conversation(), params.messages))
