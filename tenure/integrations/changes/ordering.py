"""Edits whose order matters, since one of them moves or replaces what the other changes.

A replay gets the edits of concurrent calls in the order of their results. So when such an edit
comes late, those that were made after it are undone, and applied again.

Two marks tell that an edit `"moves"` a list's items, or `"keeps"` some in a new list.
"""

from __future__ import annotations

from collections.abc import Iterable

from tenure.integrations.changes.encoding import is_container
from tenure.kernel.errors import Conflict
from tenure.kernel.events import Json, Payload


def _moved_by(edit: Payload) -> list[Json] | None:
    """The keys that lead to a list or a text which the edit has made of its earlier contents."""
    if edit["verb"] == "refill" or "moves" in edit:
        return list(edit["in"])
    return [*edit["in"], edit["key"]] if "keeps" in edit or "grows" in edit else None


def matters(edit: Payload) -> bool:
    """Whether it may change where another edit's path leads, or refer to a value by its path."""
    return bool(_moved_by(edit)) or edit["verb"] == "remove" or is_container(edit["value"])


def overlap(ones: Iterable[Payload], others: Iterable[Payload]) -> str | None:
    """The name of a list or a text that one side has rearranged, and the other has changed."""
    sides = list(ones), list(others)
    for own, other in (sides, sides[::-1]):
        paths = ([*edit["in"], edit["key"]] for edit in other)
        reached = {repr(path[: end + 1]) for path in paths for end in range(len(path))}
        for keys in map(_moved_by, own):
            if keys and repr(keys) in reached:
                return ".".join(map(str, keys))
    return None


def cannot_run_again(name: str, place: str) -> Conflict:
    return Conflict(
        f"{name!r} must run again, but its change to {place} might then count twice. It had not "
        "ended when a tool beside it changed that too.",
        "Keep that data in turn.state, or change it only after the tool's last wait.",
    )
