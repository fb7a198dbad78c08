"""Whom a tool call is for."""

import asyncio
from collections.abc import Sequence

from tenure.kernel.errors import PermissionDenied


class ToolCaller:
    """Who is calling. By default it is a turn, which has no terminal, so output is captured."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.streams: Sequence[int] = ()
        """The caller's own stdin, stdout and stderr, if it lends them."""
        self.cwd: str | None = None
        self.session: str | None = None
        """The session whose MCP servers it uses, if its calls may overflow into others."""
        self.timeout: float | None = None
        self.binding: str | None = None
        """If set, the only release and settings that the caller means."""
        self.describes = self.may_build = self.has_slot = self.is_gone = False
        self.can_wait_for_consent = True
        self.waits_in_doubt = True
        """Whether the turn waits for a person to settle an uncertain effect."""
        self.cancelled: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def ask(self, question: str) -> str:
        raise no_one_to_ask(question)

    def progress(self, message: str, fraction: float | None) -> None:
        """Progress is for whoever watches; it is never stored."""


def no_one_to_ask(question: str) -> PermissionDenied:
    return PermissionDenied(
        f"The command must ask {question[:200]!r}, and there is no terminal to ask at.",
        "Run it at a terminal, or give the answer as an input.",
    )
