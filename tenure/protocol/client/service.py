"""The `Service` of a host that is across a connection."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import count
from typing import Any, ParamSpec, TypeVar
from uuid import uuid4

from tenure.actors.hub import Notification
from tenure.actors.registry import in_doubt
from tenure.actors.transcript import Delta, TextChunk, Transcript
from tenure.api import validation
from tenure.kernel import commands as c
from tenure.kernel import events as e
from tenure.kernel.errors import Code, InvalidArgument, NotFound, RateLimited
from tenure.kernel.events import Event, Payload
from tenure.kernel.results import Deletion, Pending, Receipt, Result, SessionInfo, Snapshot
from tenure.protocol import methods as m
from tenure.protocol.client.client import Client, Interrupted
from tenure.protocol.notifications import news_in
from tenure.protocol.registry import Method
from tenure.supervision.actor import Node
from tenure.values import checks
from tenure.values.data import clean_text

P = ParamSpec("P")
R = TypeVar("R")


class RemoteService:
    """Arguments pass the same door as in the host, so that what JSON cannot hold is refused."""

    def __init__(self, link: Client) -> None:
        self.link = link
        self._prefix, self._numbers = uuid4().hex[:24], count()

    async def call(self, method: Method[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls any declared method that is safe to send twice."""
        return method.result.load(await self.link.call(method, method.request(*args, **kwargs)))

    async def command(
        self, session_id: str, command: c.CallerCommand, request: str | None = None
    ) -> Any:
        id, request = checks.name(session_id, "A session's id"), request or self._new_request()
        match command := validation.checked(command):
            case c.Send():
                return await self._send(id, command, request)
            case c.Control("delete"):
                return await self._delete(id, request)
            case c.Control(verb):
                return await self._change(request, m.CONTROLS[verb], id)
            case c.Create():
                return await self._change(request, m.create, id, *command)
            case c.Withdraw(input_id):
                return await self._change(request, m.withdraw, id, input_id)
            case c.TopUp(amounts):
                return await self._change(request, m.top_up, id, amounts)
            case c.Answer(question, True, reason, arguments):
                return await self._change(
                    request, m.respond, id, question, "approve", reason, arguments
                )
            case c.Answer(question, _, reason, arguments):
                return await self._change(
                    request, m.respond, id, question, "deny", reason, arguments
                )
            case c.Resolve():
                return await self._change(request, m.resolve, id, *command)
        raise InvalidArgument(f"{type(command).__name__} cannot cross a connection.")

    async def fork(
        self, session_id: str, new_id: str, after_turn: int | None, request: str | None = None
    ) -> None:
        checks.amount(after_turn, "after_turn")
        await self._change(request or self._new_request(), m.fork, session_id, new_id, after_turn)

    async def forks(self, session_id: str) -> list[str]:
        return await self.call(m.forks, session_id)

    async def delete_tenant(self, tenant: str) -> Deletion:
        tenant = checks.name(tenant, "A tenant's name")
        try:
            return await self._change(self._new_request(), m.delete_tenant, tenant)
        except Interrupted:
            raise in_doubt("The connection was lost.") from None

    async def result(self, session_id: str, input_id: str) -> Result:
        return await self.call(m.result, session_id, checks.name(input_id, "input_id"))

    async def snapshot(self, session_id: str) -> Snapshot:
        return await self.call(m.snapshot, session_id)

    async def events(self, session_id: str, after: int) -> list[Event]:
        page = await self.call(m.events, session_id, checks.amount(after, "after"))
        return [envelope.event() for envelope in page]

    def follow(self, session_id: str, after: int, live: bool) -> AsyncGenerator[Notification]:
        return self._follow(session_id, checks.amount(after, "after"), live)

    def stream(self, session_id: str, input_id: str) -> AsyncGenerator[Delta]:
        return self._stream(session_id, checks.name(input_id, "input_id"))

    async def sessions(
        self, after: str, limit: int, state: str | None, archived: bool
    ) -> list[SessionInfo]:
        return await self.call(m.sessions, clean_text(after), limit, state, bool(archived))

    async def pending(self, after: tuple[str, str], limit: int) -> list[Pending]:
        return await self.call(m.pending, *after, limit)

    async def stack(self, session_id: str) -> list[str]:
        return await self.call(m.stack, session_id)

    async def tree(self, limit: int | None) -> Node:
        return await self.call(m.tree, limit)

    async def kill(self, path: str) -> None:
        await self._change(self._new_request(), m.kill, clean_text(path))

    async def diagnostics(self) -> Payload:
        return await self.call(m.diagnostics)

    async def bundle(self) -> Payload:
        return await self.call(m.bundle)

    async def smoke(self) -> Payload:
        return await self.call(m.smoke)

    def _new_request(self) -> str:
        return f"{self._prefix}{next(self._numbers):08x}"

    async def _change(
        self, request: str, method: Method[P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        params = method.request(*args, **kwargs)
        params["requestId"] = request
        return method.result.load(await self.link.call(method, params))

    async def _send(self, id: str, send: c.Send, request: str) -> Receipt:
        losses = self.link.losses
        try:
            receipt = await self._change(request, m.send, id, *send[:-1], *send.create)
            unheard = receipt.code is Code.DEPENDENCY_UNAVAILABLE
        except RateLimited as refusal:
            receipt, unheard = Receipt.rejecting(send.input_id or request, refusal), True
        if self.link.losses == losses:
            return receipt
        if unheard:  # The second attempt was turned away, which says nothing of the first.
            raise in_doubt(receipt.reason or "")
        return receipt if send.input_id else replace(receipt, duplicate=False)

    async def _delete(self, id: str, request: str) -> Deletion:
        try:
            return await self._change(request, m.delete, id)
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
        text = _Text()
        while True:
            text.start_over()
            params = m.resume.request(session_id, after, live)
            with suppress(Interrupted):
                async with aclosing(self.link.listen(m.resume, params)) as notes:
                    async for note in notes:
                        news = news_in(note["method"], note["params"])
                        if isinstance(news, Delta):
                            news = text.hear(news)
                        elif isinstance(news, Event):
                            after = news.seq
                            ended = news.type == e.TurnEnded.TYPE and news.payload["input_ids"]
                            if ended and text.is_of(ended) and (last := text.finish()) is not None:
                                yield last
                        if news is not None:
                            yield news

    async def _stream(self, session_id: str, input_id: str) -> AsyncGenerator[Delta]:
        text = _Text()
        while True:
            text.start_over()
            params = m.stream.request(session_id, input_id)
            with suppress(Interrupted):
                async with aclosing(self.link.listen(m.stream, params)) as notes:
                    async for note in notes:
                        news = news_in(note["method"], note["params"])
                        if isinstance(news, Delta) and (delta := text.hear(news)) is not None:
                            yield delta
                if (last := text.finish()) is not None:
                    yield last
                return


class _Text:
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

    def hear(self, delta: Delta) -> Delta | None:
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
