"""What a tool changes in `ctx.messages`. It is recorded with the call, so a replay repeats it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import pydantic_ai as ai

from tenure.integrations.changes.seals import Seals
from tenure.integrations.conversation import Conversation
from tenure.integrations.message_edits import KEEP_ALL, edited, edits_between
from tenure.integrations.pydantic_ai.messages import dump
from tenure.kernel.events import Json, Payload
from tenure.values.data import copy_of


class ToolEdits:
    """A run's messages while calls are under way. Each change goes with the next call to end."""

    _by_list: ClassVar[dict[int, ToolEdits]] = {}

    def __init__(self, messages: list[ai.ModelMessage], seals: Seals) -> None:
        self._messages, self._seals = messages, seals
        self._on_record: list[Json] | None = None
        self._calls = 0

    @classmethod
    @contextmanager
    def of(cls, conversation: Conversation, messages: list[ai.ModelMessage]) -> Iterator[ToolEdits]:
        seals = Seals() if conversation.is_nested else conversation.seals
        self = cls._by_list.setdefault(id(messages), cls(messages, seals))
        self._calls += 1
        try:
            yield self
        finally:
            self._calls -= 1
            if not self._calls:
                del cls._by_list[id(messages)]

    def begin(self) -> None:
        """Call it before the user's code runs."""
        if self._on_record is None:
            self._on_record = self._seals.dump(self._messages[:], dump)

    def take(self) -> list[Payload] | None:
        """The changes that no call has recorded yet, if there are any."""
        old, self._on_record = self._on_record or [], self._seals.dump(self._messages[:], dump)
        edits = edits_between(old, self._on_record)
        return None if edits == [KEEP_ALL] else copy_of(edits)

    def repeat(self, edits: list[Payload]) -> None:
        if self._on_record is not None:
            self._on_record = edited(self._on_record[:], edits)
        validate = ai.ModelMessagesTypeAdapter.validate_python
        loaded = [e | {"add": validate(copy_of(e["add"]))} if "add" in e else e for e in edits]
        self._messages[:] = edited(self._messages[:], loaded)
