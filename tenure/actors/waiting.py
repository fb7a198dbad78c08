"""The suspended turns that are still in memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable

from tenure.kernel.events import SessionKey


class WaitingTurns:
    """Holds at most `max_waiting`. The one that has waited longest leaves first."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._evict: OrderedDict[SessionKey, Callable[[], None]] = OrderedDict()

    def add(self, key: SessionKey, evict: Callable[[], None]) -> None:
        self._evict[key] = evict
        if len(self._evict) > self._size:
            self._evict.popitem(last=False)[1]()

    def discard(self, key: SessionKey) -> None:
        self._evict.pop(key, None)
