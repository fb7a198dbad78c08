"""Sees into nodes and tools, through LangChain's callbacks."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook
from langchain_core.utils.json import parse_partial_json
from langgraph.constants import TAG_NOSTREAM
from langgraph.pregel._messages import StreamMessagesHandler

from tenure.integrations import outages, tokens
from tenure.integrations.conversation import current_conversation
from tenure.integrations.langgraph.scope import _CallRun, here
from tenure.integrations.models import hosted_among
from tenure.kernel.errors import InvalidArgument

_ENDINGS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "finish_state")
_LAST_STATUSES = ("completed", "incomplete")

watching: ContextVar[Any] = ContextVar("tenure_langgraph_watcher", default=None)
"""LangChain gives this handler to every run, also where code passes no config on."""
register_configure_hook(watching, inheritable=True)


@dataclass
class _Request:
    """A model request that is under way."""

    running: _CallRun
    is_streamed: bool = False
    arguments: dict[object, list[str]] = field(default_factory=dict)
    """The pieces of each tool call's arguments."""


class _StreamRequest(StreamMessagesHandler):
    """Makes models stream, as `stream_mode="messages"` does, but queues none of their chunks."""

    ignore_llm = ignore_chat_model = True

    def __init__(self) -> None:
        super().__init__(lambda chunk: None, subgraphs=True)

    def on_chain_start(self, *_: Any, **__: Any) -> None:
        """The outermost graph has kept this handler. One with a thread of its own is to drop it."""
        self.subgraphs = False


class _Watcher(BaseCallbackHandler):
    """Streams what models say, and stops a call that would run unrecorded or on half its input."""

    run_inline = raise_error = ignore_chain = True

    def __init__(self) -> None:
        self.streams = False
        self._requests: dict[UUID, _Request] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, **about: Any) -> None:
        if (running := here().running) is None:
            raise InvalidArgument(
                "A tool wrapper asks a model in a way that Tenure cannot record.",
                "Use the invoke() or ainvoke() of a chat model there.",
            )
        for name in hosted_among((about.get("invocation_params") or {}).get("tools") or ()):
            is_covered = running.may_act or name in running.hosted
            if not (is_covered or current_conversation().is_repeatable(name)):
                raise InvalidArgument(
                    f"The hosted tool {name!r} is added where a crash could make it run twice.",
                    "Name it in read_only, or name its node in effect_nodes.",
                )
        running.has_asked_a_model = True
        self._requests[about["run_id"]] = _Request(running)
        outages.alive()

    def on_llm_start(self, serialized: Any, prompts: Any, **about: Any) -> None:
        self.on_chat_model_start(serialized, prompts, **about)

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **about: Any) -> None:
        request = self._requests[about["run_id"]]
        request.is_streamed = True
        outages.alive()
        for piece in getattr(getattr(chunk, "message", None), "tool_call_chunks", ()):
            call = piece["id"] if piece["index"] is None else piece["index"]
            request.arguments.setdefault(call, []).append(piece["args"] or "")
        speaker, text = request.running.speaker, chunk.text if chunk else token
        if not (self.streams and speaker) or TAG_NOSTREAM in (about.get("tags") or ()):
            return
        for block in _blocks_of(getattr(chunk, "message", None)):
            if block["type"] == "reasoning":
                speaker.reason(block.get("reasoning", ""))
        if text:
            running: _CallRun | None = request.running
            while running:
                running.spoke, running = not speaker.is_nested, running.outer
            speaker.say(str(text))

    def on_llm_error(self, error: BaseException, **about: Any) -> None:
        if about["run_id"] in self._requests:
            self._end(about["run_id"])

    def on_llm_end(self, response: Any, **about: Any) -> None:
        request = self._end(about["run_id"])
        message = getattr(response.generations[0][0], "message", None)
        metadata = getattr(message, "response_metadata", {})
        if usage := getattr(message, "usage_metadata", None):
            counts = (usage[f"{kind}_tokens"] for kind in ("input", "output", "total"))
            model = metadata.get("model_name") or metadata.get("model")
            tokens.add(request.running.tokens, tokens.used(model, *counts))
        has_ended = any(map(metadata.get, _ENDINGS)) or metadata.get("status") in _LAST_STATUSES
        # A provider's client names the provider. A model made for tests gives no reason to end.
        if request.is_streamed and "model_provider" in metadata and not has_ended:
            raise outages.BrokenStream("The model's stream ended with no finish reason.")
        for pieces in request.arguments.values():
            _refuse_if_cut_off("".join(pieces), has_ended)

    def _end(self, id: UUID) -> _Request:
        request = self._requests.pop(id)
        if not any(other.running is request.running for other in list(self._requests.values())):
            outages.answered()
        return request

    def on_tool_start(self, serialized: Any, input_str: str, **about: Any) -> None:
        running, name = here().running, serialized["name"]
        if not ((running and running.may_act) or current_conversation().is_repeatable(name)):
            raise InvalidArgument(
                f"Tool {name!r} is called outside a ToolNode, where a crash could make it run "
                "twice.",
                "Use a ToolNode, name the tool in read_only, or name its node in effect_nodes.",
            )


def _blocks_of(message: Any) -> Any:
    """A chunk's content blocks, unless it is only text. They are slow to make."""
    is_text = message is None or (
        isinstance(message.content, str) and not message.additional_kwargs
    )
    return () if is_text else message.content_blocks


def _refuse_if_cut_off(arguments: str, has_ended: bool) -> None:
    """Raises on cut-off arguments. LangChain would close the JSON, and pay 50 for 500."""
    if _parses(partial(json.loads, strict=False), arguments):
        return
    if arguments and _parses(parse_partial_json, arguments):
        if has_ended:
            raise InvalidArgument(
                "The model's answer has a tool call whose arguments are not whole JSON.",
                "If it ran out of output tokens, allow it more. Otherwise send the message again.",
            )
        raise outages.BrokenStream("The model's answer broke off inside a tool call's arguments.")


def _parses(parse: Callable[[str], object], text: str) -> bool:
    try:
        return parse(text) is not None
    except ValueError:
        return False
