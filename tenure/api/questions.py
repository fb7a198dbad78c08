"""The open questions of a session together with those of its sub-agents."""

from __future__ import annotations

from contextlib import suppress

from tenure.api.service import Service
from tenure.kernel.errors import NotFound
from tenure.kernel.results import Pending, Snapshot


async def open_questions(service: Service, snapshot: Snapshot) -> list[Pending]:
    found = list(snapshot.pending)
    for child in snapshot.children:
        with suppress(NotFound):  # It has yet to get the letter that starts it.
            found += await open_questions(service, await service.snapshot(child))
    return found
