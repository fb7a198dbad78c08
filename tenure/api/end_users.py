"""A host as an end user sees it: inputs, outputs, live text and the questions put to them.

Events and answers are built from the fields that are listed here, so one that is added later stays
hidden. Which methods an end user may call at all is for their grant to say.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from msgspec.structs import asdict

from tenure import logs
from tenure.actors.hub import Notification
from tenure.actors.transcript import Delta
from tenure.api.service import PAGE_MAX, PendingCursor, Service
from tenure.journal.reading import place_of
from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.command_table import name_of
from tenure.kernel.errors import Code, NotFound, PermissionDenied, TenureError
from tenure.kernel.events import Event, Payload
from tenure.kernel.model import QUESTION
from tenure.kernel.results import (
    USER,
    Outcome,
    PastTurn,
    Pending,
    Receipt,
    Result,
    SessionInfo,
    Snapshot,
)
from tenure.kernel.rules.children import parent_by_id
from tenure.kernel.states import COMPLETED
from tenure.ports.store import SessionQuery
from tenure.values.files import File

TURN_ERRORS = {
    Outcome.FAILED: "The agent failed on this message.",
    Outcome.CANCELLED: "The turn was cancelled.",
}
"""Shown in place of a turn's own error, which may quote anything that the agent touched."""

_FIELDS = {
    e.InputAdmitted.TYPE: ("input_id", "content", "policy", "receipt", "due"),
    e.InputDue.TYPE: ("input_id", "merged_into"),
    e.InputPromoted.TYPE: ("input_id", "turn", "steering"),
    e.InputDropped.TYPE: ("input_id", "reason"),
    e.StateChanged.TYPE: ("from", "to"),
    e.TurnStarted.TYPE: ("turn",),
    e.TurnSuspended.TYPE: ("turn",),
    e.TurnResumed.TYPE: ("turn",),
    e.TurnEnded.TYPE: ("turn", "input_ids", "outcome", "output", "said"),
    e.TurnInherited.TYPE: ("turn", "inputs", "input_ids", "outcome", "output", "said"),
    e.SessionUpdated.TYPE: ("title",),
    e.SessionRewound.TYPE: ("after_turn", "last_turn"),
}
_FIELDS_OF_OWN_QUESTIONS = {
    e.ApprovalRequested.TYPE: ("id", "name", "preview", "editable", "expires_at", "to"),
    e.ApprovalGranted.TYPE: ("id",),
    e.ApprovalDenied.TYPE: ("id",),
    e.ApprovalExpired.TYPE: ("id",),
    e.ApprovalCancelled.TYPE: ("id",),
    e.QuestionAsked.TYPE: ("id", "name", "preview", "schema", "misfit", "due", "to"),
    e.QuestionAnswered.TYPE: ("id", "input_id"),
    e.QuestionExpired.TYPE: ("id",),
    e.QuestionCancelled.TYPE: ("id",),
}
_ABOUT_THE_REQUEST = (
    Code.INVALID_ARGUMENT,
    Code.NOT_FOUND,
    Code.CONFLICT,
    Code.RATE_LIMITED,
    Code.PERMISSION_DENIED,
)
_HOST_FAULT = "The host cannot do this just now.", "Try again later. Its log has the cause."


