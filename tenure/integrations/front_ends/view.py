"""What an app lets a chat's user see and write."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

from tenure.kernel.errors import InvalidArgument
from tenure.kernel.events import Json, Payload

_GRAPH = "langgraph"
"""The key that has a graph's state. Those of its subgraphs begin with it and a space."""


@dataclass(frozen=True)
class View:
    """The keywords that every `respond` takes. Each list holds names, or patterns such as `*`."""

    staff: bool = False
    show_tools: Collection[str] = ()
    hide_tools: Collection[str] = ()
    show_reasoning: bool = False
    show_state: Collection[str] = ()
    client_state: Collection[str] = ()
    client_tools: Collection[str] = ("*",)

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> View:
        """Makes the view from `keywords`, and removes them from there."""
        names = [each.name for each in fields(cls) if each.name in keywords]
        return cls(**{name: keywords.pop(name) for name in names})

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if isinstance(each.default, bool):
                fits, hint = isinstance(value, bool), "Pass True or False."
            else:
                is_list = isinstance(value, Collection) and not isinstance(value, str)
                fits = is_list and all(isinstance(name, str) for name in value)
                hint = f'Pass a list of names, as in {each.name}=["one", "other"].'
            if not fits:
                raise InvalidArgument(f"{each.name} cannot be {value!r:.80}.", hint)

    def lists(self, tool: str) -> bool:
        """Whether the user learns that the tool was called."""
        return not _among(tool, self.hide_tools)

    def opens(self, tool: str) -> bool:
        """Whether the user sees the tool's arguments and result."""
        return _among(tool, self.show_tools)

    def readable(self, state: Payload, written: Payload) -> Payload | None:
        """The user's part of the state and of a graph's, or None if the app shares none."""
        patterns = [*self.show_state, *self.client_state]
        return _keys_among(state | state.get(_GRAPH, {}) | written, patterns) if patterns else None

    def writable(self, state: Json) -> Payload:
        return _keys_among(state, self.client_state) if isinstance(state, dict) else {}

    def accepted(self, tools: Iterable[Payload]) -> list[Payload]:
        return [tool for tool in tools if _among(tool["name"], self.client_tools)]


def _among(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _keys_among(state: Payload, patterns: Collection[str]) -> Payload:
    """No pattern reaches the keys in which the integrations keep their own records."""
    own = (key for key in state if not key.startswith("$") and key.partition(" ")[0] != _GRAPH)
    return {key: state[key] for key in own if _among(key, patterns)}
