"""Finds a variable that one call's function changed, that a replay lost, and that another reads.

Data that merely differs between two runs proves nothing, so all of this must hold:

1. The variable changed while a step's or an effect's function ran.
2. A replay got that call's result from the record, and its own copy of the variable did not change.
3. A later call's code reads the variable, and finds another value than in a run with no replay.
4. That call leaves the variable as it is. Otherwise it is a counter, a ledger or a cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tenure.testing.crashes.reachable import UNSET, Path, Reachable, _Slot, differ, shown


class _LostWrite(NamedTuple):
    writer: str
    path: Path
    owner: object
    """The replay's object that holds the variable."""
    stale: object
    written: object

    def __str__(self) -> str:
        name, (kind, _) = shown(self.path), self.path[-1]
        if kind == "item" and UNSET in (self.stale, self.written):
            return f"{self.writer} changed what is in `{shown(self.path[:-1])}`"
        return f"{self.writer} changed `{name}` from {self.stale!r:.200} to {self.written!r:.200}"


class _StaleRead(NamedTuple):
    reader: str
    call: str
    """The reader's place, which is the same in every run."""
    path: Path
    lost: _LostWrite


ADVICE = (
    "A replay does not run a finished step or effect again: it only hands back the result, so any "
    "other change is lost. Return the value from the function and assign it in the agent, as in "
    "`value = await turn.step(...)`, or keep it in `turn.state`."
)


class _LostWrites:
    """The variable changes that one replay of a turn has lost."""

    def __init__(self) -> None:
        self.by_owner: dict[int, dict[_Slot, _LostWrite]] = {}

    def __iter__(self) -> Iterator[_LostWrite]:
        return (lost for slots in self.by_owner.values() for lost in slots.values())

    def skipped(self, writer: str, before: Reachable, after: Reachable, now: Reachable) -> None:
        """Notes what is lost by skipping a call that once turned `before` into `after`."""
        for path in sorted(before.changes(after), key=shown):
            holder = now.holders.get(path[:-1])
            if holder is None or holder.owner is after.holders[path[:-1]].owner:
                continue
            lost = self.by_owner.setdefault(id(holder.owner), {})
            found, written = now.value(path), after.value(path)
            was_lost = lost.pop(path[-1], None)
            if differ(found, written) and (was_lost or not differ(found, before.value(path))):
                lost[path[-1]] = _LostWrite(writer, path, holder.owner, found, written)

    def read_by(self, before: Reachable, after: Reachable) -> Iterator[tuple[Path, _LostWrite]]:
        """The lost writes that a call read, given what it could reach before and after it ran."""
        changed = set(before.changes(after)) if self.by_owner else set()
        touched = {path[:-1] for path in changed}
        for place, holder in before.holders.items():
            for slot, lost in self.by_owner.get(id(holder.owner), {}).items():
                path = (*place, slot)
                updates = path in changed if before.names(slot) else place in touched
                if not (updates or differ(before.value(path), lost.stale)) and before.reads(path):
                    yield path, lost