class EndUserService:
    """Wraps the `Service` of a caller who is not staff, and whom events name as `name`."""

    def __init__(self, service: Service, name: str) -> None:
        self._service, self._name = service, name
        self._in_order = asyncio.Lock()

    def __getattr__(self, name: str) -> Any:
        """The other methods are not filtered. Only a grant that names one lets a user call it."""
        return getattr(self._service, name)

    async def command(
        self, session_id: str, command: c.CallerCommand, request: str | None = None
    ) -> Any:
        if name_of(command) == "update" and asdict(command)["metadata"] is not None:
            raise PermissionDenied("An end user cannot change the metadata.", "Leave it out.")
        if name_of(command) in ("respond", "answer"):
            async with self._guarded(None):
                closed = await self._answer(session_id, command, request)
            is_own = closed.by == self._name
            return closed if is_own else replace(closed, by="", reason=None)
        async with self._guarded(session_id):
            answer = await self._service.command(session_id, command, request)
        if isinstance(answer, Receipt) and answer.code not in (None, *_ABOUT_THE_REQUEST):
            return replace(answer, reason=_HOST_FAULT[0], suggestion=_HOST_FAULT[1])
        return answer

    async def fork(
        self, session_id: str, new_id: str, after_turn: int | None, request: str | None = None
    ) -> None:
        async with self._guarded(session_id):
            await self._service.fork(session_id, new_id, after_turn, request)

    async def rewind(
        self, session_id: str, after_turn: int, effects: str, request: str | None = None
    ) -> None:
        async with self._guarded(session_id):
            await self._service.rewind(session_id, after_turn, effects, request)

    async def history(
        self, session_id: str, last: int | None, before: int | None, calls: bool, file_ids: bool
    ) -> list[PastTurn]:
        if calls:
            raise PermissionDenied("A turn's calls are for staff.", "Leave `calls` out.")
        async with self._guarded(session_id):
            turns = await self._service.history(session_id, last, before, False, file_ids)
        return list(map(_past_turn, turns))

    async def upload(self, session_id: str, file: File) -> Payload:
        async with self._guarded(session_id):
            return await self._service.upload(session_id, file)

    async def download(self, session_id: str, id: str) -> File:
        async with self._guarded(session_id):
            return await self._service.download(session_id, id)

    async def result(self, session_id: str, input_id: str) -> Result:
        async with self._guarded(session_id):
            found = await self._service.result(session_id, input_id)
        return Result(found.outcome, found.output, TURN_ERRORS.get(found.outcome, found.error))

    async def snapshot(self, session_id: str) -> Snapshot:
        """The questions that sub-agents put to the user are shown as the session's own."""
        async with self._guarded(session_id):
            whole = await self._service.snapshot(session_id)
            questions = await open_questions(self._service, whole)
        own = [_question(each, whole.session_id) for each in questions if each.to == USER]
        return Snapshot(
            session_id=whole.session_id,
            state=whole.state,
            last_seq=whole.last_seq,
            epoch=0,
            queue=whole.queue,
            pending=own,
            running=whole.running,
            agent="",
            metadata=None,
            turns=whole.turns,
            waiting_for="Your answer." if own else _waiting_for(whole),
            archived=whole.archived,
            text_question=whole.text_question,
            title=whole.title,
        )

    async def events(self, session_id: str, after: int) -> list[Event]:
        async with self._guarded(session_id):
            while page := await self._service.events(session_id, after):
                if shown := [each for each in map(self._event, page) if each]:
                    return shown
                after = page[-1].seq
        return []

    async def follow(self, session_id: str, after: int, live: bool) -> AsyncGenerator[Notification]:
        everything = self._service.follow(session_id, after, live)
        async with self._guarded(session_id), aclosing(everything):
            async for item in everything:
                if isinstance(item, Delta):
                    yield item
                elif isinstance(item, Event) and (shown := self._event(item)):
                    yield shown

    async def stream(self, session_id: str, input_id: str) -> AsyncGenerator[Delta]:
        deltas = self._service.stream(session_id, input_id)
        async with self._guarded(session_id), aclosing(deltas):
            async for delta in deltas:
                yield delta

    async def sessions(self, query: SessionQuery, limit: int) -> list[SessionInfo]:
        async with self._guarded(None):
            page = await self._service.sessions(_own(query), limit)
        return [replace(each, agent="", metadata=None, app_version=None) for each in page]

    async def count_sessions(self, query: SessionQuery) -> int:
        async with self._guarded(None):
            return await self._service.count_sessions(_own(query))

    async def pending(self, after: PendingCursor, limit: int) -> list[Pending]:
        """A short page is taken for the last, so this reads on until it has a full one."""
        own: list[Pending] = []
        limit = min(limit, PAGE_MAX)
        async with self._guarded(None):
            while len(own) < limit and (page := await self._service.pending(after, PAGE_MAX)):
                own += [_question(each, each.session_id) for each in page if each.to == USER]
                after = place_of(page[-1])
        return own[:limit]

    async def _answer(self, session_id: str, answer: Any, request: str | None) -> Any:
        """The kernel refuses a question that is not the user's, in whichever session it is."""
        try:
            return await self._service.command(session_id, answer, request)
        except NotFound:
            snapshot = await self._service.snapshot(session_id)
            questions = await open_questions(self._service, snapshot)
            askers = [q.session_id for q in questions if (q.id, q.to) == (answer.id, USER)]
            if not askers:
                raise
            return await self._service.command(askers[0], answer, request)

    @asynccontextmanager
    async def _guarded(self, session_id: str | None) -> AsyncIterator[None]:
        """Keeps the user out of a sub-agent's session, and the host's faults from the user."""
        try:
            if session_id and parent_by_id(session_id):
                async with self._in_order:
                    await refuse_sub_agent(self._service, session_id)
            yield
        except TenureError as error:
            raise for_end_user(error) from None

    def _event(self, event: Event) -> Event | None:
        type, whole = event.type, event.payload
        if type == e.ApprovalRelayed.TYPE:  # A sub-agent's question is shown as the session's own.
            type, whole = whole["type"], whole["payload"]
        fields = _FIELDS.get(type)
        if fields is None and whole.get("to") == USER:
            fields = _FIELDS_OF_OWN_QUESTIONS.get(type)
        if fields is None:
            return None
        payload = {name: whole[name] for name in fields if name in whole}
        if error := TURN_ERRORS.get(payload.get("outcome", "")):
            payload["error"] = error
        actor = event.actor if event.actor == self._name else ""
        return Event(event.session_id, event.seq, type, payload, event.time, actor)


