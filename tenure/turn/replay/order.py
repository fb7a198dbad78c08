"""The one order in which results reach the agent."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from enum import Enum, auto
from heapq import heappop, heappush
from typing import TypeAlias

from tenure.kernel.events import Payload
from tenure.turn.record import Place

CANCEL, CANCEL_REST = "cancel", "cancel the rest"
"""The two steps of a cancel, which have places as results do."""

HandOver: TypeAlias = Callable[[], None]


class Next(Enum):
    """What follows a try at handing a result over."""

    GO_ON = auto()
    WAIT = auto()
    """Something that is under way may yet help."""
    IDLE = auto()
    """Only the session can help."""


class NotYet(Exception):
    """A `HandOver` raises this to keep its result where it is."""


class Order:
    """A result is *expected* once it is committed, and *offered* once the agent waits for it.

    The order is the log's. Where changed code forces another, `moved` hears of the new place, so
    that later replays take the same.
    """

    def __init__(self, attempt: int, moved: Callable[[str, Payload], None]) -> None:
        self._attempt, self._moved = attempt, moved
        self.places: dict[str, Place] = {}
        self.offered: dict[str, HandOver] = {}
        self._heap: list[tuple[Place, str]] = []
        self._placeless: OrderedDict[str, None] = OrderedDict()
        self._last_ones: set[str] = set()
        self._new: dict[str, Place] = {}
        """Offered results that were committed during this attempt, or made ahead."""
        self._new_heap: list[tuple[Place, str]] = []
        self._ahead: set[str] = set()
        self._repeats: dict[str, Place] = {}
        """Skipped results, and those for a step's next try. They keep order, and hold up none."""
        self._offered_again: list[tuple[Place, str]] = []
        self.reached: Place = (0,)
        self.last = ""
        """The result that was handed over last."""
        self._moves = 0
        self._last_move: Place = ()

    def expect(self, id: str, place: Place, *, ahead: bool = False) -> None:
        """A call that was made `ahead` of results on record may belong before them."""
        if place <= max(self.reached, self._last_move):
            self._repeats[id] = place
            return
        self.places[id] = place
        if ahead:
            self._ahead.add(id)
        heappush(self._heap, (place, id))

    def expect_last(self, id: str) -> None:
        """A result that no earlier attempt gave a place comes after all that they handed over."""
        self._last_ones.add(id)

    def offer(self, id: str, hand_over: HandOver) -> None:
        self.offered[id] = hand_over
        if id in self._repeats:
            heappush(self._offered_again, (self._repeats.pop(id), id))
        elif id not in self.places:
            self._placeless[id] = None
        elif self.places[id][0] > self._attempt or id in self._ahead:
            self._new[id] = self.places[id]
            heappush(self._new_heap, (self.places[id], id))

    def drop(self, id: str) -> None:
        for ids in (self.places, self.offered, self._placeless, self._new, self._repeats):
            ids.pop(id, None)

    def head(self) -> str | None:
        return _first(self._heap, self.places)

    def replaying(self) -> bool:
        """Whether results from before this attempt are still to be handed over."""
        head = self.head()
        return head is not None and self.places[head][0] < self._attempt

    def passed(self, id: str, seq: int) -> None:
        """A result was handed over that had no other to wait for."""
        self.reached, self.last = (seq,), id

    def first_new(self) -> str | None:
        """The first in the log, whatever the order in which the agent has asked for them."""
        return _first(self._new_heap, self._new)

    def advance(self) -> bool:
        """Hands over the next result, if the agent is waiting for it."""
        while self._offered_again:
            id = self._offered_again[0][1]
            if waited_for := id in self.offered:
                self._hand_over(id)
            heappop(self._offered_again)
            if waited_for:
                return True
        head = self.head()
        if head in self.offered:
            place = self.places[head]
            self._hand_over(head)
            self.reached = max(self.reached, place)
        elif due := next(filter(self._is_due, self._placeless), None):
            self.bring_forward(due)
        else:
            return False
        return True

    def _is_due(self, placeless: str) -> bool:
        return not (placeless in self._last_ones and self.replaying())

    def bring_forward(self, id: str) -> None:
        """Hands a result over now. It goes before whatever earlier attempts moved to this point."""
        self._hand_over(id)
        self._moves += 1
        self._last_move = (*self.reached, -self._attempt, self._moves)
        self._moved(id, {"place": list(self._last_move)})

    def unplace(self, id: str) -> None:
        self._moved(id, {"place": None})
        self.drop(id)

    def skip(self, is_wanted: Callable[[str], bool]) -> None:
        """Goes past the results that no one waits for, up to the first that someone does or may.

        They keep their places, in case the earlier code comes back.
        """
        while (head := self.head()) is not None and not (head in self.offered or is_wanted(head)):
            self._moved(head, {"skipped": True})
            self.set_aside(head)

    def set_aside(self, id: str) -> None:
        """A skipped result holds up no other. If it is asked for after all, it keeps its order."""
        place = self.places[id]
        self.drop(id)
        self._repeats[id] = place

    def _hand_over(self, id: str) -> None:
        self.offered[id]()
        self.last = id
        self.drop(id)


def _first(heap: list[tuple[Place, str]], places: dict[str, Place]) -> str | None:
    """The id with the earliest of these places. The heap may still hold others, which it drops."""
    while heap and places.get(heap[0][1]) != heap[0][0]:
        heappop(heap)
    return heap[0][1] if heap else None
