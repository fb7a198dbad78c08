"""What nodes and tools return, as JSON. Messages stay readable, so that notes can copy them."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Any
from uuid import uuid4

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    ToolMessage,
    message_to_dict,
    messages_from_dict,
)
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command, Send
from pydantic_core import to_json, to_jsonable_python

from tenure.kernel.events import Json

INTERRUPT, PARENT_COMMAND = "$interrupt", "$parent_command"

_KIND = "$langgraph"
_RESERVED = {_KIND, INTERRUPT, PARENT_COMMAND}
_checkpointers_own = JsonPlusSerializer()


def dump(value: Any, known: list[Any] | None = None) -> Json:
    """`known` are the messages that a node was given. Many a node returns them all again."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if type(value) is list:
        if known and value[: len(known)] == known:
            return {_KIND: "known and", "value": dump(value[len(known) :])}
        return [dump(each, known) for each in value]
    if type(value) is dict and all(type(key) is str and key not in _RESERVED for key in value):
        return {key: dump(each, known) for key, each in value.items()}
    if isinstance(value, BaseMessage):
        # LangGraph would make up an id, and another one on each replay.
        value.id = value.id or str(uuid4())
        return {_KIND: "message", "value": to_jsonable_python(message_to_dict(value))}
    if type(value) is tuple:
        return {_KIND: "tuple", "value": dump(list(value))}
    if isinstance(value, Command):
        fields = {name: getattr(value, name) for name in ("graph", "update", "resume", "goto")}
        return {_KIND: "command", "value": dump(fields, known)}
    if isinstance(value, Send):
        return {_KIND: "send", "value": dump([value.node, value.arg], known)}
    format, data = _checkpointers_own.dumps_typed(value)
    return {_KIND: "other", "value": [format, b64encode(data).decode()]}


def load(data: Json, known: list[Any] | None = None) -> Any:
    if isinstance(data, list):
        return [load(each, known) for each in data]
    if not isinstance(data, dict):
        return data
    match data.get(_KIND):
        case "message":
            return messages_from_dict([data["value"]])[0]
        case "known and":
            return [*(known or ()), *load(data["value"])]
        case "tuple":
            return tuple(load(data["value"]))
        case "command":
            return Command(**load(data["value"], known))
        case "send":
            return Send(*load(data["value"], known))
        case "other":
            format, text = data["value"]
            return _checkpointers_own.loads_typed((format, b64decode(text)))
    return {key: load(each, known) for key, each in data.items()}


def is_interrupt(outcome: Json) -> bool:
    return isinstance(outcome, dict) and INTERRUPT in outcome


def tool_output(id: str, tool: str, value: Json) -> Any:
    """A tool's recorded value, or the one that a person gave with `resolve`, as its output."""
    output = load(value)
    if isinstance(output, ToolMessage | Command) or (
        isinstance(output, list) and output and isinstance(output[0], ToolMessage | Command)
    ):
        return output
    content = output if isinstance(output, str) else to_json(output).decode()
    return ToolMessage(content, tool_call_id=id, name=tool)


class _Messages:
    def user(self, text: str, id: str) -> Json:
        return dump(HumanMessage(text, id=id))

    def assistant(self, text: str, id: str) -> Json:
        return dump(AIMessage(text, id=id))

    def texts(self, message: Json) -> Iterator[str]:
        if isinstance(loaded := load(message), AIMessage):
            yield str(loaded.text)

    def calls(self, message: Json) -> Iterator[tuple[str, str]]:
        fields = message["value"]["data"]
        for call in (*fields.get("tool_calls", ()), *fields.get("invalid_tool_calls", ())):
            yield call["id"], call["name"]

    def results(self, message: Json) -> Iterator[str]:
        if id := message["value"]["data"].get("tool_call_id"):
            yield id

    def result(self, id: str, tool: str, value: Json, *, ok: bool) -> Json:
        if is_interrupt(value):
            value, ok = "It asked a person, and the turn ended before the answer.", False
        message = tool_output(id, tool, value)
        if not isinstance(message, ToolMessage):
            message = ToolMessage("It was done.", tool_call_id=id, name=tool)
        if not ok:
            message.status = "error"
        return dump(message)


DIALECT = _Messages()
