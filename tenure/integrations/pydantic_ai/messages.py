"""A conversation's messages as JSON, and an input as a prompt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import groupby, islice, takewhile
from typing import Any, NoReturn

import pydantic_ai as ai
from pydantic_ai import models
from pydantic_core import to_json

from tenure.integrations.content import Content, words_of
from tenure.integrations.context import setting
from tenure.integrations.conversation import Conversation
from tenure.integrations.pydantic_ai import outcomes
from tenure.integrations.transcript import ASSISTANT, TOOL_CALL, TOOL_RESULT, USER, is_tool
from tenure.kernel.errors import UnsupportedCapability
from tenure.kernel.events import Json
from tenure.kernel.identity import digest
from tenure.kernel.results import PastCall, text_of
from tenure.values.data import copy_of
from tenure.values.files import File

_FROM_INPUT = "input:"
"""Begins the identifier of a URL that came in an input."""

_URLS: dict[str, Any] = {"image": ai.ImageUrl, "audio": ai.AudioUrl, "video": ai.VideoUrl}


def prompt_of(content: Content) -> str | list[ai.UserContent]:
    return content if isinstance(content, str) else list(map(_part_of, content))


def _part_of(part: str | File) -> Any:
    if isinstance(part, str):
        return part
    if part.data is None:
        kind = _URLS.get(part.media_type.partition("/")[0], ai.DocumentUrl)
        return kind(
            part.url, media_type=part.media_type, identifier=_FROM_INPUT + (part.name or "")
        )
    binary = ai.BinaryContent(part.data, media_type=part.media_type, identifier=part.name)
    return ai.BinaryContent.narrow_type(binary)


def without_downloads(messages: Sequence[ai.ModelMessage]) -> AbstractContextManager[None]:
    """Keeps pydantic-ai from fetching anything for a request that holds a URL from an input."""
    has_url = any(
        isinstance(item, ai.FileUrl) and item.identifier.startswith(_FROM_INPUT)
        for message in messages
        for part in message.parts
        if isinstance(part, ai.UserPromptPart) and not isinstance(part.content, str)
        for item in part.content
    )
    refusing: Any = _RefusingLock()
    budget = models._DownloadBudget(0, shared_lock=refusing)
    return setting(models._request_download_budget, budget) if has_url else nullcontext()


class _RefusingLock:
    """A lock that refuses a download, which takes its request's lock before it connects."""

    async def __aenter__(self) -> NoReturn:
        raise UnsupportedCapability(
            "This model takes no URL of that kind, so pydantic-ai would download it. Tenure "
            "fetches nothing for a conversation that has a URL in an input.",
            "Send the file itself, as tenure.File(data, media_type).",
        )

    async def __aexit__(self, *_: object) -> None:
        pass


def dump(message: ai.ModelMessage) -> Json:
    """The message as JSON, less its instructions, which each run brings anew."""
    [dumped] = ai.ModelMessagesTypeAdapter.dump_python([message], mode="json")
    dumped.pop("instructions", None)
    return dumped


async def note(conversation: Conversation, messages: Sequence[ai.ModelMessage]) -> None:
    def dumped() -> list[Json]:
        whole = conversation.seals.dump(list(messages), dump)
        return _unmerged(_with_prompt_apart(whole), conversation.past)

    await conversation.note(dumped)


def _with_prompt_apart(messages: list[Json]) -> list[Json]:
    """Splits the system prompt off, lest putting it back should store an old request again."""
    parts = messages[0]["parts"] if messages else []
    if not (prompt := list(takewhile(_is_system_prompt, parts))) or prompt == parts:
        return messages
    first = messages[0] | {"parts": parts[len(prompt) :]}
    return [{"kind": "request", "parts": prompt}, first, *messages[1:]]


def _unmerged(messages: list[Json], past: list[Json]) -> list[Json]:
    """Splits the requests that pydantic-ai merged: one turn's last and the next turn's first.

    They are kept apart, so that the older turn can be left out alone, even after an edit.
    """
    known = set(map(id, past))
    others = (message for message in messages if id(message) not in known)
    if not any(len(message["parts"]) > 1 and _is_mergeable(message) for message in others):
        return messages
    runs: dict[bytes, list[Json]] = {}
    for is_request, group in groupby(past, _is_mergeable):
        if is_request and len(run := list(group)) > 1:
            runs[_origins(run)] = run
    split: list[Json] = []
    for message in messages:
        if id(message) in known or not (run := runs.get(_origins([message]), [])):
            split.append(message)
            continue
        parts = iter(message["parts"])
        for each in run:
            own = list(islice(parts, len(each["parts"])))
            split.append(each if digest(own) == digest(each["parts"]) else each | {"parts": own})
    return split


def _origins(messages: list[Json]) -> bytes:
    """What tells the messages' parts from all others, whatever their content."""
    parts = (part for message in messages for part in message["parts"])
    return to_json([[p["part_kind"], p.get("timestamp"), p.get("tool_call_id")] for p in parts])


