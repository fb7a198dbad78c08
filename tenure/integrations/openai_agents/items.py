"""The SDK's messages and tool results, as they are recorded."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import agents as sdk
from openai.types.responses import ResponseFunctionToolCall
from pydantic_core import from_json

from tenure.integrations.content import Content, words_of
from tenure.integrations.packing import pack, unpack
from tenure.integrations.transcript import NOT_STARTED, TOOL_CALL, TOOL_RESULT, UNKNOWN, is_tool
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json
from tenure.kernel.results import PastCall
from tenure.values.files import File

UNCHECKED = "This call was done. Its result is left out, as the turn ended before it was checked."

_RESULT = "$openai-agents-result"
_PARTS = "$openai-agents"
"""How stored format 1 marks a result of text, images and files."""
_CALLS = ("function_call", "custom_tool_call")
_MCP_APPROVALS = frozenset({"mcp_approval_request", "mcp_approval_response"})
_AUDIO_FORMATS = {"mpeg": "mp3", "x-wav": "wav", "wave": "wav"}
_PLAIN_CALL = ResponseFunctionToolCall(arguments="", call_id="", name="", type="function_call")


class _Items:
    """The SDK's dialect. Where a tool's name is asked for, it gives the call's type."""

    def user(self, content: Content, id: str) -> Json:
        parts = content if isinstance(content, str) else list(map(_part, content))
        return {"role": "user", "content": parts}

    def assistant(self, text: str, id: str) -> Json:
        return {"role": "assistant", "content": text}

    def texts(self, message: Json) -> Iterator[str]:
        if message.get("role") == "assistant" and isinstance(message["content"], list):
            yield from (part.get("text", "") for part in message["content"])

    def lines(self, message: Json) -> Iterator[tuple[str, str]]:
        if "role" in message:
            yield message["role"].capitalize(), words_of(message.get("content"))
        if message.get("type") in (*_CALLS, "mcp_call"):
            yield TOOL_CALL, f"{message['name']}({message.get('arguments', message.get('input'))})"
        if "output" in message:
            yield TOOL_RESULT, words_of(message["output"])

    def calls(self, message: Json) -> Iterator[tuple[str, str]]:
        if message.get("type") in _CALLS:
            yield message["call_id"], message["type"]

    def results(self, message: Json) -> Iterator[str]:
        if message.get("type") in (f"{kind}_output" for kind in _CALLS):
            yield message["call_id"]

    def result(self, id: str, tool: str, value: Json, *, ok: bool) -> Json:
        return {"type": f"{tool}_output", "call_id": id, "output": _output(value)}

    def shown(self, call: PastCall) -> Json:
        return _output(call.value) if is_tool(call) else call.value


def _output(value: Json) -> Json:
    """What the model is given for a tool's recorded value."""
    is_ours = isinstance(value, dict) and _RESULT in value
    if is_ours and value[_RESULT].get("guarded"):
        return UNCHECKED
    if is_ours and "shown" in value[_RESULT]:
        return value[_RESULT]["shown"]
    return _shown(unpacked(value))


def _part(part: str | File) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    kind, _, format = part.media_type.partition("/")
    if kind == "image":
        return {"type": "input_image", "image_url": part.url or part.data_url, "detail": "auto"}
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    if kind == "audio":
        audio = {"data": part.base64, "format": _AUDIO_FORMATS.get(format, format)}
        return {"type": "input_audio", "input_audio": audio}
    return {"type": "input_file", "file_data": part.data_url, "filename": part.name or "file"}


def text_of(items: list[Json]) -> str:
    return "".join(text for item in items for text in DIALECT.texts(item))


def without_open_approvals(items: list[Json]) -> list[Json]:
    """Earlier turns' items, in which a hosted MCP server has nothing left to do.

    The provider refuses a request for approval that has no answer. And it acts on a granted one
    that no call follows, though the turn may have ended with that very call under way.
    """
    if _MCP_APPROVALS.isdisjoint([item.get("type") for item in items]):
        return items
    kinds = [(item.get("type"), item.get("approval_request_id")) for item in items]
    answered = {id for kind, id in kinds if kind == "mcp_approval_response"}
    last_heard = max((at for at, item in enumerate(items) if _is_the_models(item)), default=0)
    called = {id for kind, id in kinds if kind == "mcp_call"}
    settled = []
    for at, (item, (kind, id)) in enumerate(zip(items, kinds, strict=True)):
        is_grant = kind == "mcp_approval_response" and item["approve"]
        is_open = is_grant and id not in called and at > last_heard
        settled.append(_denial(id, UNKNOWN) if is_open else item)
        if kind == "mcp_approval_request" and item["id"] not in answered:
            settled.append(_denial(item["id"], NOT_STARTED))
    return settled


def _is_the_models(item: Json) -> bool:
    return "id" in item and item.get("type") != "mcp_approval_response"


def _denial(id: str, reason: str) -> Json:
    about = {"approval_request_id": id, "approve": False, "reason": reason}
    return {"type": "mcp_approval_response", **about}


def arguments_of(text: str) -> Json:
    with suppress(ValueError):
        return from_json(text, allow_inf_nan=False)
    return text


def packed(output: object, tool: sdk.FunctionTool, context: Any) -> Json:
    """A function tool's result, with its type.

    One that cannot be recorded so is kept as the model is given it, unless code reads it too.
    """
    guarded = {"guarded": True} if tool.tool_output_guardrails else {}
    if type(output) is str:
        return {_RESULT: {"shown": output} | guarded} if guarded else output
    shown = _shown(output, tool, context.tool_call)
    is_read = guarded or tool.custom_data_extractor or _may_end_the_run(tool, context.agent)
    try:
        value = pack(output, f"{tool.name!r} has run, but its result")
    except InvalidArgument:
        if is_read:
            raise
        return {_RESULT: {"shown": shown}}
    if isinstance(shown, list):
        return {_RESULT: {"value": value} | guarded}
    if not is_read and _shown(unpack(value), tool, context.tool_call) != shown:
        return {_RESULT: {"shown": shown}}
    return {_RESULT: {"value": value, "shown": shown} | guarded}


def unpacked(value: Json) -> Any:
    if isinstance(value, dict) and _RESULT in value:
        result = value[_RESULT]
        return unpack(result["value"]) if "value" in result else result["shown"]
    return value[_PARTS] if isinstance(value, dict) and _PARTS in value else value


def _may_end_the_run(tool: sdk.FunctionTool, agent: sdk.Agent[Any]) -> bool:
    behavior = agent.tool_use_behavior
    if isinstance(behavior, dict):
        return bool({tool.name, tool.qualified_name} & set(behavior["stop_at_tool_names"]))
    return behavior != "run_llm_again"


def _shown(output: object, tool: sdk.FunctionTool | None = None, call: Any = None) -> Json:
    """What the model is given: text, or a list of text, images and files."""
    with suppress(sdk.UserError):  # The SDK raises it again when it is given the result.
        return sdk.ItemHelpers.tool_call_output_item(
            call or _PLAIN_CALL,
            output,
            output_json_schema=tool.output_json_schema if tool else None,
            output_type_adapter=tool._output_type_adapter if tool else None,
        )["output"]
    return str(output)


DIALECT = _Items()
