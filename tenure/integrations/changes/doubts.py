"""Edits whose maker is not certain, since a thread or a task was running when they were made.

That matters only to a call that runs again, which makes its own edits a second time. So the next
call to end records such edits with a mark that names who else may have made them:

    "of"   It was made while that call's own code ran, and so it is that call's, unless a thread got
           in between. A replay applies it only if the call runs again and does not make it.
    "any"  One of those calls made it, in the background. A replay applies it.
"""

from __future__ import annotations

from collections import defaultdict

from tenure.kernel.events import Json, Payload
from tenure.kernel.identity import digest

_USAGE = "usage"
"""The root that is a framework's count of tokens. To count some twice is no reason to fail."""


class _Doubts:
    """Those that a replay has read, by the key of the call that may have made them."""

    def __init__(self) -> None:
        self._edits: dict[str, list[Payload]] = defaultdict(list)
        self.returned: dict[str, list[Payload]] = {}
        """The recorded edits of the calls that have returned."""

    def __contains__(self, key: str) -> bool:
        return key in self._edits

    def read(self, edits: list[Payload]) -> None:
        for edit in edits:
            for key in [edit["of"]] if "of" in edit else edit.get("any", ()):
                self._edits[key].append(edit)

    def settle(self, key: str, made: list[Payload]) -> tuple[list[Payload], list[Payload]]:
        """For a call that has run again: the edits that it lacks, and those it may have doubled."""
        places, changes = set(map(_place, made)), {(_place(v), _amount(v)) for v in made}
        lacking, doubled = [], []
        for edit in self._edits.pop(key, ()):
            if _place(edit) not in places:
                lacking += [edit] if "of" in edit else []
            elif _adds_up(edit) and ("any" in edit or (_place(edit), _amount(edit)) not in changes):
                doubled.append(edit)
        return lacking, doubled

    def lacking(self) -> list[Payload]:
        """What the calls that have returned lack. One may have ended before the doubt was read."""
        keys = [key for key in self._edits if key in self.returned]
        return [edit for key in keys for edit in self.settle(key, self.returned[key])[0]]


def _adds_up(edit: Payload) -> bool:
    return (edit["verb"] == "insert" or "old" in edit) and edit["in"][0] != _USAGE


def _place(edit: Payload) -> str:
    return digest([edit["in"], None if edit["verb"] == "insert" else edit["key"]])


def _amount(edit: Payload) -> Json:
    """An inserted value may differ from run to run, as one with the time does."""
    return round(edit["value"] - edit["old"], 6) if "old" in edit else None
