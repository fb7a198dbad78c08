"""Containers that several sessions are given, such as a global cache.

A call records its own edits to one, marked `"shared"`, and never those of another session. A replay
after a restart makes them again, unless the process knows of a later write to that place.
"""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from tenure.integrations.changes.shapes import CONTAINERS, Kind, Shape, shapes_in
from tenure.kernel.events import Payload
from tenure.kernel.identity import digest
from tenure.turn.turn import Turn

_WRITES_REMEMBERED = _LEFT_REMEMBERED = 10_000
_ANYWHERE, _INSERT = "", "insert:"

_lock = threading.RLock()  # The collector may close a lost turn, which then leaves, at any point.
_turns: WeakSet[_SharedData] = WeakSet()
"""Those of the turns that are in memory."""
_writes: OrderedDict[tuple[int, str], tuple[int, object]] = OrderedDict()
"""The tick of the latest write to each place. Its container is held, to keep its id taken."""
_left_behind: OrderedDict[int, tuple[object, str | None]] = OrderedDict()
"""The containers of turns that changed data and are gone, by id, each with its one session.

A turn that is given one later shares it with that session, although they never ran at once.
"""


class _SharedData:
    """One turn's containers, and the turns of other sessions that have some of them too."""

    def __init__(self, turn: Turn, running: Sequence[Any]) -> None:
        """`running` is the tracker's own list of the calls whose function is running."""
        self._session, self._attempt = turn.session_id, turn._attempt
        self._running = running
        self._given: dict[int, object] = {}
        """By id. Each is held here, so that its id stays its own."""
        self.shared: set[int] = set()
        """The ids of those that another session was given too."""
        self.peers: WeakSet[_SharedData] = WeakSet()
        self.has_left = False
        self._peer_events = 0
        """How often a peer has come, gone, or run a step of a call."""
        self._last_waits: object = self._peer_waits()

    def add(self, shape: Shape) -> None:
        """Registers the containers in a snapshot, and finds the sessions that have them too."""
        given = {id(each.value): each.value for _, each in shapes_in(shape) if _can_change(each)}
        with _lock:
            self._given |= given
            inherited = given.keys() & _left_behind.keys()
            self.shared |= {id for id in inherited if _left_behind[id][1] != self._session}
            for other in list(_turns):
                both = given.keys() & other._given.keys()
                if both and other._session != self._session:
                    for one, peer in ((self, other), (other, self)):
                        one.shared |= both
                        one.peers.add(peer)
                    other._peer_events += 1
            _turns.add(self)
        self._last_waits = None

    def leave(self, changed: Shape | None) -> None:
        """Unregisters a turn that has ended or left memory, once none of its calls is running.

        `changed` is its data, if a call has changed any.
        """
        self.has_left = True
        if changed:
            self._leave_behind(changed)
        if self._running:
            return
        with _lock:
            _turns.discard(self)
            for peer in list(self.peers):
                peer.peers.discard(self)
                peer._peer_events += 1

    def _leave_behind(self, data: Shape) -> None:
        containers: list[object] = []
        for root in data.items.values():
            _add_plain(root, containers)
        with _lock:
            _forget_unused()
            for each in reversed(containers):
                _left_behind[id(each)] = each, None if id(each) in self.shared else self._session
                _left_behind.move_to_end(id(each))
            while len(_left_behind) > _LEFT_REMEMBERED:
                _left_behind.popitem(last=False)

    def note_activity(self) -> None:
        """Tells the peers that this turn's code is running."""
        for peer in self._peers() if self.shared else ():
            peer._peer_events += 1

    def was_undisturbed(self, in_step: bool) -> bool:
        """Whether no other session's code has run since the last time that this was asked.

        `in_step` says that the event loop has run nothing else meanwhile.
        """
        if not self.shared:
            return True
        then, self._last_waits = self._last_waits, self._peer_waits()
        if in_step:
            return not any(map(self._runs_beside, self._peers()))
        return then is not None and then == self._last_waits

    def _peer_waits(self) -> object:
        """The calls that the peers wait in, or None if any of them may be running its own code."""
        waits = set[object]()
        for peer in self._peers():
            calls = list(peer._attempt.activity.calls)
            is_at_work = peer._running and peer._attempt.activity.busy
            if not calls or is_at_work or self._runs_beside(peer):
                return None
            waits.update(calls)
        return self._peer_events, waits

    def _in_background(self) -> bool:
        return any(call.in_background for call in self._running)

    def _runs_beside(self, peer: _SharedData) -> bool:
        return peer._in_background() or peer._attempt.env.loop is not self._attempt.env.loop

    def _peers(self) -> list[_SharedData]:
        with _lock:
            return list(self.peers)


def _can_change(shape: Shape) -> bool:
    return shape.kind in CONTAINERS and not isinstance(shape.value, tuple | frozenset)


def _add_plain(shape: Shape, found: list[object]) -> bool:
    """Adds the containers of nothing but data, innermost first, so that no client is kept open."""
    inside = [
        _add_plain(item, found) for item in shape.items.values() if item.kind is not Kind.LEAF
    ]
    is_plain = shape.kind in CONTAINERS and not shape.is_client and all(inside)
    if is_plain and _can_change(shape):
        found.append(shape.value)
    return is_plain


def _forget_unused() -> None:
    """Drops containers that no one else holds. A dict has no weak reference to tell that."""
    alone = (object(), None)
    unused = sys.getrefcount(alone[0])
    for id in list(_left_behind):
        if id in _left_behind and sys.getrefcount(_left_behind[id][0]) <= unused:
            del _left_behind[id]


def is_known(container: object) -> bool:
    """Whether a shared write has touched it. Its earlier edits are not marked `"shared"`."""
    return (id(container), _ANYWHERE) in _writes


def is_latest(edit: Payload, container: object) -> bool:
    """Whether no later write to the edit's place is known. If so, it is now the latest."""
    tick = _tick_of(edit)
    key = f"{_INSERT}{edit['key']}:{tick}" if edit["verb"] == "insert" else digest(edit["key"])
    place = id(container), key
    with _lock:
        if place in _writes and _writes[place][0] >= tick:
            return False
        for each in (place, (id(container), _ANYWHERE)):
            _writes[each] = tick, container
            _writes.move_to_end(each)
        while len(_writes) > _WRITES_REMEMBERED:
            _writes.popitem(last=False)
    return True


def inserted_after(edit: Payload, items: object) -> int:
    """How many of a list's items were added later than the edit, and so belong behind its item."""
    with _lock:
        return sum(
            owner == id(items) and key.startswith(_INSERT) and tick > _tick_of(edit)
            for (owner, key), (tick, _) in list(_writes.items())
        )


def _tick_of(edit: Payload) -> int:
    return int(edit.get("shared") or edit["tick"])