async def open_questions(service: Service, snapshot: Snapshot) -> list[Pending]:
    """The open questions of a session, together with those of its sub-agents."""
    found = list(snapshot.pending)
    for child in snapshot.children:
        with suppress(NotFound):  # It has yet to be started.
            found += await open_questions(service, await service.snapshot(child))
    return found


async def refuse_sub_agent(service: Service, session_id: str) -> None:
    """Refuses an end user a sub-agent's session, whose inputs and outputs are not the user's."""
    with suppress(NotFound):
        if parent_by_id(session_id) and (await service.snapshot(session_id)).parent:
            raise PermissionDenied(
                "A sub-agent's session is for staff.", "Use the session that started it."
            )


def for_end_user(error: TenureError) -> TenureError:
    """An error as an end user may see it. A host's fault may name its files, so its text goes."""
    if error.code in _ABOUT_THE_REQUEST:
        return error
    logs.warning("request.failed", error=error)
    return type(error)(*_HOST_FAULT)


def _own(query: SessionQuery) -> SessionQuery:
    """A query that cannot match on anything that an end user does not see."""
    if query.agent is not None or query.metadata:
        raise PermissionDenied("Only staff can search by agent or metadata.", "Leave those out.")
    return query._replace(top_level=True)


def _past_turn(whole: PastTurn) -> PastTurn:
    return PastTurn(
        whole.number,
        whole.inputs,
        whole.outcome,
        whole.output,
        TURN_ERRORS.get(whole.outcome),
        whole.retried,
        said=whole.said,
        input_ids=whole.input_ids,
    )


def _question(whole: Pending, session_id: str) -> Pending:
    return Pending(
        whole.id,
        session_id,
        whole.kind,
        whole.name,
        whole.preview,
        whole.requested_at,
        reason=whole.reason if whole.kind == QUESTION else None,
        expires_at=whole.expires_at,
        editable=whole.editable,
        to=whole.to,
        schema=whole.schema,
    )


def _waiting_for(snapshot: Snapshot) -> str:
    if snapshot.state is COMPLETED:
        return snapshot.waiting_for
    return "The turn." if snapshot.running or snapshot.queue else "An input."
