"""Models whose calls are recorded."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, nullcontext
from itertools import count
from typing import Any

import agents as sdk
from agents.usage import (
    _extract_raw_usage_snapshot,
    _response_usage_to_usage,
    deserialize_usage,
    serialize_usage,
)
from openai._models import construct_type
from openai.types import responses

from tenure.integrations import outages, tokens
from tenure.integrations.conversation import current_conversation
from tenure.integrations.models import hosted_among
from tenure.integrations.openai_agents import completions, decisions
from tenure.integrations.openai_agents.items import DIALECT, text_of
from tenure.integrations.openai_agents.run import current
from tenure.kernel.events import Amounts, Json

_OUTPUT = responses.Response.model_fields["output"].annotation
_OPTIONAL = ("request_id", "raw_usage", "checkpoint_reason", "end_turn")
_REASONING = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_PASSING_ERRORS = (None, "server_error", "rate_limit_exceeded", "server_is_overloaded", "slow_down")


def recorded(model: str | sdk.Model | None) -> Any:
    return (
        _Model(model) if isinstance(model, sdk.Model) and not isinstance(model, _Model) else model
    )


class _Provider(sdk.ModelProvider):
    """Wraps a provider, so that its models are recorded."""

    def __init__(self, provider: sdk.ModelProvider) -> None:
        self._provider = provider

    def get_model(self, model_name: str | None) -> Any:
        return recorded(self._provider.get_model(model_name))


class _Model(sdk.Model):
    """Wraps a model, so that each of its responses is recorded."""

    def __init__(self, model: sdk.Model) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)

    def get_default_model_settings(self) -> sdk.ModelSettings | None:
        return self._model.get_default_model_settings()

    def get_retry_advice(self, request: Any) -> Any:
        return self._model.get_retry_advice(request)

    def _get_request_settings(self, *args: Any, **how: Any) -> sdk.ModelSettings:
        return self._model._get_request_settings(*args, **how)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self._model._cleanup_on_run_end(owner)

    async def get_response(self, *args: Any, **request: Any) -> sdk.ModelResponse:
        return await self._answer(current.get().stream, *args, **request)

    async def stream_response(self, *args: Any, **request: Any) -> AsyncIterator[Any]:
        """Streams a sub-agent's answer, once all of it is on record."""
        for event in _events(await self._answer(True, *args, **request)):
            yield event

    async def _answer(
        self,
        stream: bool,
        system_instructions: str | None,
        input: list[Json],
        model_settings: sdk.ModelSettings,
        tools: list[sdk.Tool],
        *args: Any,
        **how: Any,
    ) -> sdk.ModelResponse:
        run, conversation = current.get(), current_conversation()
        items = await _steered(input)
        past = conversation.past  # Two notes need then not compare it again.
        noted = past + items[len(past) :] if conversation.seals.is_start_of(items, past) else items
        await conversation.note(lambda: noted)

        async def ask() -> Json:
            fitted = conversation.fit(items)
            request: Any = system_instructions, fitted, model_settings, tools, *args
            if stream:
                with completions.checked():
                    events = self._model.stream_response(*request, **how)
                    answer = await _listen(events, bool(model_settings.preserve_raw_usage))
            else:
                answer = _packed(await self._model.get_response(*request, **how))
            name = getattr(self._model, "model", None)
            return answer | {"model": name} if isinstance(name, str) else answer

        # A sub-agent that a hook runs is inside no call, and must not get the turn's own answers.
        key = None if run.top else ["sub-agent"]
        hosted = list(acting(tools))
        answer = await conversation.model(ask, outages.is_outage, _measure, key=key, hosted=hosted)
        run.answer, response = answer["output"], _unpacked(answer)
        if answer.get("held"):
            run.held.append(text_of(run.answer))
        if not run.holds_text:
            run.release_text()
        await conversation.note(lambda: noted + _passed(response.to_input_items()))
        return response


def _passed(answer: list[Any]) -> list[Any]:
    """The answer, less its closing text while the guardrails have yet to pass that."""
    while current.get().holds_text and answer and answer[-1]["type"] in ("message", "reasoning"):
        answer = answer[:-1]
    return answer


async def _steered(items: list[Json]) -> list[Json]:
    run = current.get()
    if not run.holds_text:
        run.release_text()
    run.requests += 1
    if content := await current_conversation().steering_content(run.requests):
        message = DIALECT.user(content, "")
        await decisions.check_steering([*run.steered(items), message])
        run.steering.append((run.steered(items)[-1], message))
    return run.steered(items)


def acting(tools: list[sdk.Tool]) -> Iterator[str]:
    """The names of the hosted tools that can change the world."""
    return hosted_among(map(_api_form, tools))


def _api_form(tool: sdk.Tool) -> object:
    if isinstance(tool, sdk.ShellTool) and not tool.executor:
        return {"type": "shell"}
    return getattr(tool, "tool_config", None)


