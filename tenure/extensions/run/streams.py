"""Whom a call is for, and where its printed output goes."""

import asyncio
import os
from collections.abc import Sequence

from tenure.kernel.errors import PermissionDenied

KEPT_BYTES = 1 << 20


class Caller:
    """By default a turn: it has no terminal, and what a command prints is captured."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.streams: Sequence[int] = ()
        """The caller's own stdin, stdout and stderr, if it lends them."""
        self.cwd: str | None = None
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


class Capture:
    """Drains a pipe, a piece for each turn of the loop so that a flood starves nothing."""

    def __init__(self) -> None:
        self._source, self.descriptor = os.pipe()
        self._kept = bytearray()
        self.truncated = False
        os.set_blocking(self._source, False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._source, self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._source)
        for _ in range(32):  # all that a pipe can hold, but no more if a survivor is still writing
            if not self._read():
                break
        os.close(self._source)
        os.close(self.descriptor)

    @property
    def text(self) -> str:
        """The last `KEPT_BYTES` of it."""
        return self._kept.decode(errors="replace")

    def _read(self) -> bool:
        try:
            self._kept += os.read(self._source, 1 << 16)
        except BlockingIOError:
            return False
        if len(self._kept) > KEPT_BYTES:
            del self._kept[:-KEPT_BYTES]
            self.truncated = True
        return True
