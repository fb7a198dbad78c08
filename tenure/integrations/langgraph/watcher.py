"""Sees into nodes, through LangChain's callbacks."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.constants import TAG_NOSTREAM

from tenure.actors.scope.frames import action_id
from tenure.integrations.conversation import Conversation, recording
from tenure.kernel.errors import Conflict, InvalidArgument

node_tally: ContextVar[dict[str, Any] | None] = ContextVar("tenure_tally", default=None)
"""Whether the running node's models have spoken, and the tokens that they have used."""


class Watcher(BaseCallbackHandler):
    """Streams what models say, and stops a tool that would run with no record."""

    run_inline = raise_error = True

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **about: Any) -> None:
        tally, text = node_tally.get(), chunk.text if chunk else token
        if tally and text and recording() and TAG_NOSTREAM not in (about.get("tags") or ()):
            tally["spoke"] = True
            self._conversation.say(str(text))

    def on_llm_end(self, response: Any, **about: Any) -> None:
        message = getattr(response.generations[0][0], "message", None)
        if (tally := node_tally.get()) and (usage := getattr(message, "usage_metadata", None)):
            tally["tokens"] += usage["total_tokens"]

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
