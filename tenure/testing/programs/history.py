"""All the runs of one program, and how much of each is known to have been committed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from tenure.kernel.events import Payload
from tenure.testing.recorder import grouped

Endings = Mapping[tuple[str, int], Payload]
"""The payload of each `turn.ended`, by session id and turn."""
Refusals = set[tuple[str, int, str]]
"""A session id, a turn, and a reason for which Tenure may refuse to go on with that turn."""


class _Proof(NamedTuple):
    """A sign that a run's call was committed. The numbers are positions among the notes."""

    run: str
    asked: int
    seen: int


class _ProgramHistory:
    def __init__(
        self,
        notes: list[Payload],
        endings: Endings,
        retries: Counter[str],
        refusals: Refusals,
        chaos: bool,
    ) -> None:
        """`retries` counts, by action id, how often a person let an effect run again."""
        self.notes, self.retries, self.refusals, self.chaos = notes, retries, refusals, chaos
        self.saw = grouped(notes, "saw")
        self.runs = {note["run"]: note for note in self.saw["began"]}
        turns = dict.fromkeys((note["session"], note["turn"]) for note in self.runs.values())
        self.endings = [endings[turn] for turn in turns if turn in endings]
        self.succeeded = any(ending["outcome"] == "succeeded" for ending in self.endings)

    def number(self, run: str) -> int:
        return list(self.runs).index(run) + 1

    def gains_a_question(self, earlier: int, later: int) -> bool:
        """Whether code that no longer asks first was rolled back, between two numbered runs."""
        asking = {self.number(n["run"]) for n in self.saw["asked"] if ".question" in n["place"]}
        return any(run + 1 in asking and run not in asking for run in range(earlier, later))

    def notes_in(self, turn: int, saw: str) -> list[Payload]:
        return [note for note in self.saw[saw] if self.runs[note["run"]]["turn"] == turn]

    def showing_of(self, answered: Payload) -> int:
        """The position among the notes of the showing that led to this answer."""
        showing = ("shown", answered["question"], answered["times"])
        return [(n["saw"], n.get("question"), n.get("times")) for n in self.notes].index(showing)

    @cached_property
    def committed(self) -> dict[str, list[Payload]]:
        """For each run, its notes up to the last call that it is known to have committed.

        A crash may undo what came later, and a retry may undo what came after the failure.
        """
        end = dict.fromkeys(self.runs, 0)
        for proof in self.proofs:
            end[proof.run] = max(end[proof.run], proof.asked)
        if self.succeeded:
            end[self.saw["began"][-1]["run"]] = len(self.notes)
        committed: dict[str, list[Payload]] = {run: [] for run in self.runs}
        for at, note in enumerate(self.notes):
            if note["saw"] == "raised":
                end[note["run"]] = 0
            elif at < end.get(note.get("run", ""), 0):
                committed[note["run"]].append(note)
        return committed

    @cached_property
    def proofs(self) -> list[_Proof]:
        return list(self._proofs())

    def _proofs(self) -> Iterator[_Proof]:
        """A result that a run is handed proves nothing if an earlier run may have recorded it."""
        asked: dict[str, dict[str, int]] = defaultdict(dict)
        entered = set()
        for at, note in enumerate(self.notes):
            saw, run, place = note["saw"], note.get("run", ""), note.get("place", "")
            if saw == "asked":
                asked[place].setdefault(run, at)
            elif saw == "entered":
                entered.add((place, run))
            # An effect's intent is committed before it runs, and a step's result after.
            if (saw == "entered" and note["action"]) or (saw == "got" and (place, run) in entered):
                yield _Proof(run, asked[place].get(run, 0), at)
            elif saw in ("got", "shown") and len(asked[place]) == 1:
                yield from (_Proof(*only, at) for only in asked[place].items())
