"""The times at which a session's sleeps, timers and approvals fall due."""

from __future__ import annotations

from collections.abc import Mapping
from heapq import heapify, heappop, heappush


class Deadlines:
    """Times by call id. Finding the earliest costs the same however many there are."""

    __slots__ = ("_heap", "by_call")

    def __init__(self, by_call: Mapping[str, float] | None = None) -> None:
        self.by_call = dict(by_call or {})
        self._heap = [(due, id) for id, due in self.by_call.items()]
        heapify(self._heap)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Deadlines) and self.by_call == other.by_call

    def add(self, id: str, due: float) -> None:
        self.by_call[id] = due
        heappush(self._heap, (due, id))

    def discard(self, id: str) -> None:
        self.by_call.pop(id, None)

    def clear(self) -> None:
        self.by_call.clear()
        self._heap.clear()

    def earliest(self) -> tuple[float, str] | None:
        heap = self._heap
        while heap and self.by_call.get(heap[0][1]) != heap[0][0]:
            heappop(heap)
        return heap[0] if heap else None
