"""Streams of the Chat Completions API.

From any endpoint but OpenAI's, the SDK asks for no usage and needs no finish reason. The user's own
model may hide the one that streams, so the two functions that all of them call are wrapped, once.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache
from typing import Any

from agents.models.chatcmpl_helpers import ChatCmplHelpers
from agents.models.chatcmpl_stream_handler import ChatCmplStreamHandler

from tenure.integrations import outages
from tenure.integrations.context import setting

_is_checked = ContextVar("tenure_checks_chat_completions", default=False)


def checked() -> AbstractContextManager[None]:
    """A stream in this block asks for its usage, and raises if it ends with no finish reason."""
    _install()
    return setting(_is_checked, True)


@cache
def _install() -> None:
    helpers: Any = ChatCmplHelpers
    handler: Any = ChatCmplStreamHandler
    original_options = helpers.get_stream_options_param
    original_handle = handler.handle_stream.__func__

    def options(client: Any, model_settings: Any, stream: bool) -> Any:
        default = {"include_usage": True} if stream and _is_checked.get() else None
        return original_options(client, model_settings, stream) or default

    def handle(cls: type, response: Any, stream: Any, *args: Any, **how: Any) -> Any:
        chunks = _Finished(stream) if _is_checked.get() else stream
        return original_handle(cls, response, chunks, *args, **how)

    helpers.get_stream_options_param = staticmethod(options)
    handler.handle_stream = classmethod(handle)


class _Finished:
    """A chat completion's chunks, which raise if they end with no finish reason."""

    def __init__(self, chunks: Any) -> None:
        self._chunks = chunks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chunks, name)

    async def __aiter__(self) -> AsyncIterator[Any]:
        reason = None
        async for chunk in self._chunks:
            outages.alive()
            reason = next((each.finish_reason for each in chunk.choices or ()), None) or reason
            yield chunk
        if reason in (None, "error"):
            raise outages.BrokenStream(f"The model's stream ended with finish reason {reason}.")
