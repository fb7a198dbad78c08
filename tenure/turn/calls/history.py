"""Reads a session's finished turns for an attempt, so that every replay gets the same ones."""

from __future__ import annotations

import asyncio

from msgspec.structs import replace

from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.errors import Damaged, DependencyUnavailable, MissingBlob
from tenure.kernel.model import ALL_TURNS, STEP, TurnRanges
from tenure.kernel.results import PastTurn
from tenure.ports.store import StoreDown
from tenure.turn.attempt import Attempt
from tenure.turn.calls.open_call import OpenCall
from tenure.turn.port import ReadHistory

_RETRY_SECONDS = 0.5
_OUTAGE_RETRIES = 120


async def read(attempt: Attempt, last: int | None, calls: bool, skip: TurnRanges) -> list[PastTurn]:
    return (await _ask(attempt, ReadHistory(last, calls, skip)))[0]


async def read_since(
    attempt: Attempt, bookmark: e.Payload, last: int | None
) -> tuple[list[PastTurn], e.Payload]:
    """The turns after a bookmark, and the next one. If that says `whole`, they are the `last`."""
    return await _ask(attempt, ReadHistory(last, True, attempt.spec.rewound, bookmark))


async def _ask(attempt: Attempt, wanted: ReadHistory) -> tuple[list[PastTurn], e.Payload]:
    """What cannot be read pauses the session. An error would send the agent down another path."""
    depth = ALL_TURNS if wanted.last is None else min(wanted.last, ALL_TURNS)
    await _keep_from_pruning(attempt, depth)
    failures = 0
    while True:
        try:
            turns, bookmark = await attempt.channel.request(wanted)
            return list(turns), bookmark
        except StoreDown:
            pass  # The host reports it, and a pause could not be committed.
        except (DependencyUnavailable, Damaged) as error:
            failures += 1
            # One more try gets past a prune that was under way.
            lasting = isinstance(error, MissingBlob | Damaged)
            if failures > (1 if lasting else _OUTAGE_RETRIES):
                await _pause(attempt, f"its history cannot be read: {error}", lasting)
                failures = 0
        await asyncio.sleep(_RETRY_SECONDS)


async def _keep_from_pruning(attempt: Attempt, depth: int) -> None:
    """Commits how far back the agent reads, before it does. Later turns need not say it again."""
    if attempt.spec.turn > 1 and depth > attempt.spec.history_depth:
        await attempt.channel.request(c.Note(e.HistoryRead(depth)))
        attempt.spec = replace(attempt.spec, history_depth=depth)


async def _pause(attempt: Attempt, reason: str, lasting: bool) -> None:
    with OpenCall(attempt, STEP, "history", None) as call:
        await attempt.ask(c.Hold(attempt.spec.attempt, reason, None if lasting else 0))
        await attempt.gate(call)
