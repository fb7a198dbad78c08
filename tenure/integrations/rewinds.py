"""Reads how turns that were rewound with their state kept changed earlier messages in place.

All else that they did to the messages goes back, so that a trimmed history is whole again.
"""

from __future__ import annotations

from tenure.integrations.stops import with_plain_results
from tenure.integrations.transcript import Rewrites, rewrites_of
from tenure.turn.attempt import Attempt
from tenure.turn.calls import history


async def read_rewrites(attempt: Attempt, first: int) -> dict[int, Rewrites]:
    """The rewrites of rewound turns, by the turn from `first` on that they follow."""
    spec = attempt.spec
    ranges = [each for each in spec.rewound if each[0] >= first and each not in spec.undone]
    if not ranges:
        return {}
    start, rewrites = ranges[0][0], dict[int, Rewrites]()
    undone = sum(last - after for after, last in spec.undone if after >= start)
    read = await history.read(attempt, spec.turn - 1 - start - undone, True, spec.undone)
    turns = {turn.number: turn for turn in read}
    for after, last in ranges:
        rewound = [turns[number] for number in range(after + 1, last + 1) if number in turns]
        if found := [each for turn in with_plain_results(rewound) for each in rewrites_of(turn)]:
            rewrites[after] = found
    return rewrites
