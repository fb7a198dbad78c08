"""Secrets, which settings hold by reference."""

from collections.abc import Callable
from typing import TypeAlias

RevealSecret: TypeAlias = Callable[[str], str]
"""Gives the value that `env:NAME` or `file:PATH` refers to just now. Other text is itself."""
