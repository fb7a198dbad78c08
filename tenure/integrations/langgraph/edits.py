"""What a node or a tool changes in the graph's state in place, as by `state["notes"].append(x)`."""

from __future__ import annotations

from collections.abc import Collection
from copy import copy
from typing import Any
from uuid import uuid4

from langchain_core.messages import BaseMessage

from tenure.integrations.changes.edits import Difference, Replayer
from tenure.integrations.changes.shapes import Shape, snapshot
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Payload


class _Edits:
    """A graph's state with a snapshot of it, to find or undo what a call changes in place."""

    def __init__(self, state: Any, untracked: Collection[str]) -> None:
        self._state, self._roots = state, _roots(state, untracked)
        self._before = snapshot(self._roots)

    def made(self, name: str) -> list[Payload]:
        for message in messages_in(self._state) or ():
            if isinstance(message, BaseMessage):
                message.id = message.id or str(uuid4())
        edits, problems = _between(self._before, snapshot(self._roots))
        if problems:
            raise InvalidArgument(
                f"{name!r} has run, but its change to {problems[0]}, cannot be recorded.",
                "Keep only data in the state, or give that key an UntrackedValue channel.",
            )
        return edits

    def undo(self) -> None:
        Replayer(self._roots).apply(_between(snapshot(self._roots), self._before)[0], [])
        self._before = snapshot(self._roots)

    @staticmethod
    def channel_of(edit: Payload) -> Any:
        return edit["in"][1] if len(edit["in"]) > 1 else None

    @staticmethod
    def apply(state: Any, untracked: Collection[str], edits: list[Payload]) -> None:
        Replayer(_roots(state, untracked)).apply(edits, [])


def fields_of(state: Any) -> dict[str, Any]:
    """The channels in a state, which may be a dict, a model, a dataclass or a single value."""
    if isinstance(state, dict):
        return state
    names = getattr(type(state), "model_fields", None) or getattr(state, "__dataclass_fields__", ())
    return {name: getattr(state, name, None) for name in names} if names else {"": state}


def messages_in(state: Any) -> list[Any] | None:
    """A copy of the state's list of messages, which a node's appends do not change."""
    messages = fields_of(state).get("messages")
    return messages[:] if isinstance(messages, list) else None


def with_messages(state: Any, messages: list[Any]) -> Any:
    if isinstance(state, dict):
        return state | {"messages": messages}
    changed = copy(state)
    object.__setattr__(changed, "messages", messages)
    return changed


def _roots(state: Any, untracked: Collection[str]) -> dict[str, object]:
    """The channels' values to watch. The object that holds them is the node's own."""
    return {"state": {k: v for k, v in fields_of(state).items() if k not in untracked}}


def _between(old: Shape, new: Shape) -> tuple[list[Payload], list[str]]:
    found = Difference(old, new)
    return [edit | {"tick": 0} for edit, _ in found.edits], found.problems
