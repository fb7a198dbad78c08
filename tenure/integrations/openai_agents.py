"""Runs an agent of the OpenAI Agents SDK in Tenure's sessions.

Each turn runs copies of the agents, whose models and tools go through the turn's record.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_core import from_json, to_jsonable_python

from tenure.integrations import needs_extra
from tenure.integrations.conversation import (
    Conversation,
    Options,
    is_outage_status,
    recording,
    refusal,
)
from tenure.kernel.errors import InvalidArgument, NotDone
from tenure.kernel.events import Json
from tenure.turn.turn import Turn

with needs_extra("openai-agents"):
    import agents as sdk
    import openai
    from agents import tool as sdk_tools
    from openai.types.responses import Response

_PACKED = "$openai-agents"
_UNRECORDABLE = (sdk.ApplyPatchTool, sdk.ComputerTool, sdk.CustomTool, sdk.LocalShellTool)


def durable(
    agent: sdk.Agent[Any],
    *,
    context: Callable[[Turn], object] | None = None,
    read_only: Collection[str] = (),
    idempotent: Collection[str] = (),
    retries: int = 5,
    last_turns: int | None = None,
    stream: bool = True,
    installed_tools: bool = False,
    run_config: sdk.RunConfig | None = None,
    **run_options: Any,
) -> Callable[[Turn], Awaitable[Any]]:
    """A Tenure agent that runs `agent`. `run_options` go to `Runner.run`."""
    options = Options(read_only, idempotent, retries, last_turns)
    if own_memory := run_options.keys() & {"session", "conversation_id", "previous_response_id"}:
        raise InvalidArgument(
            f"A durable agent takes no {own_memory.pop()!r}.",
            "Leave it out: Tenure's session keeps the conversation.",
        )

    async def run(turn: Turn) -> Any:
        conversation = await Conversation.open(turn, options, _Items())
        installed = await conversation.installed_tools() if installed_tools else []
        with conversation.entered():
            return await _Run(conversation, stream, installed).to_the_end(
                agent,
                run_config or sdk.RunConfig(),
                context=context and context(turn),
                **run_options,
            )

    return run


class _Run:
    def __init__(self, conversation: Conversation, stream: bool, installed: list[Json]) -> None:
        self.conversation, self.stream = conversation, stream
        self._installed = list(map(self._offered, installed))
        self._copies: dict[int, tuple[object, Any]] = {}
        self._steering: list[tuple[Json, Json]] = []
        """Each message that steered the run, with the item that it came after."""

    async def to_the_end(
        self, agent: sdk.Agent[Any], config: sdk.RunConfig, context: object, **options: Any
    ) -> Any:
        turn, first = self.conversation.turn, self._agent(agent)
        provider = _Provider(self, config.model_provider)
        config = replace(config, model=self._model(config.model), model_provider=provider)
        run: Any = partial(sdk.Runner.run, first, run_config=config, **options)
        result = await run([*self.conversation.past, _Items().user(turn.text, "")], context=context)
        while result.interruptions:
            state = result.to_state()
            await asyncio.gather(*(self._approve(state, item) for item in result.interruptions))
            result = await run(state)
        await self.conversation.note(lambda: self.steered(result.to_input_list(mode="normalized")))
        return result.final_output

    async def _approve(self, state: sdk.RunState[Any], item: sdk.ToolApprovalItem) -> None:
        preview = _arguments(item.arguments or "")
        decision = await self.conversation.turn.approve(item.name or "tool", preview=preview)
        if decision:
            state.approve(item)
        else:
            state.reject(item, rejection_message=refusal(decision))

    async def steer(self, items: list[Json]) -> None:
        if text := await self.conversation.steering():
            self._steering.append((self.steered(items)[-1], _Items().user(text, "")))

    def steered(self, items: list[Json]) -> list[Json]:
        """The SDK knows nothing of steering, so each list of its items is given it anew."""
        items = list(items)
        for before, message in self._steering:
            found = (at for at in range(len(items), 0, -1) if items[at - 1] == before)
            items.insert(next(found, len(items)), message)
        return items

    def _model(self, model: str | sdk.Model | None) -> str | sdk.Model | None:
        return _Model(self, model) if isinstance(model, sdk.Model) else model

    def _agent(self, agent: sdk.Agent[Any]) -> sdk.Agent[Any]:
        if id(agent) not in self._copies:
            twin: Any = copy(agent)
            self._copies[id(agent)] = agent, twin
            twin.model = self._model(agent.model)
            twin.handoffs = list(map(self._handoff, agent.handoffs))
            twin.get_all_tools = partial(self._tools, agent)
        found: sdk.Agent[Any] = self._copies[id(agent)][1]
        return found

    def _handoff(self, handoff: sdk.Agent[Any] | sdk.Handoff[Any, Any]) -> Any:
        if isinstance(handoff, sdk.Agent):
            return self._agent(handoff)

        async def hand_over(context: Any, arguments: str) -> sdk.Agent[Any]:
            return self._agent(await handoff.on_invoke_handoff(context, arguments))

        return replace(handoff, on_invoke_handoff=hand_over)

    async def _tools(self, agent: sdk.Agent[Any], context: Any) -> list[sdk.Tool]:
        return [*map(self._tool, await agent.get_all_tools(context)), *self._installed]

    def _offered(self, tool: Json) -> sdk.FunctionTool:
        async def call(context: Any, arguments: str) -> str:
            id = context.tool_call_id
            return await self.conversation.installed_tool(tool, id, _arguments(arguments))

        about = tool["name"], tool["description"], tool["parameters"]
        return sdk.FunctionTool(*about, call, strict_json_schema=False)

    def _tool(self, tool: sdk.Tool) -> sdk.Tool:
        _refuse_what_cannot_be_recorded(tool)
        if not isinstance(tool, sdk.FunctionTool):
            return tool
        if id(tool) not in self._copies:
            twin = copy(tool)
            twin.on_invoke_tool, twin.timeout_seconds = partial(self._invoke, tool), None
            self._copies[id(tool)] = tool, twin
        found: sdk.Tool = self._copies[id(tool)][1]
        return found

    async def _invoke(self, tool: sdk.FunctionTool, context: Any, arguments: str) -> Any:
        # The SDK would turn an exception into text for the model before Tenure saw it.
        bare = sdk_tools.set_function_tool_failure_error_function(copy(tool), None)
        marks = tool.mcp_annotations

        async def run() -> Json:
            try:
                return _packed(await bare.on_invoke_tool(context, arguments))
            except sdk.ModelBehaviorError as bad_arguments:
                if tool._is_agent_tool:
                    raise
                raise NotDone(bad_arguments.message) from bad_arguments

        try:
            value = await self.conversation.tool(
                tool.name,
                context.tool_call_id,
                _arguments(arguments),
                run,
                read_only=bool(marks and marks.read_only_hint),
                idempotent=bool(marks and marks.idempotent_hint),
                timeout=tool.timeout_seconds,
            )
        except Exception as error:
            text = await sdk_tools.maybe_invoke_function_tool_failure_error_function(
                function_tool=tool, context=context, error=error
            )
            if text is None:
                raise
            return text
        return _unpacked(value)


class _Provider(sdk.ModelProvider):
    def __init__(self, run: _Run, provider: sdk.ModelProvider) -> None:
        self._run, self._provider = run, provider

    def get_model(self, model_name: str | None) -> sdk.Model:
        return _Model(self._run, self._provider.get_model(model_name))


class _Model(sdk.Model):
    def __init__(self, run: _Run, model: sdk.Model) -> None:
        self._run, self._model = run, model

    def get_default_model_settings(self) -> sdk.ModelSettings | None:
        return self._model.get_default_model_settings()

    def _get_request_settings(self, *args: Any, **how: Any) -> sdk.ModelSettings:
        return self._model._get_request_settings(*args, **how)

    def stream_response(self, *args: Any, **how: Any) -> AsyncIterator[Any]:
        """Only an agent that runs inside a tool asks for this."""
        return self._model.stream_response(*args, **how)

    async def get_response(
        self, system_instructions: str | None, input: Any, *args: Any, **how: Any
    ) -> sdk.ModelResponse:
        if (conversation := recording()) is None:
            return await self._model.get_response(system_instructions, input, *args, **how)
        await self._run.steer(input)
        items = self._run.steered(input)
        await conversation.note(lambda: items)
        ask = partial(self._ask, system_instructions, items, *args, **how)
        answer = await conversation.model(ask, _is_outage, _measure)
        response = sdk.ModelResponse(
            output=list(Response.construct(output=answer["output"]).output),
            usage=sdk.usage.deserialize_usage(answer["usage"]),
            response_id=answer["id"],
        )
        await conversation.note(lambda: items + response.to_input_items())
        return response

    async def _ask(self, *args: Any, **how: Any) -> Json:
        if self._run.stream:
            response = await self._listen(self._model.stream_response(*args, **how))
        else:
            response = await self._model.get_response(*args, **how)
        return {
            "output": [item.to_dict(mode="json") for item in response.output],
            "usage": sdk.usage.serialize_usage(response.usage),
            "id": response.response_id,
        }

    async def _listen(self, events: AsyncIterator[Any]) -> sdk.ModelResponse:
        whole, items, last = None, [], None
        async for last in events:
            if last.type == "response.output_text.delta":
                self._run.conversation.say(last.delta)
            elif last.type == "response.output_item.done":
                items.append(last.item)
            elif last.type == "response.completed":
                whole = last.response
        if whole is None:
            ending = getattr(last, "type", "nothing")
            raise sdk.ModelBehaviorError(f"The model's stream ended unfinished, with {ending}.")
        counts = whole.usage.to_dict() if whole.usage else {}
        usage = sdk.usage.deserialize_usage(counts | {"requests": 1})
        return sdk.ModelResponse(whole.output or items, usage, whole.id)


def _refuse_what_cannot_be_recorded(tool: sdk.Tool) -> None:
    if isinstance(tool, _UNRECORDABLE) or (isinstance(tool, sdk.ShellTool) and tool.executor):
        raise InvalidArgument(
            f"Tenure cannot record a {type(tool).__name__}, so a replay would run it again.",
            "Offer the same work as a function tool.",
        )
    inner = getattr(tool, "_agent_instance", None)
    if inner and any(getattr(each, "needs_approval", False) for each in inner.tools):
        raise InvalidArgument(
            f"Tool {tool.name!r} is an agent whose own tools need approval.",
            "Hand off to that agent instead, or run it with current_turn().child().",
        )


def _arguments(text: str) -> Json:
    with suppress(ValueError):
        return from_json(text, allow_inf_nan=False)
    return text


def _packed(output: object) -> Json:
    """A tool's output as the model would get it: text, or a list of text, images and files."""
    call = openai.types.responses.ResponseFunctionToolCall(
        arguments="", call_id="", name="", type="function_call"
    )
    shown = sdk.ItemHelpers.tool_call_output_item(call, output)["output"]
    return shown if isinstance(shown, str) else {_PACKED: to_jsonable_python(output)}


