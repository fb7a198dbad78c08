"""Agent frameworks and front-end protocols. Most modules need the extra of their own name."""

from __future__ import annotations

from contextlib import AbstractContextManager

from tenure import extras
from tenure.integrations.conversation import current_turn
from tenure.kernel.errors import UnsupportedCapability

__all__ = ["current_turn"]


def needs_extra(extra: str) -> AbstractContextManager[None]:
    return extras.importing(extra, "This integration needs", UnsupportedCapability)
