"""What a node or a tool changes in the graph's state in place, as by `state["notes"].append(x)`."""

from __future__ import annotations

from collections.abc import Collection
from copy import copy
from functools import partial
from itertools import compress
from operator import not_
from typing import Any
from uuid import uuid4

from langchain_core.messages import BaseMessage

from tenure.integrations.changes.edits import Difference, Replayer
from tenure.integrations.changes.seals import Seal, Seals, sealed, starts_with
from tenure.integrations.changes.shapes import Shape, completed, snapshot
from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Payload


class _Edits:
    """A graph's state with a snapshot of it, to find or undo what a call changes in place.

    The snapshot leaves out the sealed messages, until something turns out to have changed.
    """

    def __init__(self, state: Any, untracked: Collection[str], seals: Seals) -> None:
        self._state, self._roots = state, _roots(state, untracked)
        self._messages = messages_in(state) or []
        self._intact = partial(seals.intact, self._messages) if self._messages else dict
        self._of_noted = self._intact()
        self._of_rest = _seal_rest(fields_of(state).get("messages"), self._of_noted)
        self._sealed = self._of_noted | {id(seal.value): seal for seal in self._of_rest}
        self._before = snapshot(self._roots, self._sealed)

    def made(self, name: str) -> list[Payload]:
        if self._state is None or (self._of_rest and self._is_unchanged()):
            return []
        for message in messages_in(self._state) or ():
            if isinstance(message, BaseMessage) and not message.id:
                message.id = str(uuid4())
        if self._is_unchanged():
            return []
        edits, problems = _between(self._whole_before(), snapshot(self._roots))
        if problems:
            raise InvalidArgument(
                f"{name!r} has run, but its change to {problems[0]}, cannot be recorded.",
                "Keep only data in the state, or give that key an UntrackedValue channel.",
            )
        return edits

    def undo(self) -> None:
        if not self._is_unchanged():
            Replayer(self._roots).apply(
                _between(snapshot(self._roots), self._whole_before())[0], []
            )
            self._before = snapshot(self._roots)

    def _is_unchanged(self) -> bool:
        """Whether the seals show that nothing has changed. Without any, it is not known."""
        is_intact = self._sealed and all(map(Seal.is_intact, self._of_rest))
        is_intact = is_intact and starts_with(messages_in(self._state) or [], self._messages)
        if not (is_intact and self._intact() == self._of_noted):
            return False
        return not any(_between(self._before, snapshot(self._roots, self._sealed)))

    def _whole_before(self) -> Shape:
        if seals := self._sealed.values():
            pairs = (pair for seal in seals for pair in zip(seal.parts, seal.copies, strict=True))
            self._before = completed(self._before, {id(part): copy for part, copy in pairs})
            self._sealed = {}
        return self._before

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


def _seal_rest(messages: Any, noted: dict[int, Seal]) -> list[Seal]:
    """Seals on a list and on its messages that no note has yet, or none if one cannot have any."""
    if type(messages) is not list or not messages:
        return []
    rest = compress(messages, map(not_, map(noted.get, map(id, messages))))
    # One with no id is yet to be given one, which is a change to record.
    seals = [sealed(each, None) if getattr(each, "id", True) else None for each in rest]
    return [Seal(messages, None, [messages]), *filter(None, seals)] if all(seals) else []


def _roots(state: Any, untracked: Collection[str]) -> dict[str, object]:
    """The channels' values to watch. The object that holds them is the node's own."""
    return {"state": {k: v for k, v in fields_of(state).items() if k not in untracked}}


def _between(old: Shape, new: Shape) -> tuple[list[Payload], list[str]]:
    found = Difference(old, new)
    return [edit | {"tick": 0} for edit, _ in found.edits], found.problems
