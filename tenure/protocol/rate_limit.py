"""Limits that share the server's one event loop among callers, and among subscriptions."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Hashable

BURST_SECONDS = 5

_CALLERS_MAX = 100_000
_NOTIFICATIONS_PER_ROUND = 64
_WOKEN_PER_ROUND = 8


class RateLimiter:
    """A token bucket for each caller, which allows a burst of `BURST_SECONDS` at the rate."""

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self._paid_until: dict[Hashable, float] = {}

    def admits(self, caller: Hashable) -> bool:
        now = time.monotonic()
        paid_until = max(now, self._paid_until.get(caller, now)) + 1 / self.rate
        if paid_until > now + BURST_SECONDS + 1e-6:
            return False
        if len(self._paid_until) >= _CALLERS_MAX:
            self._paid_until.clear()
        self._paid_until[caller] = paid_until
        return True

    def refund(self, caller: Hashable) -> None:
        if caller in self._paid_until:
            self._paid_until[caller] -= 1 / self.rate


class NotificationPacer:
    """Limits the notifications in each round of the event loop, so that they cannot starve calls.

    Subscriptions past the limit wait their turn, and each then sends what has piled up for it.
    """

    def __init__(self) -> None:
        self._passed = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._counting = False

    async def enter(self) -> None:
        if self._passed >= _NOTIFICATIONS_PER_ROUND:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            await turn
        self._passed += 1
        if not self._counting:
            self._counting = True
            asyncio.get_running_loop().call_soon(self._next_round)

    def _next_round(self) -> None:
        self._passed = 0
        for _ in range(min(_WOKEN_PER_ROUND, len(self._waiting))):
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
        self._counting = bool(self._waiting)
        if self._counting:
            asyncio.get_running_loop().call_soon(self._next_round)
