"""What became of the calls of finished turns, read from their events."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tenure.kernel import events as e
from tenure.kernel.events import Event, Payload
from tenure.kernel.model import APPROVAL, CLEANUP, TIMER
from tenure.kernel.results import PastCall

_STATUS_AFTER = {
    e.ITEM_STARTED: "unknown",
    e.ITEM_UNCERTAIN: "unknown",
    e.ITEM_NEEDS_CONFIRMATION: "unknown",
    e.ITEM_COMPLETED: "done",
    e.ITEM_FAILED: "failed",
    e.ITEM_CLEARED: "not_started",
    e.APPROVAL_REQUESTED: "unknown",
    e.APPROVAL_GRANTED: "done",
    e.APPROVAL_DENIED: "done",
    e.APPROVAL_DENIED_HEADLESS: "done",
    e.APPROVAL_EXPIRED: "done",
}


def calls_by_scope(events: Iterable[Event], scopes: Mapping[int, int]) -> dict[int, list[PastCall]]:
    """`scopes` gives each wanted turn's scope. A result that came after its turn's end counts."""
    found: dict[str, tuple[int, PastCall]] = {}
    scope = None
    for event in events:
        about = event.payload
        if event.type == e.TURN_STARTED:
            scope = scopes.get(about["turn"])
        elif status := _STATUS_AFTER.get(event.type):
            id, status = about["call"], "unknown" if "parked" in about else status
            kind = about.get("kind", APPROVAL)
            if id not in found and scope and "name" in about and kind not in (TIMER, CLEANUP):
                found[id] = scope, PastCall(kind, about["name"], about.get("key"), status)
            if id in found:
                error = _cause(about["error"]) if "error" in about else about.get("reason")
                owner, call = found[id]
                call = replace(call, status=status, value=about.get("value"), error=error)
                found[id] = owner, call
    by_scope: dict[int, list[PastCall]] = {}
    for owner, call in found.values():
        by_scope.setdefault(owner, []).append(call)
    return by_scope


def _cause(error: Payload) -> str:
    """Its message, or the name of its class if it has none."""
    return str(error["message"] or error["types"][0].rpartition(":")[2])
