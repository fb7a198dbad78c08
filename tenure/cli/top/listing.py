"""The rows of `tenure top`: the sessions in memory, and the stored ones that are not idle."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from tenure.api.local import LocalService
from tenure.api.runtime import Runtime
from tenure.cli.blockers import has_no_host
from tenure.kernel.errors import TenureError
from tenure.kernel.states import FAILED, PAUSED, RUNNING, WAITING_APPROVAL
from tenure.protocol.tenant_tree import tenant_at
from tenure.supervision.actor import Node
from tenure.supervision.supervisor import walk

if TYPE_CHECKING:
    from tenure.protocol.client.service import RemoteService

STORED_MAX = 200
"""Of each state, and of open questions."""

_TIMEOUT = 5.0
_ASKED = {
    "approval": "A person to approve or deny {!r}.",
    "question": "A person to answer a question.",
    "confirmation": "A person to say whether effect {!r} took place.",
}
_STORED_STATES = {
    WAITING_APPROVAL: "A person's answer.",
    RUNNING: "The end of a sleep or of a sub-agent, or a host that runs its agent.",
    PAUSED: "A resume or a top-up.",
    FAILED: "A retry or a new input.",
}


@dataclass
class SessionRow:
    id: str
    state: str
    queued: int
    seconds: float | None
    """In its turn or, if it has left memory, since its state last changed."""
    waiting_for: str
    restarts: int = 0
    path: str | None = None


ORDERS: dict[str, Callable[[SessionRow], float]] = {
    "time": lambda entry: entry.seconds or 0,
    "queue": lambda entry: entry.queued,
    "restarts": lambda entry: entry.restarts,
}


@dataclass
class Listing:
    """One refresh of the view. `problem` says why it is incomplete, if it is."""

    root: Node | None = None
    entries: dict[str, SessionRow] = field(default_factory=dict)
    questions: int = 0
    problem: str | None = None


def session_at(runtime: Runtime, path: str) -> str | None:
    """The id of the session at an actor's path, if it belongs to the caller's tenant."""
    service = runtime.service
    if isinstance(service, LocalService):
        tenant = service.caller.tenant
    else:
        tenant = cast("RemoteService", service).client.welcome.tenant
    return path.partition(f"/sessions/{tenant}/")[2] or None if tenant_at(path) == tenant else None


async def load_listing(runtime: Runtime) -> Listing:
    """Reads the tree and then the store, so that the tree shows even if the store is down."""
    found = Listing()
    try:
        async with asyncio.timeout(_TIMEOUT):
            if has_no_host(runtime):
                found.problem = "No host is listening on this home. This is what its store holds."
            else:
                found.root = await runtime.tree()
                _add_live(found, runtime, found.root)
            await _add_stored(found, runtime)
    except (TenureError, TimeoutError) as error:
        answered = found.root or has_no_host(runtime)
        part = "The store cannot be read" if answered else "The host does not answer"
        found.problem = f"{part}. {error}"
    return found


def _add_live(found: Listing, runtime: Runtime, root: Node) -> None:
    for node in walk(root):
        detail = node.detail
        if detail.get("read_only"):
            found.problem = f"The store takes no writes. {detail['read_only']}"
        if id := session_at(runtime, node.path):
            found.entries[id] = SessionRow(
                id,
                detail.get("state", node.status),
                detail.get("queued", 0),
                detail.get("turn_seconds"),
                detail.get("waiting_for") or node.last_error or "",
                node.restarts,
                node.path,
            )


async def _add_stored(found: Listing, runtime: Runtime) -> None:
    questions = await runtime.pending(limit=STORED_MAX)
    found.questions, now = len(questions), time.time()
    asked = {item.session_id: _ASKED[item.kind].format(item.name) for item in reversed(questions)}
    for state, waiting_for in _STORED_STATES.items():
        for each in await runtime.sessions(state=state, limit=STORED_MAX):
            seconds = None if state is FAILED else now - each.updated_at
            entry = SessionRow(
                each.id, state, each.queued, seconds, asked.get(each.id, waiting_for)
            )
            found.entries.setdefault(each.id, entry)
    # A cancelled turn can leave an uncertain effect behind in a session that is otherwise at rest.
    for id, question in asked.items():
        found.entries.setdefault(id, SessionRow(id, "at rest", 0, None, question))
