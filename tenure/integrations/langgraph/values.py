"""What nodes and tools return, as JSON. Messages stay readable, so that notes can copy them."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import compress
from operator import is_not
from typing import Any
from uuid import uuid4

from langchain_core import messages
from langchain_core.messages import BaseMessage, ToolMessage, messages_from_dict
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command, Overwrite, Send
from pydantic_core import to_json

from tenure.integrations.changes.shapes import Kind, kind_of
from tenure.integrations.langgraph import sends
from tenure.integrations.packing import pack, unpack
from tenure.kernel.events import Json
from tenure.values.data import SCALARS
from tenure.values.objects import is_same

INTERRUPT, PARENT_COMMAND = "$interrupt", "$parent_command"
KEPT = "$kept"
"""Beside a call's `output`, it says what the call leaves in each graph's state after a Stop."""

_KIND = "$langgraph"
_RESERVED = {_KIND, INTERRUPT, PARENT_COMMAND, KEPT}
_checkpointers_own = JsonPlusSerializer()


def dump(value: Any, known: list[Any] | None = None) -> Json:
    """The value as JSON. A list that starts with the `known` messages does not repeat them."""
    if value is None or type(value) in (str, int, bool):
        return value
    if type(value) is list:
        if known and _begins_with(value, known):
            return {_KIND: "known and", "value": dump(value[len(known) :])}
        return [dump(each, known) for each in value]
    if type(value) is dict and all(type(key) is str and key not in _RESERVED for key in value):
        return {key: dump(each, known) for key, each in value.items()}
    if isinstance(value, BaseMessage):
        # LangGraph would make up an id, and another one on each replay.
        value.id = value.id or str(uuid4())
        if getattr(messages, type(value).__name__, None) is type(value):
            return {_KIND: "message", "value": {"type": value.type, "data": dump(dict(value))}}
    if type(value) is tuple:
        return {_KIND: "tuple", "value": dump(list(value), known)}
    if isinstance(value, Command):
        fields = {name: getattr(value, name) for name in ("graph", "update", "resume", "goto")}
        return {_KIND: "command", "value": dump(fields, known)}
    if isinstance(value, Send):
        limits = [asdict(timeout)] if (timeout := sends.timeout_of(value)) else []
        return {_KIND: "send", "value": dump([value.node, value.arg, *limits], known)}
    if isinstance(value, Overwrite):
        return {_KIND: "overwrite", "value": dump(value.value, known)}
    return _other(value)


def _begins_with(value: list[Any], known: list[Any]) -> bool:
    """A copy of a message is equal to it also if True has taken the place of 1."""
    copies = compress(zip(known, value, strict=False), map(is_not, known, value))
    return value[: len(known)] == known and all(is_same(*pair) for pair in copies)


def _other(value: Any) -> Json:
    """Any other value. LangGraph's serializer takes those that Tenure cannot, like arrays."""
    if kind_of(value) is Kind.FOREIGN:
        with suppress(TypeError):
            format, data = _checkpointers_own.dumps_typed(value)
            return {_KIND: "other", "value": [format, b64encode(data).decode()]}
    packed = pack(value, "A value in the graph")
    return packed if type(packed) is float else {_KIND: "packed", "value": packed}


def load(data: Json, known: list[Any] | None = None) -> Any:
    if isinstance(data, list):
        return [load(each, known) for each in data]
    if not isinstance(data, dict):
        return data
    match data.get(_KIND):
        case "message":
            return messages_from_dict([load(data["value"])])[0]
        case "known and":
            return [*(known or ()), *load(data["value"])]
        case "tuple":
            return tuple(load(data["value"], known))
        case "command":
            return Command(**load(data["value"], known))
        case "send":
            return sends.sending(*load(data["value"], known))
        case "overwrite":
            return Overwrite(load(data["value"], known))
        case "packed":
            return unpack(data["value"])
        case "other":
            format, text = data["value"]
            return _checkpointers_own.loads_typed((format, b64decode(text)))
    return {key: each if type(each) in SCALARS else load(each, known) for key, each in data.items()}


def message_fields(data: Json) -> dict[str, Json] | None:
    """The fields of one of LangChain's own messages, read without making the message."""
    is_message = isinstance(data, dict) and data.get(_KIND) == "message"
    return data["value"]["data"] if is_message else None


def output_of(outcome: Json) -> Json:
    return outcome["output"] if isinstance(outcome, dict) and KEPT in outcome else outcome


def is_interrupt(outcome: Json) -> bool:
    return isinstance(outcome, dict) and INTERRUPT in outcome


def tool_output(id: str, tool: str, output: Any) -> Any:
    """A tool's recorded value, or the one that a person gave with `resolve`, as its output."""
    if isinstance(output, ToolMessage | Command) or (
        isinstance(output, list) and output and isinstance(output[0], ToolMessage | Command)
    ):
        return output
    content = output if isinstance(output, str) else to_json(output).decode()
    return ToolMessage(content, tool_call_id=id, name=tool)


def updates_in(output: Any, is_node: bool) -> Iterator[tuple[str, Any]]:
    for each in output if isinstance(output, list) else [output]:
        if isinstance(each, Command):
            yield from each._update_as_tuples()
        elif isinstance(each, ToolMessage):
            yield "messages", [each]
        elif is_node and isinstance(each, dict):
            yield from each.items()
