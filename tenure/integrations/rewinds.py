"""Reads the turns that were rewound with their state kept, for their edits of earlier messages.

A note's positions count from the end of the history that its turn had. So those turns are gone
through as they ran, with each rewind between them, and `transcript` then drops their own messages.
"""

from __future__ import annotations

from collections.abc import Iterable

from tenure.integrations.stops import with_plain_results
from tenure.integrations.transcript import Rewinds, editing_notes
from tenure.kernel.model import TurnRanges
from tenure.kernel.results import PastTurn
from tenure.turn.attempt import Attempt
from tenure.turn.calls import history


def kept_ranges(attempt: Attempt, first: int) -> TurnRanges:
    """The ranges of rewound turns after the turn `first`, unless their state was put back."""
    spec = attempt.spec
    return [list(each) for each in spec.rewound if each[0] >= first and each not in spec.undone]


async def read_rewinds(attempt: Attempt, first: int) -> dict[int, Rewinds]:
    """The rewinds of turns that edited messages, by the turn from `first` on that they follow."""
    if not (ranges := kept_ranges(attempt, first)):
        return {}
    spec, start = attempt.spec, ranges[0][0]
    count = spec.turn - start - sum(last - after for after, last in spec.undone if after >= start)
    read = with_plain_results(await history.read(attempt, count, True, spec.undone))
    turns, rewinds = {turn.number: turn for turn in read}, {}
    for after, last in ranges:
        span = _numbered(turns, range(after, last + 1))
        notes = [note for turn in span if turn.number > after for note in editing_notes(turn)]
        if notes and after in turns:
            earlier = {tuple(each) for note in notes for each in note.get("rewound", ())}
            inside = [each for each in earlier if each[0] >= after and each[0] in turns]
            inside.sort(key=lambda each: each[1])
            rewinds[after] = await _in_order(attempt, turns, [*inside, (after, last)])
    return rewinds


async def _in_order(
    attempt: Attempt, turns: dict[int, PastTurn], ranges: list[tuple[int, int]]
) -> Rewinds:
    """The rewinds that made these ranges, of which the last takes in the others."""
    rewinds: Rewinds = []
    start, seen = ranges[-1][0], set[int]()
    for after, last in ranges:
        failed = []
        if turns[after].retried and after not in seen:
            failed = await history.read(attempt, 1, True, [[after, attempt.spec.turn - 1]])
        ran = _numbered(turns, range(start, last + 1))
        rewinds.append((ran, after, with_plain_results(failed)))
        start = last + 1
        seen.add(after)
    return rewinds


def _numbered(turns: dict[int, PastTurn], numbers: Iterable[int]) -> list[PastTurn]:
    return [turns[number] for number in numbers if number in turns]
