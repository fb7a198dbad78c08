"""`turn.patched`: lets one agent keep its old path for the turns that have already taken it."""

from __future__ import annotations

from tenure.kernel import events as e
from tenure.kernel.errors import RateLimited
from tenure.turn.attempt import Attempt

PATCHES_MAX = 1000


async def patched(attempt: Attempt, name: str) -> bool:
    """The answer rides with the turn's next commit, so nothing that follows from it comes first."""
    attempt.frame()
    if attempt.stopping:
        await attempt.halt()
    known = attempt.spec.patches
    if name not in known:
        if len(known) >= PATCHES_MAX:
            raise RateLimited(
                f"A turn may ask about at most {PATCHES_MAX:,} patches.",
                "Name a patch for a change of the code, and not for a piece of data.",
            )
        replay = attempt.delivery.replay
        known[name] = not (replay and replay.unasked(given_up_too=True))
        attempt.channel.mark(e.TurnPatched(name, known[name]))
    return known[name]
