"""The `Service` of a host in this process. Any thread's event loop may call it."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import AsyncGenerator, Awaitable, Callable
from copy import copy
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from tenure import logs
from tenure.actors.hub import Notification
from tenure.actors.registry import Ask, InDoubt
from tenure.actors.transcript import Delta
from tenure.api import subscriptions
from tenure.api.service import (
    PAGE_MAX,
    SCHEDULES_PAGE_MAX,
    Caller,
    Held,
    PendingCursor,
    ServiceParts,
    in_order,
)
from tenure.bridge import Reply, in_worker, on_scheduler
from tenure.journal.reading import Reader
from tenure.kernel import commands as c
from tenure.kernel.command_table import COMMANDS
from tenure.kernel.errors import Conflict, DependencyUnavailable, NotFound, RateLimited
from tenure.kernel.events import Event, Json, Origin, Payload, SessionKey
from tenure.kernel.model import ITEMS
from tenure.kernel.results import (
    USER,
    Answered,
    Deletion,
    LimitUse,
    PastTurn,
    Pending,
    Receipt,
    Result,
    Schedule,
    SessionInfo,
    Snapshot,
    TenantInfo,
)
from tenure.kernel.rules import questions
from tenure.ports.store import AuditQuery, SessionQuery
from tenure.supervision.actor import Node
from tenure.values import checks, validation
from tenure.values.files import File, is_reference, parts_of

T = TypeVar("T")

_ANSWER, _DELETE = COMMANDS["answer"], COMMANDS["delete"]
_ANSWERS = {
    _ANSWER: "question",
    COMMANDS["respond"]: "approval",
    COMMANDS["resolve"]: "confirmation",
}


class LocalService:
    """Serves one caller from the actors and the store of this process."""

    def __init__(self, parts: ServiceParts, caller: Caller, reader: Reader | None = None) -> None:
        """A `reader` takes the place of the host's own for snapshots and listings."""
        checks.tenant(caller.tenant)
        self.parts, self.caller, self._reader = parts, caller, reader or parts.reader
        self._held: Held = {}

    def for_tenant(self, tenant: str) -> LocalService:
        other = copy(self)
        other.caller = self.caller._replace(tenant=checks.tenant(tenant))
        return other

    async def command(
        self, session_id: str, command: c.CallerCommand, request: str | None = None
    ) -> Any:
        key, command, parts = self._key(session_id), validation.checked(command), self.parts
        request_id = checks.name(request, "A request's id") if request else parts.ports.ids.new()
        if type(command) is _ANSWER or _has_references(command) or key in self._held:
            command = await in_order(self._held, key, self._prepared_command(key, command))
        with parts.trace(key, command) as trace_id:
            reply = self._ask(key, command, request_id, trace_id, request is not None)
            if type(command) is _DELETE:
                from tenure.api.deletion import delete_session

                return await delete_session(parts, self._ask, self.caller.name, key, reply)
            if type(command) in _ANSWERS:
                return await self._answered(key, command, request_id, reply)
            try:
                answer = await reply
            except (DependencyUnavailable, RateLimited) as refusal:
                if not isinstance(command, c.Send) or isinstance(refusal, InDoubt):
                    raise
                answer = Receipt.rejecting(command.input_id or request_id, refusal)
        if isinstance(answer, Receipt):
            parts.on_receipt(answer)
            if answer.code:
                logs.info("input.rejected", session=key.id, code=answer.code, reason=answer.reason)
        return answer

    async def fork(
        self, session_id: str, new_id: str, after_turn: int | None, request: str | None = None
    ) -> None:
        from tenure.journal import rewinding

        checks.optional_count(after_turn, "after_turn")
        key, ports = self._key(session_id), self.parts.ports
        read = partial(rewinding.fork, ports.store, ports.blobs, key, after_turn)
        await self.command(new_id, await subscriptions.read(self.parts, key, read), request)

    async def rewind(
        self, session_id: str, after_turn: int, effects: str, request: str | None = None
    ) -> None:
        from tenure.journal import rewinding

        after_turn, effects = validation.rewind_arguments(after_turn, effects)
        key, ports = self._key(session_id), self.parts.ports
        wish = after_turn, effects == "keep", request, self.caller.staff
        read = partial(rewinding.rewind, ports.store, ports.blobs, key, *wish)
        if command := await subscriptions.read(self.parts, key, read):
            await self.command(session_id, command, request)

    async def history(
        self, session_id: str, last: int | None, before: int | None, calls: bool, file_ids: bool
    ) -> list[PastTurn]:
        key, last = self._key(session_id), PAGE_MAX if last is None else min(last, PAGE_MAX)
        page = partial(self.parts.reader.history(key).page, last, before, calls)
        turns = await subscriptions.read(self.parts, key, page)
        if file_ids:
            from tenure.api import files

            return list(map(files.with_ids, turns))
        return turns

    async def upload(self, session_id: str, file: File) -> Payload:
        from tenure.api import files

        return await self._read(files.upload, self.parts.ports, self._key(session_id), file)

    async def download(self, session_id: str, id: str) -> File:
        return await self._read(self._file, self._key(session_id), checks.text(id, "A file's id"))

    def _file(self, key: SessionKey, id: str) -> File:
        from tenure.api import files

        return files.find(self.parts.ports, self.parts.reader, key, id)

    async def forks(self, session_id: str) -> list[str]:
        from tenure.journal import lineage

        ports = self.parts.ports
        return await self._read(lineage.forks, ports.store, ports.blobs, self._key(session_id))

    async def delete_tenant(self, tenant: str) -> Deletion:
        from tenure.api.deletion import delete_tenant

        tenant = checks.tenant(checks.name(tenant, "A tenant's name"))
        return await delete_tenant(self.parts, self._ask, self.caller.name, tenant)

    async def result(self, session_id: str, input_id: str) -> Result:
        return await subscriptions.result(self.parts, self._key(session_id), input_id)

    async def snapshot(self, session_id: str) -> Snapshot:
        key = self._key(session_id)
        found = await subscriptions.read(self.parts, key, partial(self._reader.snapshot, key))
        if any(each.consent for each in found.pending):
            return dataclasses.replace(found, pending=self._for_caller(found.pending))
        return found

    async def events(self, session_id: str, after: int) -> list[Event]:
        checks.count(after, "after")
        key = self._key(session_id)
        page = partial(self.parts.reader.events, key, after)
        return await subscriptions.read(self.parts, key, page)

    def follow(self, session_id: str, after: int, live: bool) -> AsyncGenerator[Notification]:
        checks.count(after, "after")
        return subscriptions.follow(self.parts, self._key(session_id), after, live)

    def stream(self, session_id: str, input_id: str) -> AsyncGenerator[Delta]:
        input_id = checks.name(input_id, "input_id")
        return subscriptions.stream(self.parts, self._key(session_id), input_id)

    async def sessions(self, query: SessionQuery, limit: int) -> list[SessionInfo]:
        query = await self._prepared(query)
        return await self._read(self._reader.sessions, self.caller.tenant, query, _page(limit))

    async def count_sessions(self, query: SessionQuery) -> int:
        query = await self._prepared(query)
        return await self._read(self._reader.count_sessions, self.caller.tenant, query)

    async def _prepared(self, query: SessionQuery) -> SessionQuery:
        """Checks a query, and brings the search index up to date if the query needs it."""
        query = validation.checked_query(query)
        if query.needs_index:
            await self._catch_up(query.prefix)
        return query

    async def _catch_up(self, prefix: str) -> None:
        await self.parts.indexer().catch_up(self.caller.tenant, prefix)

    async def audit(self, query: AuditQuery, limit: int) -> list[Event]:
        query, tenant = validation.checked_audit(query), self.caller.tenant
        await self._catch_up(query.session or "")
        return await self._read(self._reader.audit, tenant, query, _page(limit))

    async def pending(self, after: PendingCursor, limit: int) -> list[Pending]:
        at, session, id = after[0], checks.text(after[1], "after"), checks.text(after[2], "after")
        if at is None and id:
            at = (await self._read(self._reader.item, self._key(session), id))["requested_at"]
        place = float(checks.amount(at or 0, "afterRequestedAt")), session, id
        found = await self._read(self._reader.pending, self.caller.tenant, place, _page(limit))
        return self._for_caller(found)

    def _for_caller(self, items: list[Pending]) -> list[Pending]:
        return [questions.seen_by(self.caller.subject, each) for each in items]

    async def answer_to(self, session_id: str, id: str) -> Answered | None:
        return await self._read(self.parts.reader.answer_to, self._key(session_id), id)

    async def app_versions(self) -> dict[str, int]:
        return await self._read(self._reader.store.app_versions, self.caller.tenant)

    async def tenants(self, after: str, limit: int, waiting: bool) -> list[TenantInfo]:
        after, limit = checks.text(after, "after"), _page(limit)
        found = await self._read(self._reader.store.tenants, after, limit + 1, waiting)
        return [each for each in found if each.name != after][:limit]

    async def totals(self) -> TenantInfo:
        name = self.caller.tenant
        found = await self._read(self._reader.store.tenants, name, 1, False)
        return found[0] if found and found[0].name == name else TenantInfo(name, 0, 0, 0, 0, 0)

    async def schedule(
        self, session_id: str, create: c.Create, command: c.CallerCommand
    ) -> Schedule:
        from tenure.api.schedules import set_schedule

        now = self.parts.ports.clock.now()
        return await set_schedule(self, session_id, create, command, now)

    async def schedules(
        self, after: tuple[str, str], limit: int, name: str | None
    ) -> list[Schedule]:
        after = checks.text(after[0], "after"), checks.text(after[1], "after")
        limit, name = min(_page(limit), SCHEDULES_PAGE_MAX), checks.optional_name(name, "The name")
        return await self._read(self._reader.schedules, self.caller.tenant, after, limit, name)

    async def unschedule(self, name: str, expected: Payload | None = None) -> bool:
        from tenure.api.schedules import unschedule

        return await unschedule(self, name, expected)

    async def stack(self, session_id: str) -> list[str]:
        key, peers = self._key(session_id), self.parts.peers
        self.parts.ports.scheduler.soon(self.parts.stack, key, reply := Reply())
        here: list[str] = await reply.future
        if here or not peers:
            return here
        return next(filter(None, (await peers.ask_all(["stack", key])).values()), [])

    async def tree(self, limit: int | None, path: str | None = None) -> Node:
        parts, limit = self.parts, checks.optional_count(limit, "limit")
        path = None if path is None else checks.text(path, "The path")
        root = await on_scheduler(parts.ports.scheduler, partial(parts.tree.describe, limit, path))
        if peers := parts.peers:
            hosts = await (peers.trees(limit) if path is None else peers.ways_to(path))
            root.children += [hosts] if hosts.children else []
        return root

    async def kill(self, path: str, incarnation: str | None = None) -> None:
        """Kills an actor. It is logged even if the caller leaves, or this cuts its connection."""
        target = checks.text(path, "The path"), checks.optional_name(incarnation, "incarnation")
        if await asyncio.shield(self._kill(*target)):
            return
        if incarnation:
            raise Conflict(
                f"The actor that was at {path!r} has restarted or ended since.",
                "Nothing was killed. Look at the tree again.",
            )
        raise NotFound(
            f"No actor is at {path!r}.",
            "`tenure tree` lists the paths. An idle or waiting session has no actor.",
        )

    async def _kill(self, path: str, incarnation: str | None) -> bool:
        parts = self.parts
        here = await on_scheduler(parts.ports.scheduler, lambda: parts.tree.kill(path, incarnation))
        if killed := (parts.peers and await parts.peers.kill(path, incarnation)) or here:
            logs.info("actor.killed", path=path, by=self.caller.name)
        return bool(killed)

    async def limits(self) -> list[LimitUse]:
        from tenure.api.limits import add_up

        parts = self.parts
        here = await on_scheduler(parts.ports.scheduler, parts.describe_limits)
        elsewhere = await parts.peers.ask_all(["limits"]) if parts.peers else {}
        return add_up([here, *elsewhere.values()])

    async def reload(self) -> str:
        logs.info("workers.reloading", by=self.caller.name)
        return await self.parts.reload()

    async def diagnostics(self) -> dict[str, Any]:
        return await self.parts.diagnostics()

    def _ask(
        self,
        key: SessionKey,
        command: c.Command,
        request: str | None = None,
        trace_id: str | None = None,
        resent: bool = False,
    ) -> Awaitable[Any]:
        """Returns the reply's future. It queues at once, so a caller's commands stay in order."""
        _, name, subject, staff, meant = self.caller
        expected = meant[1] if meant and meant[0] == key.id else None
        origin = Origin(name, request, trace_id, subject, staff, expected)
        ask, reply = Ask(command, origin, resent), Reply()
        self.parts.ports.scheduler.defer(self.parts.ingress.call, key, ask, reply)
        return reply.future

    async def _prepared_command(self, key: SessionKey, command: Any) -> Any:
        """Does for a command what takes a read, and so is no work for its session's actor."""
        if type(command) is _ANSWER:
            await self._read(self._check_answer, key, command)
        elif _has_references(command):
            return replace(command, content=await self._read(self._with_data, key, command))
        return command

    def _with_data(self, key: SessionKey, send: c.Send) -> Json:
        from tenure.api import files

        find = partial(self._file, key)
        try:
            return files.with_data(send.content, find)
        except NotFound:
            admitted = self.parts.reader.content(key, send.input_id) if send.input_id else None
            return files.with_data(files.as_admitted(send.content, admitted), find)

    async def _answered(
        self, key: SessionKey, answer: Any, request: str, reply: Awaitable[Answered | None]
    ) -> Answered | None:
        """The reply to an answer. One that came too late is told whose it was that counted."""
        earlier = partial(self._read, self.parts.reader.answer_to, key, answer.id, request)
        try:
            return await reply or await earlier()
        except Conflict:
            if not (self.caller.staff and (closed := await earlier())) or closed.counted:
                raise
            if closed.verdict in ("expired", "withdrawn"):  # No one's answer counted.
                raise
            kind = _ANSWERS[type(answer)]
            raise questions.not_open(kind, answer.id, f"it was {closed}") from None

    def _check_answer(self, key: SessionKey, answer: Any) -> None:
        """Raises if the value does not fit an open question. The session makes other refusals."""
        from tenure.values import answers

        [row] = self.parts.reader.rows(key, [(ITEMS, answer.id)]).values()
        is_open = row and "schema" in row and "answer" not in row
        if row and is_open and (self.caller.staff or row.get("to") == USER):
            answers.checked(answer.value, row["schema"])

    def _key(self, session_id: str) -> SessionKey:
        return SessionKey(self.caller.tenant, checks.name(session_id, "A session's id"))

    async def _read(self, read: Callable[..., T], *args: object) -> T:
        return await in_worker(self.parts.ports.readers, partial(read, *args))


def _has_references(command: c.CallerCommand) -> bool:
    if type(command) is not c.Send or not isinstance(command.content, dict | list):
        return False
    return any(map(is_reference, parts_of(command.content)))


def _page(limit: int) -> int:
    return min(checks.count(limit, "limit"), PAGE_MAX)