def _unpacked(value: Json) -> Json:
    return value[_PACKED] if isinstance(value, dict) and _PACKED in value else value


def _measure(answer: Json) -> tuple[bool, int]:
    spoke = any(item["type"] == "message" for item in answer["output"])
    return spoke, answer["usage"]["total_tokens"]


def _is_outage(error: Exception) -> bool:
    return isinstance(error, openai.APIConnectionError) or is_outage_status(
        getattr(error, "status_code", None)
    )


class _Items:
    def user(self, text: str, id: str) -> Json:
        return {"role": "user", "content": text}

    def assistant(self, text: str, id: str) -> Json:
        return {"role": "assistant", "content": text}

    def texts(self, message: Json) -> Iterator[str]:
        if message.get("role") == "assistant" and isinstance(message["content"], list):
            yield from (part.get("text", "") for part in message["content"])

    def calls(self, message: Json) -> Iterator[tuple[str, str]]:
        if message.get("type") == "function_call":
            yield message["call_id"], message["name"]

    def results(self, message: Json) -> Iterator[str]:
        if message.get("type") == "function_call_output":
            yield message["call_id"]

    def result(self, id: str, tool: str, value: Json, *, ok: bool) -> Json:
        return {"type": "function_call_output", "call_id": id, "output": str(_unpacked(value))}