def _is_mergeable(message: Json) -> bool:
    return message["kind"] == "request" and not _is_prompt(message)


def history(conversation: Conversation) -> list[ai.ModelMessage]:
    """The messages of earlier turns, sealed. A hook may change them in place."""
    validate = ai.ModelMessagesTypeAdapter.validate_python
    past = _with_prompt_joined(conversation.past)
    return conversation.seals.load(past, lambda new: validate(copy_of(new)))


def load(messages: list[Json]) -> list[ai.ModelMessage]:
    return ai.ModelMessagesTypeAdapter.validate_python(_with_prompt_joined(messages))


def _with_prompt_joined(messages: list[Json]) -> list[Json]:
    """Of several leading system prompts, the first is the latest."""
    prompts = list(takewhile(_is_prompt, messages))
    match messages[len(prompts) :]:
        case [{"kind": "request"} as first, *rest] if prompts:
            return [first | {"parts": prompts[0]["parts"] + first["parts"]}, *rest]
    return messages


def _is_prompt(message: Json) -> bool:
    return bool(message["parts"]) and all(map(_is_system_prompt, message["parts"]))


def _is_system_prompt(part: Json) -> bool:
    return bool(part["part_kind"] == "system-prompt")


def fit(conversation: Conversation, messages: list[ai.ModelMessage]) -> list[ai.ModelMessage]:
    """A request's messages, less the turns that were cut. The system prompt stays.

    By now pydantic-ai has merged and rewritten messages, so they cannot be compared whole. All goes
    up to the last response that was cut, and then whatever of those turns follows it.
    """
    if not conversation.is_cut:
        return messages
    past, kept = conversation.past, conversation.fit(conversation.past)
    gone = load([message for message in past if message not in kept])
    summary = load([message for message in kept if message not in past])
    responses = {_identity(each) for each in gone if isinstance(each, ai.ModelResponse)}
    last = max((at for at, each in enumerate(messages) if _identity(each) in responses), default=-1)
    first, *rest = messages[last + 1 :]
    gone_parts = [part for message in gone for part in message.parts]
    gone_calls = {part.tool_call_id for part in gone_parts if isinstance(part, ai.ToolCallPart)}
    parts: list[Any] = list(takewhile(_is_system_part, messages[0].parts))
    parts += (part for message in summary for part in message.parts)
    if isinstance(first, ai.ModelResponse):
        return [ai.ModelRequest(parts), first, *rest]
    for part in first.parts:
        if not (part in (*parts, *gone_parts) or getattr(part, "tool_call_id", 0) in gone_calls):
            parts.append(part)
    return [replace(first, parts=parts), *rest]


def _identity(message: ai.ModelMessage) -> object:
    return message.kind, message.run_id, message.timestamp


def _is_system_part(part: object) -> bool:
    return isinstance(part, ai.SystemPromptPart)


class _Messages:
    """The `Dialect` of pydantic-ai's messages."""

    def user(self, content: Content, id: str, /) -> Json:
        return dump(ai.ModelRequest([ai.UserPromptPart(prompt_of(content))]))

    def assistant(self, text: str, id: str) -> Json:
        answer = ai.ModelResponse([ai.TextPart(text)])
        return ai.ModelMessagesTypeAdapter.dump_python([answer], mode="json")[0]

    def texts(self, message: Json) -> Iterator[str]:
        return (part["content"] for part in message["parts"] if part["part_kind"] == "text")

    def lines(self, message: Json) -> Iterator[tuple[str, str]]:
        for part in message["parts"]:
            if part["part_kind"] == "user-prompt":
                yield USER, words_of(part["content"])
            elif part["part_kind"] in ("text", "compaction"):
                yield ASSISTANT, words_of(part["content"])
            elif part["part_kind"] == "tool-call":
                yield TOOL_CALL, f"{part['tool_name']}({text_of([part['args'] or {}])})"
            elif message["kind"] == "request" and part.get("tool_name") and "content" in part:
                yield TOOL_RESULT, text_of([part["content"]])

    def calls(self, message: Json) -> Iterator[tuple[str, str]]:
        for part in message["parts"]:
            if part["part_kind"] == "tool-call":
                yield part["tool_call_id"], part["tool_name"]

    def results(self, message: Json) -> Iterator[str]:
        if message["kind"] == "request":
            yield from (part["tool_call_id"] for part in message["parts"] if "tool_call_id" in part)

    def result(self, id: str, tool: str, value: Json, *, ok: bool) -> Json:
        content, is_result = outcomes.content_of(value)
        outcome: Any = "success" if ok and is_result else "interrupted"
        return dump(ai.ModelRequest([ai.ToolReturnPart(tool, content, id, outcome=outcome)]))

    def shown(self, call: PastCall) -> Json:
        if not is_tool(call):
            return call.value
        return self.result(call.key, call.name, call.value, ok=True)["parts"][0]["content"]


DIALECT = _Messages()
