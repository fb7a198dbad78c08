"""The states of a session, and every move between them.

A session rests in IDLE. Promoting an input makes it RUNNING, and it is WAITING_APPROVAL for as
long as its turn has a question open for a person. FAILED tells that the last turn raised; any
input moves the session on. PAUSED accepts inputs and answers but starts nothing. DRAINING is the
one road to COMPLETED, which is final.
"""

from __future__ import annotations

from enum import StrEnum

from tenure.kernel.errors import Conflict


class State(StrEnum):
    IDLE = "IDLE"
    RUNNING = "RUNNING"
    WAITING_APPROVAL = "WAITING_APPROVAL"
    PAUSED = "PAUSED"
    DRAINING = "DRAINING"
    FAILED = "FAILED"
    COMPLETED = "COMPLETED"


IDLE, RUNNING, WAITING_APPROVAL, PAUSED, DRAINING, FAILED, COMPLETED = State

MOVES: dict[State, tuple[State, ...]] = {
    IDLE: (RUNNING, PAUSED, DRAINING),
    RUNNING: (IDLE, WAITING_APPROVAL, PAUSED, DRAINING, FAILED),
    WAITING_APPROVAL: (RUNNING, IDLE, PAUSED, FAILED, DRAINING),
    PAUSED: (RUNNING, WAITING_APPROVAL, IDLE, FAILED, DRAINING),
    DRAINING: (COMPLETED,),
    FAILED: (IDLE, PAUSED, DRAINING),
    COMPLETED: (),
}

CLOSED = (DRAINING, COMPLETED)

HELD, QUARANTINED = "HELD", "QUARANTINED"
"""What a listing adds to the state, if the turn is held or waits for its round in quarantine."""

BY_REQUEST = "request"
"""The reason for a pause that a caller asked for."""


def check_move(source: State, target: State) -> None:
    """Raises `Conflict` unless the table has this move."""
    if target not in MOVES[source]:
        allowed = ", ".join(MOVES[source])
        raise Conflict(
            f"A session cannot go from {source} to {target}.",
            f"From {source} it can go to {allowed}." if allowed else "Use a new session.",
        )
