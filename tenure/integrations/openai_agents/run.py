"""The state of one call of the SDK's runner."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import agents as sdk

from tenure.integrations.context import setting
from tenure.integrations.conversation import current_conversation
from tenure.kernel.events import Json

Agent = sdk.Agent[Any]

current: ContextVar[_Run] = ContextVar("tenure_openai_agents_run")


@dataclass
class _Run:
    """The turn's own run, or a sub-agent's. The copies of models and tools find it in `current`."""

    stream: bool
    config: sdk.RunConfig = field(default_factory=sdk.RunConfig)
    top: Agent | None = None
    """The agent that `durable` was given. A sub-agent's run has none."""
    check_marks: Callable[[list[sdk.Tool]], None] | None = None
    """Refuses a misspelt mark, once `top` has listed its tools."""
    installed: list[sdk.Tool] = field(default_factory=list)
    client_tools: list[sdk.Tool] = field(default_factory=list)

    copies: dict[int, tuple[object, Any]] = field(default_factory=dict)
    """By the id of each agent and tool: itself, which keeps the id taken, and its copy."""
    agent: Agent | None = None
    """The copy that is answering, with its `context` and its `tools`."""
    context: Any = None
    tools: list[sdk.Tool] = field(default_factory=list)
    listed: dict[int, list[Json]] = field(default_factory=dict)
    """The tools that each MCP server listed last, by its id."""
    answer: list[Json] = field(default_factory=list)
    """The items of the model's latest answer."""
    edits: dict[str, Json] = field(default_factory=dict)
    """The arguments that a person gave with an approval, by call id."""
    delegated: set[str] = field(default_factory=set)
    """The ids of the `as_tool` calls whose agent has started."""

    requests: int = 0
    """How often it has come to ask a model."""
    steering: list[tuple[Json, Json]] = field(default_factory=list)
    """Each message that steered the run, after the item that it followed."""
    unchecked: int = 0
    """How many input guardrails have yet to pass."""
    held: list[str] = field(default_factory=list)
    """Answers that listeners may not see until the guardrails have passed."""

    def entered(self) -> AbstractContextManager[None]:
        return setting(current, self)

    @property
    def holds_text(self) -> bool:
        checks_output = self.config.output_guardrails or (
            self.agent and self.agent.output_guardrails
        )
        return bool(self.unchecked or checks_output)

    def release_text(self) -> None:
        while self.held:
            current_conversation().say_whole(self.held.pop(0))

    def steered(self, items: list[Json]) -> list[Json]:
        """The items with the steering messages put in, of which the SDK knows nothing."""
        items = list(items)
        for before, message in self.steering:
            found = (at for at in range(len(items), 0, -1) if items[at - 1] == before)
            items.insert(next(found, len(items)), message)
        return items
