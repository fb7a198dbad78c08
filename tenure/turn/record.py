"""An attempt's copy of its turn's record."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TypeAlias

from tenure.kernel.events import Payload
from tenure.kernel.model import FAILED, SPEND, TIMER, Call
from tenure.kernel.transaction import AttemptSpec

Place: TypeAlias = tuple[int, ...]
"""The seq of a result's event. One that was moved has the place it follows, and two more."""

CALLS_MAX = 1_000_000


class Record:
    """The calls that a turn has on record, and the marks on them.

    Each time that the agent asks for a call has an id of its own. Most are the id of a `Call`. One
    that joined an earlier call, or a step that was abandoned before it had a result, has only a
    mark.
    """

    def __init__(self, spec: AttemptSpec) -> None:
        self.calls, self.marks, self._attempt = spec.calls, spec.marks, spec.attempt
        self.children: dict[str | None, dict[str, None]] = {}
        """The ids that were asked for inside each call. Those of the agent itself are at None."""
        for call in self.calls.values():
            self._index(call)
        for id, mark in self.marks.items():
            self._index_mark(id, mark)

    @cached_property
    def joiners(self) -> dict[str, list[str]]:
        return {}

    def target(self, id: str) -> Call | None:
        """The call whose result this id gets."""
        mark = self.marks.get(id)
        return self.calls.get(mark.get("joins", id) if mark else id)

    def task_of(self, id: str) -> str | None:
        if id in self.marks and "task" in self.marks[id]:
            return str(self.marks[id]["task"])
        return call.task if (call := self.calls.get(id)) else None

    def place_of(self, id: str, call: Call) -> Place | None:
        """Where a finished call's result is handed over. None means as soon as it is asked for."""
        mark = self.marks.get(id, {})
        if "place" in mark:
            return mark["place"] and tuple(mark["place"])
        return (call.changed,) if id == call.id else (call.changed, 0)

    def is_ahead(self, call: Call) -> bool:
        """Whether a call's result may belong before those that were on record when it was made.

        It does not if a replay has since got through all of those without it.
        """
        return call.spec.ahead and call.seq > self._caught_up_at

    @cached_property
    def _caught_up_at(self) -> int:
        calls = filter(is_asked_for, self.calls.values())
        seqs = (call.seq for call in calls if not call.spec.ahead and call.kind != TIMER)
        return max((seq for seq in seqs if seq < self._attempt), default=0)

    def abandoned_after(self, id: str) -> str | None:
        return self.marks[id].get("abandoned") if id in self.marks else None

    def superseded(self, id: str) -> bool:
        """In stored format 1, a step's next try made a failed call again under the next id."""
        call, (family, _, number) = self.calls.get(id), id.rpartition(".")
        if call is None or call.task is not None or call.status != FAILED:
            return False
        return f"{family}.{int(number) + 1}" in self.calls

    def inside(self, id: str) -> Iterator[Call]:
        """The calls that were made directly inside a call."""
        return filter(None, map(self.calls.get, self.children.get(id, ())))

    # ---- What the attempt adds ----

    def keep(self, call: Call) -> Call:
        """A reply can arrive after the directive of a later change, so the later record wins."""
        known = self.calls.get(call.id)
        if known is not None and known.changed > call.changed:
            return known
        self.calls[call.id] = call
        if call.spec.inside:
            self._index(call)
        return call

    def mark(self, id: str, facts: Payload) -> None:
        self.marks[id] = self.marks.get(id, {}) | facts
        self._index_mark(id, facts)

    def _index(self, call: Call) -> None:
        if is_asked_for(call):
            self.children.setdefault(call.parent, {})[call.id] = None

    def _index_mark(self, id: str, mark: Payload) -> None:
        if "task" in mark:
            parent = mark["inside"][-1] if "inside" in mark else None
            self.children.setdefault(parent, {})[id] = None
        if "joins" in mark:
            self.joiners.setdefault(mark["joins"], []).append(id)


def is_asked_for(call: Call) -> bool:
    """Not so a detached call, or a charge for the turn's time or for what its children spend."""
    if call.spec.detached:
        return False
    return call.kind != SPEND or (call.name == SPEND and not call.spec.for_session)
