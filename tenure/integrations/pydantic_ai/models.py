"""Records model requests, and the other operations that pydantic-ai hands to an engine."""

from __future__ import annotations

import re
from collections.abc import AsyncIterable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import pydantic_ai as ai
from pydantic_ai import durable_exec as engine
from pydantic_ai import exceptions as errors
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse

from tenure.integrations import outages, tokens
from tenure.integrations.conversation import recording
from tenure.integrations.models import Work
from tenure.integrations.pydantic_ai import renames, usage
from tenure.kernel.events import Amounts, Json

_OUTAGES = (
    errors.ModelConnectionError,
    errors.ModelRateLimitError,
    errors.ModelRequestTimeout,
    errors.ModelServerError,
    errors.ModelUnavailableError,
)
_HARMLESS = frozenset(
    {
        *("advisor", "file_search", "tool_search", "web_fetch", "web_search", "x_search"),
        *("code_execution", "image_generation"),  # They change only the provider's sandbox.
        *("computer", "memory"),  # The agent's own tools carry these out.
    }
)
"""The kinds of native tool that cannot change the world inside a model call."""

_ADDRESS = re.compile(r"\.?#(\d+)$")

_lent: WeakValueDictionary[int, Model[Any]] = WeakValueDictionary()


class _Backend(engine.JournalCallableOperationBackend[Any]):
    """Runs each of pydantic-ai's durable operations as a recorded call."""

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
        # Messages hold times and ids that each replay makes anew, so they are no part of a key.
        ctx = next((each for each in cache_key if isinstance(each, ai.RunContext)), None)
        own: list[Json] = [_ADDRESS.sub("", name), ctx and ctx.run_step, ctx and ctx.tool_call_id]
        key = renames.as_recorded(conversation, own)
        name = key[0]
        is_outage = partial(_is_outage, ctx)
        if isinstance(operation_id, engine.ModelCompactMessagesId):
            return await conversation.model(body, is_outage, _measure, key=key, name=name[-256:])
        if not isinstance(operation_id, engine.ModelRequestId):
            return await conversation.call(name[-256:], body, key=key)
        request = next(each for each in cache_key if isinstance(each, ModelRequestParameters))
        hosted = [tool.unique_id for tool in request.native_tools if tool.kind not in _HARMLESS]
        answer = await conversation.model(body, is_outage, _measure, key=key, hosted=hosted)
        if ctx and conversation.is_cut:
            await usage.add_summaries(ctx.usage)
        # What a stream has recorded may hold more than the response.
        return answer if operation_id.streaming else answer.get("response", answer)


def lend(model: Model[Any], name: str | None) -> str:
    """An id for an instance that was not registered. Only its `name` goes on record."""
    _lent[id(model)] = model
    return f"{name or ''}#{id(model)}"


def lent(model_id: str | None) -> Model[Any] | None:
    address = _ADDRESS.search(model_id or "")
    return _lent.get(int(address[1])) if address else None


def is_lent(model: Model[Any]) -> bool:
    return id(model) in _lent


async def emit(ctx: ai.RunContext[Any], events: AsyncIterable[ai.AgentStreamEvent]) -> None:
    conversation = recording()
    async for event in events:
        outages.alive()
        match event:
            case (
                ai.PartStartEvent(part=ai.TextPart(content=text))
                | ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text))
            ) if conversation:
                conversation.say(text)
            case (
                ai.PartStartEvent(part=ai.ThinkingPart(content=text))
                | ai.PartDeltaEvent(delta=ai.ThinkingPartDelta(content_delta=str(text)))
            ) if conversation:
                conversation.reason(text)


def check_finished(streamed: StreamedResponse, response: ai.ModelResponse) -> None:
    """Raises if a provider's stream broke off. A model with no provider is not checked."""
    has_reason = bool(
        response.finish_reason or "finish_reason" in (response.provider_details or {})
    )
    # OpenAI's chat model makes up "stop" for a stream that had none.
    has_reason = getattr(streamed, "_has_finish_reason", has_reason)
    is_exempt = not streamed.provider_url or response.state == "suspended"
    if response.finish_reason == "error":
        why = "The stream ended with an error."
    elif not (has_reason or is_exempt or response.finish_reason == "content_filter"):
        why = "The stream ended with no finish reason."
    else:
        return
    raise errors.ModelConnectionError(model_name=streamed.model_name, message=why, phase="read")


def _measure(answer: Json) -> tuple[bool, Amounts]:
    response = answer.get("response", answer)
    spoke = any(part["part_kind"] == "text" and part["content"] for part in response["parts"])
    input, output = response["usage"]["input_tokens"], response["usage"]["output_tokens"]
    return spoke, tokens.used(response.get("model_name"), input, output, input + output)


def _is_outage(ctx: ai.RunContext[Any] | None, error: BaseException) -> bool:
    """Whether to retry and then pause. An agent with a fallback model handles that itself."""
    if ctx and any(isinstance(each, ModelFallback) for each in ctx.capabilities.values()):
        return False
    if isinstance(error, errors.FallbackExceptionGroup):
        return all(_is_outage(ctx, each) for each in error.exceptions)
    return isinstance(error, _OUTAGES) or outages.is_outage(error)
