"""The time, random numbers and UUIDs, the same on every replay and with no commit of their own."""

from __future__ import annotations

from hashlib import blake2b

from tenure.kernel.identity import digest
from tenure.turn.attempt import Attempt


def now(attempt: Attempt) -> float:
    """The time of the latest result. Where real I/O could change which that is, it is noted."""
    branch, reads = attempt.frame().branch(), attempt.spec.clock_reads
    branch.clock_reads += 1
    if not (reads or attempt.activity.tasks or branch.frame.call):
        return attempt.delivery.time
    read = f"{digest([branch.frame.id, branch.seed])[:12]}.{branch.clock_reads}"
    if read not in reads:
        reads[read] = attempt.delivery.time
        attempt.channel.note_time(read, reads[read])
    return reads[read]


def draw(attempt: Attempt) -> bytes:
    """Sixteen bytes that depend only on the enclosing call, the task and the count of draws."""
    branch = attempt.frame().branch()
    branch.draws += 1
    seed = f"{branch.frame.id}{branch.seed}:{branch.draws}"
    return blake2b(seed.encode(), digest_size=16).digest()
