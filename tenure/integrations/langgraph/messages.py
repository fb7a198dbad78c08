"""A graph's messages: LangChain's objects, or plain dicts in OpenAI's form."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, get_args, get_origin, get_type_hints
from uuid import NAMESPACE_OID, uuid5

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    ToolMessage,
    convert_to_messages,
    convert_to_openai_messages,
)
from langgraph.constants import START
from langgraph.graph.message import add_messages
from langgraph.pregel._messages import ensure_message_ids
from langgraph.types import Command

from tenure.integrations.content import Content, words_of
from tenure.integrations.langgraph import values
from tenure.integrations.transcript import (
    ASSISTANT,
    BY_NODES,
    TOOL_CALL,
    TOOL_RESULT,
    UNKNOWN,
    USER,
    is_tool,
)
from tenure.kernel.events import Json
from tenure.kernel.results import PastCall, text_of
from tenure.values.files import File


class _Messages:
    """The `Dialect` of a `messages` channel. Its type says whether it holds dicts."""

    def __init__(self) -> None:
        self._as_dicts = False

    def follow(self, graph: Any) -> None:
        channel = graph.channels.get("messages")
        kind = channel and _type_of_messages(graph.builder.input_schema)
        item = next(iter(get_args(kind)), None)
        item = get_origin(item) or item
        holds_dicts = isinstance(item, type) and issubclass(item, Mapping)
        self._as_dicts = holds_dicts and getattr(channel, "operator", None) is not add_messages

    def user(self, content: Content, id: str) -> Json:
        return self._dump(HumanMessage(blocks_of(content), id=id))

    def assistant(self, text: str, id: str) -> Json:
        return self._dump(AIMessage(text, id=id))

    def texts(self, message: Json) -> Iterator[str]:
        if isinstance(loaded := as_message(values.load(message)), AIMessage):
            yield str(loaded.text)

    def lines(self, message: Json) -> Iterator[tuple[str, str]]:
        match as_message(values.load(message)):
            case AIMessage() as answer:
                yield ASSISTANT, str(answer.text)
                for call in answer.tool_calls:
                    yield TOOL_CALL, f"{call['name']}({text_of([values.dump(call['args'])])})"
            case ToolMessage(content=content):
                yield TOOL_RESULT, words_of(content)
            case BaseMessage(type=kind, content=content):
                yield "System" if kind == "system" else USER, words_of(content)

    def calls(self, message: Json) -> Iterator[tuple[str, str]]:
        fields = _fields(message)
        for call in (*fields.get("tool_calls", ()), *fields.get("invalid_tool_calls", ())):
            yield call["id"], call["name"]

    def results(self, message: Json) -> Iterator[str]:
        if id := _fields(message).get("tool_call_id"):
            yield id

    def result(self, id: str, tool: str, value: Json, *, ok: bool) -> Json:
        if values.is_interrupt(value):
            value, ok = "It asked a person, and the turn ended before the answer.", False
        elif not ok and isinstance(value, dict) and BY_NODES in value:
            outputs = values.load(list(map(values.output_of, value[BY_NODES])))
            found = next(answers_in(outputs, id), None)
            value, ok = (values.dump(found), True) if found else (UNKNOWN, False)
        output = values.load(values.output_of(value))
        if isinstance(output, dict):
            output = output.get(values.PARENT_COMMAND, output)
        answers = answers_in(values.tool_output(id, tool, output), id)
        message = next(answers, ToolMessage("It was done.", tool_call_id=id, name=tool))
        message.status = message.status if ok else "error"
        # The same on each reading, since a node's record may name the message by it.
        message.id = message.id or f"result-{id}-{tool}"
        return self._dump(message)

    def shown(self, call: PastCall) -> Json:
        if not is_tool(call):
            # The result of a node or a task is for the state, which no model is shown.
            return None if isinstance(call.key, list) else call.value
        id = call.key.rpartition("/")[2]  # A call inside another has that one's label in front.
        return _fields(self.result(id, call.name, call.value, ok=True))["content"]

    def _dump(self, message: BaseMessage) -> Json:
        return values.dump(convert_to_openai_messages(message) if self._as_dicts else message)


@lru_cache(maxsize=256)
def _type_of_messages(schema: type) -> Any:
    return get_type_hints(schema).get("messages")


def as_message(value: Any) -> BaseMessage | None:
    try:
        return convert_to_messages([value])[0]
    except (KeyError, ValueError, NotImplementedError):
        return None


def with_ids(output: Any, channels: Mapping[str, Any], seed: str) -> Any:
    """A node's output or a graph's input, whose messages have the same ids on every replay."""
    if isinstance(output, Command):
        return replace(output, update=with_ids(output.update, channels, seed))
    if isinstance(output, list | tuple) and any(isinstance(each, Command) for each in output):
        return [with_ids(each, channels, f"{seed}/{at}") for at, each in enumerate(output)]
    if output is None:
        return None
    writes = [(START, output)]
    ensure_message_ids(channels, writes, input_run_id=uuid5(NAMESPACE_OID, seed))
    return writes[0][1]


def with_every_result(messages: list[Any], graph: Any) -> list[Any]:
    """Adds a result for each open tool call, since a model refuses a call that has none."""
    dialect, dumped = _Messages(), values.dump(messages)
    dialect.follow(graph)
    calls = dict(call for message in dumped for call in dialect.calls(message))
    answered = {id for message in dumped for id in dialect.results(message)}
    open_calls = (call for call in calls.items() if call[0] not in answered)
    return [*messages, *(values.load(dialect.result(*c, UNKNOWN, ok=False)) for c in open_calls)]


def _fields(message: Json) -> dict[str, Any]:
    return values.message_fields(message) or dict(as_message(values.load(message)) or ())


def answers_in(output: Any, id: str) -> Iterator[ToolMessage]:
    """The messages that answer a call, in what a tool or a node returned."""
    if isinstance(output, list):
        for each in output:
            yield from answers_in(each, id)
    elif isinstance(output, Command):
        updates = output._update_as_tuples()
        yield from answers_in([value for key, value in updates if key == "messages"], id)
    elif isinstance(output, dict) and "messages" in output:
        yield from answers_in(output["messages"], id)
    elif isinstance(output, ToolMessage | dict):
        message = as_message(output)
        if isinstance(message, ToolMessage) and message.tool_call_id == id:
            yield message


def blocks_of(content: Content) -> Any:
    return content if isinstance(content, str) else list(map(_block, content))


def _block(part: str | File) -> Json:
    """One of LangChain's standard content blocks."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.media_type.partition("/")[0]
    source = {"url": part.url} if part.url else {"base64": part.base64}
    block = {"type": kind, "mime_type": part.media_type, **source}
    if kind in ("image", "audio", "video"):
        return block
    return block | {"type": "file"} | ({"extras": {"filename": part.name}} if part.name else {})
