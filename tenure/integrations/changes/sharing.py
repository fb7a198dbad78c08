"""Containers that several sessions are given, such as a global cache.

A call records its own edits to one, marked `"shared"`, and never those of another session. A replay
after a restart makes them again, unless the process knows of a later write to that place.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from tenure.integrations.changes.shapes import Kind, Shape, shapes_in
from tenure.kernel.events import Payload
from tenure.kernel.identity import digest
from tenure.turn.turn import Turn

_WRITES_REMEMBERED = 10_000
_ANYWHERE = ""
_CONTAINERS = (Kind.MAPPING, Kind.SEQUENCE, Kind.SET, Kind.OBJECT)

_lock = threading.RLock()  # The collector may close a lost turn, which then leaves, at any point.
_sharers: WeakSet[_Sharer] = WeakSet()
"""Those of the turns that are in memory."""
_writes: OrderedDict[tuple[int, str], tuple[int, object]] = OrderedDict()
"""The tick of the latest write to each place. Its container is held, to keep its id taken."""


class _Sharer:
    """One turn's containers, and the turns of other sessions that have some of them too."""

    def __init__(self, turn: Turn, running: Sequence[Any]) -> None:
        """`running` is the live list of the turn's tracked calls whose function is running."""
        self._session, self._attempt = turn.session_id, turn._attempt
        self._running = running
        self._given: dict[int, object] = {}
        """By id. Each is held here, so that its id stays its own."""
        self.shared: set[int] = set()
        """The ids of those that another session was given too."""
        self.peers: WeakSet[_Sharer] = WeakSet()
        self.has_left = False
        self._stirs = 0
        """How often a peer has come, gone, or run a step of a call."""
        self._then: object = self._standstill()

    def add(self, shape: Shape) -> None:
        given = {id(each.value): each.value for _, each in shapes_in(shape) if _can_change(each)}
        with _lock:
            self._given |= given
            for other in list(_sharers):
                both = given.keys() & other._given.keys()
                if both and other._session != self._session:
                    for one, peer in ((self, other), (other, self)):
                        one.shared |= both
                        one.peers.add(peer)
                    other._stirs += 1
            _sharers.add(self)
        self._then = None

    def leave(self) -> None:
        """Its turn has ended or left memory. If a call of it runs on, it stays until that ends."""
        self.has_left = True
        if self._running:
            return
        with _lock:
            _sharers.discard(self)
            for peer in list(self.peers):
                peer.peers.discard(self)
                peer._stirs += 1

    def stir(self) -> None:
        """Tells the peers that this turn's code is running."""
        for peer in self._peers() if self.shared else ():
            peer._stirs += 1

    def had_it_alone(self, in_step: bool) -> bool:
        """Whether no other session's code has run since the last time that this was asked.

        `in_step` says that the event loop has run nothing else meanwhile.
        """
        if not self.shared:
            return True
        then, self._then = self._then, self._standstill()
        if in_step:
            return not any(map(self._runs_beside, self._peers()))
        return then is not None and then == self._then

    def _standstill(self) -> object:
        """The calls that the peers wait in, or None if any of them may be running its own code."""
        waits = set[object]()
        for peer in self._peers():
            calls = list(peer._attempt.activity.calls)
            is_at_work = peer._running and peer._attempt.activity.busy
            if not calls or is_at_work or self._runs_beside(peer):
                return None
            waits.update(calls)
        return self._stirs, waits

    def _in_background(self) -> bool:
        return any(call.in_background for call in self._running)

    def _runs_beside(self, peer: _Sharer) -> bool:
        return peer._in_background() or peer._attempt.runner.loop is not self._attempt.runner.loop

    def _peers(self) -> list[_Sharer]:
        with _lock:
            return list(self.peers)


def _can_change(shape: Shape) -> bool:
    return shape.kind in _CONTAINERS and not isinstance(shape.value, tuple | frozenset)


def is_known(container: object) -> bool:
    """An edit has no mark if it was made before a second session came."""
    return (id(container), _ANYWHERE) in _writes


def is_latest(edit: Payload, container: object) -> bool:
    """Whether no later write to the edit's place is known. If so, it is now the latest."""
    tick: int = edit.get("shared") or edit["tick"]
    place = id(container), digest([edit["key"], tick if edit["verb"] == "insert" else None])
    with _lock:
        if place in _writes and _writes[place][0] >= tick:
            return False
        for each in (place, (id(container), _ANYWHERE)):
            _writes[each] = tick, container
            _writes.move_to_end(each)
        while len(_writes) > _WRITES_REMEMBERED:
            _writes.popitem(last=False)
    return True
