"""What a turn knows of tools and of admission, both of which its host provides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Action:
    """What an effect needs admission to, given as `turn.effect(..., action=)`.

    The policy knows the effect as `effect:NAME`. `requires` names guarantees that the resource must
    have. `precondition` is called just before the effect, and must return True.
    """

    resource: str | None = None
    requires: Sequence[str] = ()
    precondition: Callable[[], object] | None = None


class ToolInfo(Protocol):
    """A command that `turn.tool` can call, as a model needs to have it described."""

    @property
    def name(self) -> str: ...
    @property
    def model_name(self) -> str: ...
    @property
    def description(self) -> str: ...
    @property
    def parameters(self) -> dict[str, Any]: ...
    @property
    def output_schema(self) -> dict[str, Any] | None: ...
    @property
    def kind(self) -> str: ...
