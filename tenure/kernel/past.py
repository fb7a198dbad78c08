"""What became of the calls of finished turns, read from their events for `Turn.history`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from msgspec import UNSET

from tenure.kernel import events as e
from tenure.kernel.events import Event, Json, Payload
from tenure.kernel.model import APPROVAL, CLEANUP, TIMER
from tenure.kernel.results import PastCall

_STATUS_AFTER = {
    e.ItemStarted.TYPE: "unknown",
    e.ItemUncertain.TYPE: "unknown",
    e.ItemNeedsConfirmation.TYPE: "unknown",
    e.ItemCompleted.TYPE: "done",
    e.ItemFailed.TYPE: "failed",
    e.ItemCleared.TYPE: "not_started",
    e.ApprovalRequested.TYPE: "unknown",
    e.ApprovalGranted.TYPE: "done",
    e.ApprovalDenied.TYPE: "done",
    e.ApprovalDeniedHeadless.TYPE: "done",
    e.ApprovalExpired.TYPE: "done",
}


def calls_by_scope(events: Iterable[Event], scopes: Mapping[int, int]) -> dict[int, list[PastCall]]:
    """`scopes` gives each wanted turn's scope. A result that came after its turn's end counts."""
    found: dict[str, tuple[int, PastCall]] = {}
    scope = None
    for event in events:
        if event.type == e.TurnStarted.TYPE:
            scope = scopes.get(e.TurnStarted.from_json(event.payload).turn)
        elif status := _STATUS_AFTER.get(event.type):
            if event.type == e.ItemCleared.TYPE and e.ItemCleared.from_json(event.payload).parked:
                status = "unknown"
            data = e.CallOutcome.from_json(event.payload)
            id, kind = data.call, data.kind or APPROVAL
            if id not in found and scope and kind not in (TIMER, CLEANUP):
                found[id] = scope, PastCall(kind, data.name, _or_none(data.key), status)
            if id in found:
                error = _cause(data.error) if data.error else data.reason
                owner, call = found[id]
                call = replace(call, status=status, value=_or_none(data.value), error=error)
                found[id] = owner, call
    by_scope: dict[int, list[PastCall]] = {}
    for owner, call in found.values():
        by_scope.setdefault(owner, []).append(call)
    return by_scope


def _or_none(value: Json) -> Json:
    return None if value is UNSET else value


def _cause(error: Payload) -> str:
    """A recorded exception's message, or the name of its class if it has none."""
    return str(error["message"] or error["types"][0].rpartition(":")[2])
