"""Sees into nodes, through LangChain's callbacks."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.utils.json import parse_partial_json
from langgraph.constants import TAG_NOSTREAM

from tenure.integrations.conversation import Conversation, recording
from tenure.kernel.errors import Conflict, InvalidArgument, Unavailable
from tenure.turn.frames import action_id

node_tally: ContextVar[dict[str, Any] | None] = ContextVar("tenure_tally", default=None)
"""Whether the running node's models have spoken, and the tokens that they have used."""


class Watcher(BaseCallbackHandler):
    """Streams what models say, and stops a tool that would run unrecorded or on half its input."""

    run_inline = raise_error = True

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._arguments: dict[UUID, dict[object, list[str]]] = {}
        """For each model call under way, the pieces of each tool call's arguments."""

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **about: Any) -> None:
        for piece in getattr(getattr(chunk, "message", None), "tool_call_chunks", ()):
            calls = self._arguments.setdefault(about["run_id"], {})
            call = piece["id"] if piece["index"] is None else piece["index"]
            calls.setdefault(call, []).append(piece["args"] or "")
        tally, text = node_tally.get(), chunk.text if chunk else token
        if tally and text and recording() and TAG_NOSTREAM not in (about.get("tags") or ()):
            tally["spoke"] = True
            self._conversation.say(str(text))

    def on_llm_end(self, response: Any, **about: Any) -> None:
        message = getattr(response.generations[0][0], "message", None)
        if (tally := node_tally.get()) and (usage := getattr(message, "usage_metadata", None)):
            tally["tokens"] += usage["total_tokens"]
        for pieces in self._arguments.pop(about["run_id"], {}).values():
            _refuse_if_cut_off("".join(pieces), getattr(message, "response_metadata", {}))

    def on_tool_start(self, serialized: Any, input_str: str, **about: Any) -> None:
        if recording() is None or self._conversation.is_repeatable(serialized["name"]):
            return
        try:
            action_id()
        except Conflict:
            raise InvalidArgument(
                f"Tool {serialized['name']!r} is called outside a ToolNode, where a crash could "
                "make it run twice.",
                "Use a ToolNode, name the tool in read_only, or name its node in effect_nodes.",
            ) from None


def _refuse_if_cut_off(arguments: str, ending: dict[str, Any]) -> None:
    """LangChain closes broken JSON by itself, and would pay 50 where the model was writing 500."""
    if _parses(partial(json.loads, strict=False), arguments):
        return
    if arguments and _parses(parse_partial_json, arguments):
        problem = "The model's answer broke off inside a tool call's arguments."
        if ending.get("finish_reason") or ending.get("stop_reason"):
            raise InvalidArgument(problem, "Allow the model more output tokens.")
        raise Unavailable(problem)


def _parses(parse: Callable[[str], object], text: str) -> bool:
    try:
        return parse(text) is not None
    except ValueError:
        return False
