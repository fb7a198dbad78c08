"""Secrets, which settings hold by reference."""

from __future__ import annotations

from typing import Protocol


class Secrets(Protocol):
    def reveal(self, setting: str) -> str:
        """The value that `env:NAME` or `file:PATH` refers to just now. Other text is itself."""
