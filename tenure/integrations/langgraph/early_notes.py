"""Notes what a call does to older messages, since its turn may end before its superstep does."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages

from tenure.integrations.conversation import Conversation
from tenure.integrations.langgraph.values import updates_in
from tenure.kernel.events import Json


class EarlyNotes:
    """For the outermost graph. `dump` gives its messages as JSON.

    A superstep that only changes messages in place ends with no new state, and so with no note.
    """

    def __init__(self, conversation: Conversation, dump: Callable[[Any], Json]) -> None:
        self._conversation, self._dump = conversation, dump
        self._messages: Any = None
        self._updates: list[Any] = []
        """What the calls of this superstep have replaced or removed in those."""

    def follow(self, messages: Any) -> None:
        """Takes the messages that a superstep begins with."""
        if messages is not self._messages:
            self._messages, self._updates = messages, []

    async def add(self, messages: Any, output: Any, is_node: bool, has_edits: bool) -> None:
        """Notes what a tool or an effect node has done to the `messages` of its superstep."""
        if not isinstance(messages, list):
            return
        self.follow(messages)
        ids = {getattr(each, "id", None) for each in messages} - {None}
        given = (value for key, value in updates_in(output, is_node) if key == "messages")
        updates = [changes for value in given if (changes := _changes(value, ids))]
        if updates or has_edits:
            self._updates += updates
            await self.write()

    async def write(self) -> None:
        if not isinstance(self._messages, list):
            return
        changed: Any = self._messages[:]
        for update in self._updates:
            with suppress(ValueError):  # Another call has removed that message.
                changed = add_messages(changed, update)
        await self._conversation.note(lambda: self._dump(changed))


def _changes(update: Any, ids: set[Any]) -> list[BaseMessage]:
    """The part of an update that does not just add to the end."""
    given = update if isinstance(update, list) else [update]
    messages = [each for each in given if isinstance(each, BaseMessage)]
    if any(each.id == REMOVE_ALL_MESSAGES for each in messages):
        return [each for each in messages if each.id in ids or not isinstance(each, ToolMessage)]
    return [each for each in messages if each.id in ids]
