"""Messages on their way to one host. A call to Ray is slow, so each takes all that are waiting."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from math import inf
from typing import Any, TypeAlias

MESSAGE_MAX = 8 * 1024 * 1024
"""Larger messages go through the store, so that none can fill a node's object store."""
SUSPECT_SECONDS = 5.0
_WAITING_BYTES_MAX = 2 * MESSAGE_MAX

Gather: TypeAlias = Callable[[], Awaitable[object]]
"""Waits for as long as more messages are worth waiting for."""


class MessageBatcher:
    """A bounded queue that is emptied whole. Any thread may put; the loop that made it takes."""

    def __init__(self, gather: Gather | None = None) -> None:
        self._gather = gather
        self._loop, self._filled = asyncio.get_running_loop(), asyncio.Event()
        self._lock = threading.Lock()
        self._messages: list[bytes] = []
        self._size = 0

    def put(self, message: bytes) -> bool:
        """Says whether there was room."""
        with self._lock:
            if self._size + len(message) > _WAITING_BYTES_MAX:
                return False
            self._size += len(message)
            self._messages.append(message)
            if len(self._messages) == 1:
                self._loop.call_soon_threadsafe(self._filled.set)
        return True

    async def take(self) -> list[bytes]:
        await self._filled.wait()
        if self._gather:
            await self._gather()
        with self._lock:
            self._filled.clear()
            messages, self._messages, self._size = self._messages, [], 0
        return messages


class ShardSender(MessageBatcher):
    """Sends to a shard, one call at a time: Ray keeps no order among an async actor's calls."""

    def __init__(self, shard: Any, host: str, gather: Gather | None = None) -> None:
        super().__init__(gather)
        self.shard = shard
        self._called_at, self._failed_at = inf, -inf
        self._task = asyncio.create_task(self._send_batches(host))

    def is_healthy(self) -> bool:
        """False while a call is overdue, and soon after one failed. The fallback is used then."""
        return self._failed_at < time.monotonic() - SUSPECT_SECONDS < self._called_at

    def put(self, message: bytes) -> bool:
        return self.is_healthy() and super().put(message)

    def close(self) -> None:
        self._task.cancel()

    async def _send_batches(self, host: str) -> None:
        while True:
            messages = await self.take()
            self._called_at = time.monotonic()
            try:
                await self.shard.deliver.remote(host, messages)
            except Exception:  # What is not acknowledged, its sender sends again.
                self._failed_at = time.monotonic()
            self._called_at = inf
