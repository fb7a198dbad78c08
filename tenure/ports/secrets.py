"""Secrets, which settings, policies and MCP servers hold by a reference such as `env:NAME`."""

import re
from collections.abc import Callable
from typing import Protocol, TypeAlias

RevealSecret: TypeAlias = Callable[[str], str]
"""Gives the secret that a reference names just now, or raises `CannotStart`. It may block."""


class Secrets(Protocol):
    """Looks secrets up. It is called from threads, at each use of a secret, and may block."""

    def reveal(self, reference: str) -> str | None:
        """The secret that `KIND:NAME` refers to, or None if this adapter knows no such kind.

        It raises if it knows the kind and cannot get the secret.
        """


def is_reference(text: str) -> bool:
    """Whether `text` has the form `KIND:NAME`, and is not a URL."""
    return re.match(r"file:.|[a-z][a-z0-9_-]{0,31}:(?!//).", text) is not None
