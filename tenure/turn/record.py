"""An attempt's copy of its turn's record, and what the replay has still to ask for."""

from __future__ import annotations

from collections.abc import Iterator

from tenure.kernel.change import AttemptSpec
from tenure.kernel.events import Payload
from tenure.kernel.model import APPROVAL, CHILD, CLEARED, EFFECT, FAILED, SPEND, TIMER, Call
from tenure.turn.order import Place

CALLS_MAX = 1_000_000


class Record:
    """Each time that the agent asks for a call has an id of its own.

    Most are the id of a `Call`. One that joined an earlier call, or a step that was abandoned
    before it had a result, has only a mark.
    """

    def __init__(self, spec: AttemptSpec) -> None:
        self.calls, self.marks = spec.calls, spec.marks
        self.children: dict[str | None, dict[str, None]] = {}
        """The ids that were asked for inside each call. Those of the agent itself are at None."""
        self.joiners: dict[str, list[str]] = {}
        self.unclaimed: dict[str, None] = {}
        """Calls on record that this run has not asked for yet."""
        self.binding: dict[str, None] = {}
        """Those of them that bound the turn, and so hold back every new effect."""
        self.approvals: dict[str, dict[str, None]] = {}
        """Those of them that are approvals, by name."""
        self.replaced: set[str] = set()
        """Approvals that were asked again with another preview, and answered."""
        for call in self.calls.values():
            self._index(call)
        for id, mark in self.marks.items():
            self._index_mark(id, mark)
        if self.children:
            self.unclaim_inside(None)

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
        """A reply can arrive after the signal of a later change, so the later record wins."""
        known = self.calls.get(call.id)
        if known is not None and known.changed > call.changed:
            return known
        self.calls[call.id] = call
        if "inside" in call.about or call.kind == APPROVAL:
            self._index(call)
        if call.id in self.unclaimed and _binds(call):
            self.binding[call.id] = None
        return call

    def mark(self, id: str, facts: Payload) -> None:
        self.marks[id] = self.marks.get(id, {}) | facts
        self._index_mark(id, facts)

    # ---- What the replay has asked for ----

    def claim(self, id: str) -> None:
        if id in self.unclaimed:
            del self.unclaimed[id]
            self.binding.pop(id, None)
            if (call := self.calls.get(id)) and call.kind == APPROVAL:
                self.approvals[call.name].pop(id, None)

    def claim_inside(self, id: str) -> None:
        """A call that has ended answers for the calls that it made."""
        for child in self.children.get(id, ()):
            self.claim(child)
            self.claim_inside(child)

    def unclaim_inside(self, id: str | None) -> None:
        for child in self.children.get(id, ()):
            call = self.calls.get(child)
            if call and call.kind != TIMER and child not in self.replaced:
                self.unclaimed[child] = None
                if _binds(call):
                    self.binding[child] = None
                if call.kind == APPROVAL:
                    self.approvals.setdefault(call.name, {})[child] = None
            self.unclaim_inside(child)

    def _index(self, call: Call) -> None:
        if is_asked_for(call):
            self.children.setdefault(call.parent, {})[call.id] = None
        if call.kind == APPROVAL and call.finished:
            for id in call.about.get("replaces", ()):
                self.replaced.add(id)
                self.claim(id)

    def _index_mark(self, id: str, mark: Payload) -> None:
        if "task" in mark:
            parent = mark["inside"][-1] if "inside" in mark else None
            self.children.setdefault(parent, {})[id] = None
        if "joins" in mark:
            self.joiners.setdefault(mark["joins"], []).append(id)


def is_asked_for(call: Call) -> bool:
    """Charges for the turn's time, and for what its children spend, are not the agent's calls."""
    return call.kind != SPEND or (call.name == SPEND and "for_session" not in call.about)


def _binds(call: Call) -> bool:
    if call.kind == APPROVAL:
        return call.finished
    return call.kind == CHILD or (call.kind == EFFECT and call.status != CLEARED)
