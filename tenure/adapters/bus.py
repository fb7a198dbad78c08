"""What every bus does with a message that has arrived."""

from __future__ import annotations

from collections.abc import Callable

from tenure import logs


def deliver(hear: Callable[[bytes], None], message: bytes) -> None:
    """One message that its listener cannot take must not stop the others."""
    try:
        hear(message)
    except Exception as error:
        logs.error("bus.listener_failed", exc_info=error)
