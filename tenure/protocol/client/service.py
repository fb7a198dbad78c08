"""The `Service` of a host that is across a connection."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, ParamSpec, TypeVar, cast
from uuid import uuid4

from msgspec import structs
from msgspec.structs import asdict, astuple

from tenure.actors.hub import Notification
from tenure.actors.registry import in_doubt
from tenure.actors.transcript import Delta, TextChunk, Transcript
from tenure.api import files, uploads
from tenure.api.service import Held, PendingCursor, in_order
from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.command_table import TABLE
from tenure.kernel.errors import Code, InvalidArgument, NotFound, RateLimited
from tenure.kernel.events import Event, Json, Payload
from tenure.kernel.results import (
    Deletion,
    LimitUse,
    Pending,
    Receipt,
    Schedule,
    SessionInfo,
    TenantInfo,
)
from tenure.ports.store import AuditQuery, SessionQuery
from tenure.protocol import methods as m
from tenure.protocol.client.client import Client, Interrupted
from tenure.protocol.notifications import parse_notification
from tenure.protocol.registry import METHODS, Method
from tenure.supervision.actor import Node
from tenure.values import checks, validation
from tenure.values.data import BYTES_MAX
from tenure.values.files import File, has_data, parts_of

P = ParamSpec("P")
R = TypeVar("R")

_DELETE: Method[..., Deletion] = METHODS["session.delete"]
_QUERIES = {s.name: METHODS[s.wire_name] for s in TABLE.values() if s.wire_name and not s.rule}


class RemoteService:
    """Calls the protocol's methods. It checks arguments first, since JSON cannot hold them all."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._prefix, self._numbers = uuid4().hex[:24], count()
        self._with_each_call: Payload = {}
        self._held: Held = {}

    def for_tenant(self, tenant: str) -> RemoteService:
        other = copy(self)
        other._with_each_call = {"forTenant": checks.tenant(tenant)}
        return other

    async def call(self, method: Method[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls any declared method that is safe to send twice."""
        return method.result.load(await self._call(method, method.request(*args, **kwargs)))

    async def command(
        self, session_id: str, command: c.CallerCommand, request: str | None = None
    ) -> Any:
        id, request = checks.name(session_id, "A session's id"), request or self._new_request()
        command = validation.checked(command)
        if _has_large_files(command, self._piece_bytes) or id in self._held:
            command = await in_order(self._held, id, self._uploaded(id, command))
        if isinstance(command, c.Send):
            return await self._send(id, command, request)
        if isinstance(command, c.Signal):
            *fields, create = astuple(command)
            return await self._change(request, m.signal, id, *fields, *astuple(create))
        spec = TABLE[type(command)]
        if spec.name == "delete":
            return await self._delete(id, request)
        if spec.wire_name is None:
            raise InvalidArgument(f"{type(command).__name__} cannot cross a connection.")
        return await self._change(request, METHODS[spec.wire_name], id, *astuple(command))

    def __getattr__(self, name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        """Each query of the command table is a call of its method."""
        if name not in _QUERIES:
            raise AttributeError(name)
        return partial(self.call, _QUERIES[name])

    async def fork(
        self, session_id: str, new_id: str, after_turn: int | None, request: str | None = None
    ) -> None:
        checks.amount(after_turn, "after_turn")
        await self._change(request or self._new_request(), m.fork, session_id, new_id, after_turn)

    async def rewind(
        self, session_id: str, after_turn: int, effects: str, request: str | None = None
    ) -> None:
        arguments = validation.rewind_arguments(after_turn, effects)
        await self._change(request or self._new_request(), m.rewind, session_id, *arguments)

    async def upload(self, session_id: str, file: File) -> Payload:
        """Sends the file in pieces that each fit in a frame. Its id is theirs, joined."""
        data, size = file.base64 or "", self._piece_bytes
        if len(data.rstrip("=")) * 3 // 4 > BYTES_MAX:
            raise uploads.too_large()
        pieces = [
            await self.call(m.upload, session_id, data[at : at + size], file.media_type, file.name)
            for at in range(0, len(data) or 1, size)
        ]
        return pieces[0] | {"id": "+".join(piece["id"] for piece in pieces)}

    async def download(self, session_id: str, id: str) -> File:
        part = await self.call(m.download, session_id, checks.text(id, "A file's id"))
        return File.from_json(part)

    @property
    def _piece_bytes(self) -> int:
        """How much base64 goes in one frame, with room to spare."""
        return self.client.welcome.frame_max_bytes // 8 * 4

    async def _uploaded(self, id: str, command: Any) -> Any:
        """The command with ids in place of its files' bytes, if those are too many for a frame."""
        if not _has_large_files(command, self._piece_bytes):
            return command
        uploads = {
            part["data"]: (await self.upload(id, File.from_json(part)))["id"]
            for part in filter(has_data, parts_of(command.content))
        }
        content = files.with_ids_in(command.content, lambda part: uploads[part["data"]])
        return structs.replace(command, content=content)

    async def delete_tenant(self, tenant: str) -> Deletion:
        tenant = checks.name(tenant, "A tenant's name")
        return await self._change(self._new_request(), m.delete_tenant, tenant)

    async def events(self, session_id: str, after: int) -> list[Event]:
        page = await self.call(m.events, session_id, checks.amount(after, "after"))
        return [envelope.event() for envelope in page]

    def follow(self, session_id: str, after: int, live: bool) -> AsyncGenerator[Notification]:
        return self._follow(session_id, checks.amount(after, "after"), live)

    def stream(self, session_id: str, input_id: str) -> AsyncGenerator[Delta]:
        return self._stream(session_id, checks.name(input_id, "input_id"))

    async def sessions(self, query: SessionQuery, limit: int) -> list[SessionInfo]:
        return await self.call(m.sessions, limit=limit, **_chosen(query))

    async def count_sessions(self, query: SessionQuery) -> int:
        return await self.call(m.count_sessions, **_chosen(query))

    async def audit(self, query: AuditQuery, limit: int) -> list[Event]:
        *filters, after = validation.checked_audit(query)
        params: Any = *filters, *(after or (None, "", 0)), limit
        return [envelope.event() for envelope in await self.call(m.audit, *params)]

    async def pending(self, after: PendingCursor, limit: int) -> list[Pending]:
        return await self.call(m.pending, after[1], after[2], limit, after[0])

    async def app_versions(self) -> dict[str, int]:
        return await self.call(m.app_versions)

    async def schedule(
        self, session_id: str, create: c.Create, command: c.CallerCommand
    ) -> Schedule:
        id, agent = checks.name(session_id, "A session's id"), validation.checked(create).agent
        fields = asdict(validation.checked(command))
        return await self._change(self._new_request(), m.schedule, id, **fields, agent=agent)

    async def schedules(
        self, after: tuple[str, str], limit: int, name: str | None
    ) -> list[Schedule]:
        return await self.call(m.schedules, *after, limit, name)

    async def unschedule(self, name: str, expected: Payload | None = None) -> bool:
        name = checks.name(name, "The name")
        return await self._change(self._new_request(), m.unschedule, name, expected)

    async def tenants(self, after: str, limit: int, waiting: bool) -> list[TenantInfo]:
        return await self.call(m.tenants, after, limit, waiting)

    async def totals(self) -> TenantInfo:
        return await self.call(m.totals)

    async def tree(self, limit: int | None, path: str | None = None) -> Node:
        path = None if path is None else checks.text(path, "The path")
        return await self.call(m.tree, checks.optional_count(limit, "limit"), path)

    async def kill(self, path: str, incarnation: str | None = None) -> None:
        target = checks.text(path, "The path"), checks.optional_name(incarnation, "incarnation")
        await self._change(self._new_request(), m.kill, *target)

    async def limits(self) -> list[LimitUse]:
        return await self.call(m.limits)

    async def reload(self) -> str:
        return await self.call(m.reload)

    async def diagnostics(self) -> Payload:
        return await self.call(m.diagnostics)

    async def changes(self) -> list[Payload]:
        found: list[Payload] = []
        while page := await self.call(m.changes, len(found)):
            found += page
        return found

    async def bundle(self) -> Payload:
        return await self.call(m.bundle)

    async def smoke(self) -> Payload:
        return await self.call(m.smoke)

    def _call(self, method: Method[..., Any], params: Payload) -> Awaitable[Json]:
        return self.client.call(method, params | self._with_each_call)

    def _listen(self, method: Method[..., Any], params: Payload) -> AsyncGenerator[Payload]:
        return self.client.listen(method, params | self._with_each_call)

    def _new_request(self) -> str:
        return f"{self._prefix}{next(self._numbers):08x}"

    async def _change(
        self, request: str, method: Method[P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """For a method that may not be resent, a lost connection leaves the outcome in doubt."""
        params = method.request(*args, **kwargs)
        params["requestId"] = request
        try:
            answer = await self._call(method, params)
        except Interrupted:
            raise in_doubt("The connection was lost.") from None
        # An older host may answer with nothing where this release has something to tell.
        return cast(R, None) if answer is None else method.result.load(answer)

    async def _send(self, id: str, send: c.Send, request: str) -> Receipt:
        losses = self.client.losses
        try:
            *fields, create = astuple(send)
            receipt = await self._change(request, m.send, id, *fields, *astuple(create))
            refused = receipt.code is Code.DEPENDENCY_UNAVAILABLE
        except RateLimited as refusal:
            receipt, refused = Receipt.rejecting(send.input_id or request, refusal), True
        if self.client.losses == losses:
            return receipt
        if refused:  # The second attempt was turned away, which says nothing of the first.
            raise in_doubt(receipt.reason or "")
        return receipt if send.input_id else replace(receipt, duplicate=False)

    async def _delete(self, id: str, request: str) -> Deletion:
        params = _DELETE.request(id) | {"requestId": request}
        try:
            answer = await self._call(_DELETE, params)
            # A host of protocol 1.0 deletes that one session, and answers with nothing.
            return Deletion(1) if answer is None else _DELETE.result.load(answer)
        except Interrupted:
            with suppress(NotFound):
                await self.snapshot(id)
                raise in_doubt("The connection was lost, and a session has that id.") from None
            with suppress(NotFound):  # It is gone, but its sub-agents and its traces may not be.
                rest = await self._delete(id, request)
                return replace(rest, sessions=rest.sessions + 1)
            return Deletion(1)

    async def _follow(
        self, session_id: str, after: int, live: bool
    ) -> AsyncGenerator[Notification]:
        text = _StreamedText()
        while True:
            text.start_over()
            params = m.resume.request(session_id, after, live)
            with suppress(Interrupted):
                async with aclosing(self._listen(m.resume, params)) as messages:
                    async for message in messages:
                        item = parse_notification(message["method"], message["params"])
                        if isinstance(item, Delta):
                            item = text.receive(item)
                        elif isinstance(item, Event):
                            after = item.seq
                            ended = item.type == e.TurnEnded.TYPE and item.payload["input_ids"]
                            if ended and text.is_of(ended) and (last := text.finish()) is not None:
                                yield last
                        if item is not None:
                            yield item

    async def _stream(self, session_id: str, input_id: str) -> AsyncGenerator[Delta]:
        text = _StreamedText()
        while True:
            text.start_over()
            params = m.stream.request(session_id, input_id)
            with suppress(Interrupted):
                async with aclosing(self._listen(m.stream, params)) as messages:
                    async for message in messages:
                        item = parse_notification(message["method"], message["params"])
                        if isinstance(item, Delta) and (delta := text.receive(item)) is not None:
                            yield delta
                if (last := text.finish()) is not None:
                    yield last
                return


def _chosen(query: SessionQuery) -> Payload:
    """The fields that are not at their defaults, which are all that an older host must know."""
    fields = validation.checked_query(query)._asdict()
    return {name: value for name, value in fields.items() if value != query._field_defaults[name]}


def _has_large_files(command: c.CallerCommand, limit: int) -> bool:
    parts = parts_of(command.content) if isinstance(command, c.Send) else []
    return sum(len(part["data"]) for part in parts if has_data(part)) > limit


class _StreamedText:
    """A turn's text across subscriptions, each of which sends it from the start.

    It mirrors the host's transcript as another host would, so the reader gets only what is new.
    """

    def __init__(self) -> None:
        self._deltas: list[Delta] = []
        self._mirror = Transcript("", (), self._deltas.append)
        self._received = 0

    def is_of(self, input_ids: list[str] | tuple[str, ...]) -> bool:
        return not set(self._mirror.input_ids).isdisjoint(input_ids)

    def start_over(self) -> None:
        self._received = 0

    def receive(self, delta: Delta) -> Delta | None:
        if not self.is_of(delta.input_ids):
            self._mirror, self._received = Transcript("", (), self._deltas.append), 0
        offset = max(0, self._received - delta.discard)
        self._received = offset + len(delta)
        self._mirror.mirror(TextChunk("", delta.input_ids, offset, delta.text))
        return self._deltas.pop() if self._deltas else None

    def finish(self) -> Delta | None:
        """Takes back what the latest subscription, if it sent any text, stopped short of."""
        self._mirror.finish()
        self._mirror = Transcript("", (), self._deltas.append)
        return self._deltas.pop() if self._deltas else None
