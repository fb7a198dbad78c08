"""Tells `notify_url` when a question waits for staff or a session is held.

It is a projection, so what is committed is told at least once, whatever crashes. A POST that fails
becomes a dead letter at once, and so holds up no other. Dead letters are tried again for as long as
what they tell of still waits.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from datetime import UTC, datetime
from functools import partial
from typing import Any, NoReturn

from pydantic_core import to_json

from tenure import logs
from tenure.actors.wiring import Ports
from tenure.bridge import in_worker
from tenure.journal.maintenance.projections import Projector
from tenure.journal.reading import Reader
from tenure.kernel import events as e
from tenure.kernel.errors import DependencyUnavailable
from tenure.kernel.events import Event, Payload, SessionKey
from tenure.kernel.identity import digest
from tenure.kernel.model import ITEMS
from tenure.kernel.results import USER
from tenure.kernel.rules.budgets import SPENT
from tenure.kernel.states import BY_REQUEST, PAUSED
from tenure.ports.runtime import Executor
from tenure.ports.store import StoreDown
from tenure.supervision.actor import Actor
from tenure.supervision.supervisor import backoff

PROJECTION = "tenure.notify"
CHECK_SECONDS = 0.5
RETRY_SECONDS_MAX = 60.0

_QUESTIONS = frozenset(
    {e.ApprovalRequested.TYPE, e.ItemNeedsConfirmation.TYPE, e.QuestionAsked.TYPE}
)


class Notifier(Actor):
    """Runs the projection on an event loop of its own, while this host is the one that `leads`."""

    def __init__(
        self,
        ports: Ports,
        loop: asyncio.AbstractEventLoop,
        workers: Executor,
        post: Callable[[str, bytes], None],
        leads: Callable[[], bool],
    ) -> None:
        super().__init__(ports.scheduler)
        assert ports.maintenance
        self._loop, self._workers, self._post, self._leads = loop, workers, post, leads
        self._reader, self._randomness = Reader(ports.store, ports.blobs), ports.randomness
        self._projector = Projector(
            *(ports.store, ports.blobs, ports.maintenance, PROJECTION, self._notify),
            types={*_QUESTIONS, e.StateChanged.TYPE},
            retry_pauses=(),
        )
        self._running: Future[None] | None = None
        self._sent = self._undelivered = 0

    def on_start(self) -> None:
        self._check_lead()

    def on_stop(self) -> None:
        self._stop_running()

    def detail(self) -> dict[str, Any]:
        return {"leads": bool(self._running), "sent": self._sent, "undelivered": self._undelivered}

    def _check_lead(self) -> None:
        if not self._leads():
            self._stop_running()
        elif self._running is None:
            self._running = asyncio.run_coroutine_threadsafe(self._run(), self._loop)
        elif self._running.done():
            self._running.result()  # Its error crashes this actor, which then starts afresh.
        self.after(CHECK_SECONDS, self._check_lead)

    def _stop_running(self) -> None:
        if self._running:
            self._running.cancel()
        self._running = None

    # ---- On its event loop ----

    async def _run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._projector.follow(rest=CHECK_SECONDS))
            tasks.create_task(self._retry())

    async def _retry(self) -> NoReturn:
        failures = 0
        while True:
            delay = backoff(failures, 4 * CHECK_SECONDS, RETRY_SECONDS_MAX, self._randomness)
            await asyncio.sleep(delay)
            try:
                _, self._undelivered = await self._projector.replay_dead_letters()
            except StoreDown:
                continue  # The host reports it.
            failures = failures + 1 if self._undelivered else 0

    async def _notify(self, tenant: str, event: Event) -> None:
        if event.type in _QUESTIONS or _is_hold(event):
            key = SessionKey(tenant, event.session_id)
            await in_worker(self._workers, partial(self._send, key, event))

    # ---- On a worker ----

    def _send(self, key: SessionKey, event: Event) -> None:
        is_question = event.type in _QUESTIONS
        details = (_question if is_question else _hold)(self._reader, key, event)
        if details is None:
            return
        body = {
            "type": "question.opened" if is_question else "session.held",
            "timestamp": datetime.fromtimestamp(event.time, UTC).isoformat(),
            "data": {"tenant": key.tenant, "session_id": key.id, "seq": event.seq} | details,
        }
        try:
            self._post(f"msg_{digest([*key, event.seq, event.time])}", to_json(body))
        except DependencyUnavailable as error:
            logs.warning("notify.failed", session=key.id, seq=event.seq, reason=error.message)
            raise
        self._sent += 1


def _question(reader: Reader, key: SessionKey, event: Event) -> Payload | None:
    """What to tell of a question, unless it is the end user's or has been settled."""
    id = event.payload["id"]
    row = reader.rows(key, [(ITEMS, id)])[ITEMS, id]
    if row is None or "answer" in row or row.get("to") == USER:
        return None
    return {"id": id, "kind": row["kind"], "name": row["name"], "expires_at": row.get("expires_at")}


def _is_hold(event: Event) -> bool:
    """Whether it is a pause that no one asked for. Of a turn's outages, only the first counts."""
    move = e.StateChanged.from_json(event.payload)
    return move.target is PAUSED and move.reason != BY_REQUEST and move.outages <= 1


def _hold(reader: Reader, key: SessionKey, event: Event) -> Payload | None:
    """What to tell of a pause, unless it is over. Its reason stays out, as it may quote content."""
    move, session = e.StateChanged.from_json(event.payload), reader.load(key).session
    turn = session.turn
    if move.outages:  # It may be in the middle of a try.
        cause, lasts = "outage", bool(turn and turn.outages and turn.started_at <= event.time)
    else:
        lasts = session.paused_by == move.reason
        cause = "budget" if move.reason.startswith(SPENT) else "storage"
        cause = "code" if turn and turn.held else cause
    return {"agent": session.agent, "cause": cause, "resume_at": move.resume_at} if lasts else None
