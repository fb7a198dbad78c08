"""Messages on their way to one host. A call to Ray is dear, so each takes all that is waiting."""

from __future__ import annotations

import asyncio
import threading
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError

from tenure.adapters.ray.bus import MESSAGE_MAX

_WAITING_BYTES_MAX = 2 * MESSAGE_MAX


class Outbox:
    """Any thread may put. The loop that made it takes."""

    def __init__(self) -> None:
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
        with self._lock:
            self._filled.clear()
            messages, self._messages, self._size = self._messages, [], 0
        return messages


class Line(Outbox):
    """To a shard. Ray keeps no order among an async actor's calls, so one is out at a time."""

    def __init__(self, shard: Any, host: str) -> None:
        super().__init__()
        self.shard = shard
        self._task = asyncio.create_task(self._carry(host))

    def close(self) -> None:
        self._task.cancel()

    async def _carry(self, host: str) -> None:
        while True:
            messages = await self.take()
            with suppress(RayError):  # What is not acknowledged, its sender sends again.
                await self.shard.hear.remote(host, messages)
