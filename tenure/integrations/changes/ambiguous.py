"""Edits whose author is not certain, since a thread or a task was running when they were made.

That matters only to a call that runs again, which makes its own edits a second time. So such an
edit is recorded with marks that name who else may have made it:

    "any"    One of those calls may have made it, in the background. A replay applies it.
    "of"     It was made in a step of that call, which had not ended when another recorded it. A
             replay applies it only if that call runs again and does not make it in that `step`.
    "doubt"  The attempt that saw it, and its tick there.

A call that ran beside others is recorded with a *claim*, since a replay may read a doubt only after
that call has run again. It has the call's `attempt`, its `steps`, a summary of each edit that it
`made`, and the doubts that it has `settled`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from tenure.integrations.changes.edits import increase_of
from tenure.kernel.errors import Conflict
from tenure.kernel.events import Json, Payload
from tenure.kernel.identity import digest

_ADDING = ("insert", "refill")
_USAGE = "usage"
"""The root that is a framework's count of tokens. To count some twice is no reason to fail."""


class _AmbiguousEdits:
    """The ambiguous edits that a replay has read, by each call that may have made them."""

    def __init__(self) -> None:
        self._edits: dict[str, list[Payload]] = defaultdict(list)
        self.returned: dict[str, Payload | None] = {}
        """The claims of the calls that have returned."""

    def __contains__(self, key: str) -> bool:
        return key in self._edits

    def read(self, edits: list[Payload]) -> None:
        for edit in edits:
            for key in [*edit.get("any", ()), *([edit["of"]] if "of" in edit else [])]:
                self._edits[key].append(edit)

    def settle(self, key: str, claim: Payload) -> tuple[list[Payload], list[Payload]]:
        """Compares a call that ran again with them: the edits it lacks, and may miscount."""
        made = Counter(map(tuple, claim["made"]))
        places, stepped = {each[0] for each in made}, {each[:2] for each in made}
        added = {place for place, step, amount in made if step is None and amount is not None}
        met, lacking, miscounted = set(claim["settled"]), [], []
        for edit in self._edits.pop(key, ()):
            if edit["doubt"] in met or edit["doubt"].startswith(claim["attempt"]):
                continue
            claim["settled"].append(edit["doubt"])
            place, step, amount = own = tuple(summary(edit, edit.get("step")))
            if edit.get("of") != key:
                miscounted += [edit] * (place in added)
            elif made[own]:
                made[own] -= 1
            elif place not in places:
                lacking.append(edit)
            elif amount is not None:
                is_from_another = step in claim["steps"] and (place, step) not in stepped
                is_from_another &= place not in added
                (lacking if is_from_another else miscounted).append(edit)
        return lacking, miscounted

    def settle_returned(self) -> tuple[list[Payload], list[Payload]]:
        """Settles the calls that had returned before their ambiguous edits were read."""
        lacking, miscounted = [], []
        for key in self._edits.keys() & self.returned.keys():
            found = self.settle(key, self.returned[key] or new_claim("none"))
            lacking += found[0]
            miscounted += found[1]
        return lacking, miscounted

    def unclaimed(self) -> list[Payload]:
        """The edits made in the steps of calls that never ended, once their turn has."""
        unended = self._edits.keys() - self.returned.keys()
        return [edit for key in unended for edit in self._edits[key] if edit.get("of") == key]


def new_claim(attempt: str, steps: Iterable[str] = (), made: Iterable[Json] = ()) -> Payload:
    return {"attempt": attempt, "steps": sorted(steps), "made": list(made), "settled": []}


def summary(edit: Payload, step: str | None) -> list[Json]:
    """An edit in brief: its place, its step (None in the background), and what it adds."""
    place = digest([edit["in"], None if edit["verb"] == "insert" else edit["key"]])[:16]
    if edit["in"][0] == _USAGE:
        return [place, step, None]
    if "old" in edit:
        return [place, step, str(round(increase_of(edit), 6))]
    # An inserted value may differ from run to run, as one with the time does.
    return [place, step, edit["verb"] if edit["verb"] in _ADDING or "grows" in edit else None]


def miscount(edit: Payload) -> Conflict:
    keys = [*edit["in"], *([] if edit["verb"] in _ADDING else [edit["key"]])]
    return Conflict(
        f"A tool has run again, and a change to {'.'.join(map(str, keys))} may now count twice, or "
        "not at all. It was made while a thread or a task ran, so either tool may have made it.",
        "Keep that data in turn.state, or change it only in the bodies of async tools.",
    )
