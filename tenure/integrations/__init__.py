"""Agent frameworks and front-end protocols. Each module needs the extra of its own name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tenure.integrations.conversation import current_turn
from tenure.kernel.errors import UnsupportedCapability

__all__ = ["current_turn"]


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps a module's imports, so that a missing library gives the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as missing:
        raise UnsupportedCapability(
            f"This needs the module {missing.name!r}, which is not installed.",
            f"In Tenure's folder, run: pip install '.[{extra}]'",
        ) from missing
