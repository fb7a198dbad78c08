"""Where a graph's code is running: in which graph run, and in which recorded call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from tenure.integrations.conversation import Conversation
from tenure.integrations.langgraph.early_notes import EarlyNotes
from tenure.kernel.events import Amounts, Json
from tenure.kernel.identity import digest

OUTERMOST = "langgraph"
"""The key of `turn.state` that has the outermost graph's state."""

current: ContextVar[_Scope | None] = ContextVar("tenure_langgraph_scope", default=None)


@dataclass
class _CallRun:
    """One run of a recorded call's function, and what its models have done."""

    may_act: bool
    """Whether it may use any tool: it is an effect, or a tool that the user has marked."""
    speaker: Conversation | None = None
    """Where its models' text is streamed to."""
    outer: _CallRun | None = None
    hosted: Collection[str] = ()
    tokens: Amounts = field(default_factory=dict)
    spoke: bool = False
    has_asked_a_model: bool = False


@dataclass(frozen=True)
class _PersistentGraph:
    """A graph whose state lasts from turn to turn, as one of its tasks sees it."""

    name: str
    read: Callable[[], dict[str, Any]]
    keys: Collection[str] | None = None
    """The channels that the subgraphs on the way to it give back, if there are any such graphs."""

    def through(self, outputs: Collection[str]) -> _PersistentGraph:
        return replace(self, keys=[key for key in outputs if self.keys is None or key in self.keys])


@dataclass(frozen=True)
class _Scope:
    """Where in the turn some code runs. Each graph, task and call has its own."""

    step_nodes: Collection[str]
    effect_nodes: Collection[str]
    place: tuple[Json, ...] = ()
    """The tasks of the outer graphs. It begins the key of a node's call."""
    path: str = ""
    """Names this place among all of the turn's. A node that is tried again has the same."""
    finished: dict[str, Json] = field(default_factory=dict)
    """By path, what must not be done again if LangGraph runs the code around it again."""
    running: _CallRun | None = None
    """The recorded call that this code is in. A graph's own loop and a tool wrapper have none."""
    enclosing: _CallRun | None = None
    """The call that this graph was started in."""
    persistent: tuple[_PersistentGraph, ...] = ()
    """The graphs that an update from here will reach."""
    editing: list[Any] = field(default_factory=list)
    """The calls that are under way side by side, and can change the state in place."""
    early_notes: EarlyNotes | None = None
    """If the outermost graph has a conversation."""
    _numbers: Iterator[int] = field(default_factory=count)

    def at(self, step: Json) -> _Scope:
        return replace(self, path=digest([self.path, step])[:16], _numbers=count())

    def at_task(self, task: list[Json]) -> _Scope:
        """The scope of a task, named by its superstep and path."""
        return replace(self.at(task), place=(*self.place, task))

    def next_number(self) -> int:
        return next(self._numbers)


def here() -> _Scope:
    scope = current.get()
    assert scope
    return scope
