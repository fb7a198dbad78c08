"""The time, random numbers and UUIDs, the same on every replay and with no commit of their own."""

from __future__ import annotations

from hashlib import blake2b

from tenure.kernel.identity import digest
from tenure.turn.attempt import Attempt


def now(attempt: Attempt) -> float:
    """The time of the latest result. Real I/O or a deploy could change that, so it is noted."""
    branch, reads = attempt.frame().branch(), attempt.spec.clock_reads
    branch.clock_reads += 1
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
