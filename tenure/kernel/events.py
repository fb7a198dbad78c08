"""The facts in a session's log. Their names and payloads are a stored format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Json: TypeAlias = Any
"""A value made of dict, list, str, int, float, bool and None. Once stored, it is never changed."""

Payload: TypeAlias = dict[str, Json]

LOCAL = "local"
"""The subject that the home's owner is, as is any code that embeds a runtime."""


class SessionKey(NamedTuple):
    tenant: str
    id: str


class Origin(NamedTuple):
    """Who gave a command. `request` is made before its first attempt and is kept on a resend."""

    actor: str
    request: str | None = None
    trace_id: str | None = None
    subject: str = LOCAL
    """Who the transport found the caller to be. Unlike `actor`, no part of it is their own word."""
    staff: bool = True


RUNTIME = Origin("runtime")


@dataclass(slots=True)
class Event:
    session_id: str
    seq: int
    type: str
    payload: Payload
    time: float
    actor: str
    trace_id: str | None = None
    request: str | None = None
    version: int = 1

    @property
    def sensitivity(self) -> str:
        """`internal` if the payload cannot hold users' data, and `content` if it can."""
        return "internal" if self.type in _INTERNAL else "content"


CREATED = "session.created"
ARCHIVED = "session.archived"
SNAPSHOT = "session.snapshot"
TRUNCATED = "session.truncated"
HISTORY_READ = "session.history.read"
STATE_CHANGED = "session.runner.state.changed"
TOPPED_UP = "session.budget.topped_up"

INPUT_ADMITTED = "session.input.admitted"
INPUT_DUE = "session.input.due"
INPUT_PROMOTED = "session.input.promoted"
INPUT_DROPPED = "session.input.dropped"
BACKPRESSURE = "session.queue.backpressure"

TURN_STARTED = "turn.started"
TURN_SUSPENDED = "turn.suspended"
TURN_RESUMED = "turn.resumed"
TURN_RELEASED = "turn.released"
TURN_CANCELLING = "turn.cancelling"
TURN_REORDERED = "turn.reordered"
TURN_CLOCK_READ = "turn.clock_read"
TURN_ENDED = "turn.ended"
TURN_INHERITED = "turn.inherited"

ITEM_STARTED = "item.started"
ITEM_COMPLETED = "item.completed"
ITEM_FAILED = "item.failed"
ITEM_UNCERTAIN = "item.uncertain"
ITEM_NEEDS_CONFIRMATION = "item.needs_confirmation"
ITEM_CLEARED = "item.cleared"
ITEM_LATE_RESULT = "item.late_result"
ITEM_ABANDONED = "item.abandoned"
ITEM_JOINED = "item.joined"
ITEM_REOPENED = "item.reopened"

APPROVAL_REQUESTED = "approval.requested"
APPROVAL_GRANTED = "approval.granted"
APPROVAL_DENIED = "approval.denied"
APPROVAL_DENIED_HEADLESS = "approval.denied.headless"
APPROVAL_EXPIRED = "approval.expired"
APPROVAL_CANCELLED = "approval.cancelled"
APPROVAL_RELAYED = "approval.relayed"

LETTER_POSTED = "session.letter.posted"
LETTER_DELIVERED = "session.letter.delivered"

BROKER_DECIDED = "broker.decided"
TOOL_PLANNED = "tool.planned"
TOOL_FINISHED = "tool.finished"
TOOL_FAILED = "tool.failed"

ORPHAN_DETECTED = "session.orphan.detected"
RECOVERY_SCANNED = "session.recovery.scanned"
RECOVERY_COMPLETED = "session.recovery.completed"

_INTERNAL = frozenset(
    {
        ARCHIVED,
        TRUNCATED,
        HISTORY_READ,
        TOPPED_UP,
        BACKPRESSURE,
        TURN_STARTED,
        TURN_SUSPENDED,
        TURN_RESUMED,
        TURN_RELEASED,
        TURN_CANCELLING,
        TURN_REORDERED,
        TURN_CLOCK_READ,
        ITEM_REOPENED,
        LETTER_DELIVERED,
        ORPHAN_DETECTED,
        RECOVERY_SCANNED,
        RECOVERY_COMPLETED,
    }
)