async def _listen(events: Any, keeps_raw: bool) -> Json:
    """Streams a model's text to listeners, and gives its whole answer as JSON."""
    run, conversation = current.get(), current_conversation()
    ending, items, unsaid = None, [], ""
    async with aclosing(events) if hasattr(events, "aclose") else nullcontext():
        async for event in events:
            outages.alive()
            if event.type == "response.output_text.delta":
                unsaid += event.delta
                if not run.holds_text:
                    conversation.say(unsaid)
                    unsaid = ""
            elif event.type in _REASONING and not run.holds_text:
                conversation.reason(event.delta)
            elif event.type == "response.output_item.done":
                items.append(event.item)
            elif event.type in ("response.completed", "response.incomplete"):
                ending = event
            elif event.type in ("response.failed", "response.error", "error"):
                raise _failure(event)
    if ending is None:
        raise outages.BrokenStream("The model's stream ended before its answer was complete.")
    return _packed(_response(ending, items, keeps_raw)) | ({"held": True} if unsaid else {})


def _failure(event: Any) -> Exception:
    error = event.response.error if event.type == "response.failed" else event
    code = getattr(error, "code", None)
    message = f"The model's stream failed ({code}): {getattr(error, 'message', event.type)}"
    return (outages.BrokenStream if code in _PASSING_ERRORS else sdk.ModelBehaviorError)(message)


def _response(ending: Any, items: list[Any], keeps_raw: bool) -> sdk.ModelResponse:
    whole, control = ending.response, getattr(ending, "_agents_control", None)
    checkpoint = control and control.checkpoint_reason
    if (control and control.rejected) or (ending.type == "response.incomplete" and not checkpoint):
        raise sdk.ModelBehaviorError(f"The answer is incomplete: {whole.incomplete_details}.")
    return sdk.ModelResponse._from_provider_output(
        output=whole.output or items,
        usage=_response_usage_to_usage(whole.usage) if whole.usage else sdk.Usage(requests=1),
        response_id=whole.id,
        request_id=getattr(whole, "_request_id", None),
        raw_usage=_extract_raw_usage_snapshot(whole) if keeps_raw else None,
        checkpoint_reason=checkpoint,
        end_turn=control and control.end_turn,
    )


def _packed(response: sdk.ModelResponse) -> Json:
    return {
        "output": [item.to_dict(mode="json") for item in response._ordered_output()],
        "usage": serialize_usage(response.usage),
        "id": response.response_id,
    } | {name: value for name in _OPTIONAL if (value := getattr(response, name)) is not None}


def _unpacked(answer: Json) -> sdk.ModelResponse:
    output: Any = construct_type(value=answer["output"], type_=_OUTPUT)
    return sdk.ModelResponse._from_provider_output(
        output=output,
        usage=deserialize_usage(answer["usage"]),
        response_id=answer["id"],
        **{name: answer.get(name) for name in _OPTIONAL},
    )


def _measure(answer: Json) -> tuple[bool, Amounts]:
    spoke = not answer.get("held") and any(item["type"] == "message" for item in answer["output"])
    counts = (answer["usage"][f"{kind}_tokens"] for kind in ("input", "output", "total"))
    return spoke, tokens.used(answer.get("model"), *counts)


def _events(response: sdk.ModelResponse) -> Iterator[Any]:
    """A stream that gives each text as one delta."""
    numbers = count()

    def event(kind: Any, type: str, **fields: Any) -> Any:
        return kind.model_construct(type=type, sequence_number=next(numbers), **fields)

    whole = responses.Response.construct(id=response.response_id, output=[], status="in_progress")
    yield event(responses.ResponseCreatedEvent, "response.created", response=whole)
    for at, item in enumerate(response.output):
        place: Any = {"output_index": at, "item": item}
        yield event(responses.ResponseOutputItemAddedEvent, "response.output_item.added", **place)
        for index, part in enumerate(item.content if item.type == "message" else ()):
            if part.type == "output_text":
                place = {"output_index": at, "item_id": item.id, "content_index": index}
                kind = responses.ResponseTextDeltaEvent, "response.output_text.delta"
                yield event(*kind, delta=part.text, logprobs=[], **place)
        place = {"output_index": at, "item": item}
        yield event(responses.ResponseOutputItemDoneEvent, "response.output_item.done", **place)
    counts = {name: getattr(response.usage, name) for name in responses.ResponseUsage.model_fields}
    usage = responses.ResponseUsage.model_construct(**counts)
    whole = whole.model_copy(
        update={"output": response.output, "usage": usage, "status": "completed"}
    )
    yield sdk.Model.with_turn_decision(
        event(responses.ResponseCompletedEvent, "response.completed", response=whole),
        end_turn=response.end_turn,
        checkpoint_reason=response.checkpoint_reason,
    )
