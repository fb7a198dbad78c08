"""The host's end of one JSON-RPC connection, whatever carries it.

Every call runs in a task of its own, started in the order of arrival. So a call that waits holds
up no other, and inputs are admitted in the order in which they were sent.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from tenure.kernel.errors import Conflict, InvalidArgument, NotFound, RateLimited, TenureError
from tenure.kernel.events import Json, Payload
from tenure.kernel.rules.lifecycle import EXPECTABLE
from tenure.protocol import frames, methods, notifications, trace
from tenure.protocol.channel import Channel, FrameWriter, array
from tenure.protocol.context import ServerContext
from tenure.protocol.grants import Grant
from tenure.protocol.registry import METHODS, Method, camel
from tenure.protocol.request import RpcCall
from tenure.values import checks
from tenure.values.data import clean_text

CALLS_MAX = 20_000
"""Unanswered calls and subscriptions, on one connection."""
BATCH_MAX = 1000
UNREAD_MAX = 256 * 1024 * 1024
"""A client that leaves this many bytes of answers unread is dropped."""

_BATCH_BYTES = 256 * 1024
_FRAMES_PER_ROUND = 256
_FOR_ANY_CALLER = (methods.initialize, methods.cancel)
_WAITING = (METHODS["session.result"], methods.stream, methods.smoke, methods.bundle)
_NULL_RESULTS = {"1.0": ("approval.respond", "effect.resolve", "session.delete")}
"""By an earlier version of the protocol, the methods whose result is null in it."""

_Answer = Callable[[bytes | None], None]
"""Called once for each request, with None if it is to get no answer."""


class Connection:
    """Reads one client's requests, checks them against its grant, and serves them."""

    def __init__(self, context: ServerContext, grant: Grant, channel: Channel) -> None:
        self.context, self.grant, self._channel = context, grant, channel
        self.outbox = FrameWriter(channel)
        self._initialized: RpcCall | None = None
        """The call of `initialize`, whose tenant and service every later call has."""
        self._null_results: tuple[str, ...] = ()
        self._tasks: dict[RpcCall, asyncio.Task[None]] = {}
        self._by_id: dict[frames.Id, set[RpcCall]] = {}
        self._changing: dict[object, asyncio.Task[None]] = {}
        self._writing = asyncio.ensure_future(self.outbox.run())

    async def serve(self, *, drain_timeout: float = 0) -> None:
        """Serves until the client has gone. One that stops sending still gets answers a while."""
        try:
            await self.while_connected(self.read())
            await self.drain(drain_timeout)
        finally:
            self.close()

    async def read(self) -> None:
        """Takes requests until there are no more. It may be cancelled and called again."""
        with suppress(OSError):
            while True:
                for _ in range(_FRAMES_PER_ROUND):
                    await self.outbox.room()
                    if (frame := await self._channel.receive()) is None:
                        return
                    if self._take(frame):
                        break
                await asyncio.sleep(0)  # A flood must not keep the loop from other clients.

    async def drain(self, drain_timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(drain_timeout):
                await self.while_connected(self._finish())

    async def while_connected(self, work: Awaitable[None]) -> None:
        """Does the work, unless it turns out that the client can no longer be written to."""
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self._writing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not task.cancel():
                task.result()

    def close(self) -> None:
        self._writing.cancel()
        for task in self._tasks.values():
            task.cancel()

    # ---- For methods ----

    def initialize(
        self, call: RpcCall, version: str, tenant: str | None, user: str | None, batches: bool
    ) -> None:
        if self._initialized:
            raise Conflict("The connection is initialized already.", "Open another one.")
        call.act_for(tenant, user)
        self.outbox.batch_bytes = _BATCH_BYTES if batches else 0
        self._null_results = _NULL_RESULTS.get(version, ())
        self._initialized = call

    def cancel(self, id: frames.Id) -> None:
        for call in self._by_id.get(id, ()):
            self._tasks[call].cancel()

    # ---- Requests ----

    def _take(self, frame: bytes) -> bool:
        """Starts the requests in a frame, and returns whether it was a batch."""
        limit = self.context.limits.frame_max_bytes
        if len(frame) > limit:
            self._put(frames.failure(None, frames.too_large(limit), frames.INVALID_REQUEST))
            return False
        try:
            message = frames.parse(frame)
        except InvalidArgument as error:
            self._put(frames.failure(None, error, frames.PARSE_ERROR))
            return False
        if type(message) is not list or not 0 < len(message) <= BATCH_MAX:
            self._start(message, self._put)
            return False
        answer = self._put if self.outbox.batch_bytes else _Batch(len(message), self._put_array).add
        for request in message:
            self._start(request, answer)
        return True

    def _start(self, request: Json, answer: _Answer) -> None:
        id = _id_of(request)
        if not _well_formed(request, id):
            error: TenureError = InvalidArgument(
                "That is not a JSON-RPC 2.0 request.",
                f'Send {{"jsonrpc": "2.0", "id", "method", "params"}}, or up to {BATCH_MAX:,} '
                "of them in an array.",
            )
            return answer(frames.failure(id, error, frames.INVALID_REQUEST))
        if "id" not in request:
            answer = partial(_no_answer, answer)
        method = METHODS.get(request["method"])
        if method is None:
            error = NotFound(
                f"There is no method {request['method']!r:.80}.",
                "The answer to initialize lists this host's methods.",
            )
            return answer(frames.failure(id, error, frames.METHOD_NOT_FOUND))
        if len(self._tasks) >= CALLS_MAX and method is not methods.cancel:
            error = RateLimited(
                f"The connection has {CALLS_MAX:,} calls and subscriptions open.",
                "Wait for some, or cancel them.",
            )
            return answer(frames.failure(id, error))
        call = RpcCall(self.context, self.grant, id)
        call.connection = self
        self._by_id.setdefault(id, set()).add(call)
        self._tasks[call] = asyncio.create_task(self._run(call, method, request, answer))
        return None

    async def _run(
        self, call: RpcCall, method: Method[..., Any], request: Json, answer: _Answer
    ) -> None:
        started = time.perf_counter()
        try:
            try:
                arguments = self._admit(call, method, request)
                value = await self._in_order(call, method, arguments)
                result = b"null" if method.name in self._null_results else method.result.dump(value)
                frame = frames.result(call.id, result)
            except asyncio.CancelledError:
                answer(frames.failure(call.id, _cancelled()))
                raise
            except Exception as error:
                call.subscription, frame = None, frames.failure(call.id, error)
            answer(frame)
            if method not in _WAITING:
                self.context.on_served(time.perf_counter() - started)
            if call.subscription:
                await self._reporting(call, call.subscription.follow())
        finally:
            del self._tasks[call]
            same = self._by_id[call.id]
            same.remove(call)
            if not same:
                del self._by_id[call.id]

    async def _in_order(
        self, call: RpcCall, method: Method[..., Any], arguments: Payload
    ) -> object:
        """Serves a call. A read of a session waits for the changes that were sent before it."""
        if (id := arguments.get("session_id")) is None:
            return await method.serve(call, **arguments)
        session, this = (call.tenant, id), self._tasks[call]
        if method.role == "reader":
            if change := self._changing.get(session):
                await asyncio.wait([change])
            return await method.serve(call, **arguments)
        self._changing[session] = this
        try:
            return await method.serve(call, **arguments)
        finally:
            if self._changing.get(session) is this:
                del self._changing[session]

    def _admit(self, call: RpcCall, method: Method[..., Any], request: Json) -> Payload:
        params = request.get("params") or {}
        if type(params) is not dict:
            raise InvalidArgument("params must be an object.", "Name each parameter.")
        if "traceparent" in params:
            trace.join(params.pop("traceparent"))
        if method is not methods.cancel:
            self.context.charge(self.grant)
        if first := self._initialized:
            call.tenant, call.service = first.tenant, first.service
        elif method is not methods.initialize:
            raise Conflict(
                "The connection is not initialized.",
                f'Call initialize first, with {{"protocolVersion": "{frames.VERSION}"}}.',
            )
        if method not in _FOR_ANY_CALLER:
            method.authorize(self.grant, params.get("sessionId"))
            if (tenant := params.pop("forTenant", None)) is not None:
                call.act_for(checks.tenant(tenant), first.user if first else None)
            if (seen := params.pop("ifSession", None)) is not None:
                meant = checks.name(params.get("sessionId"), "sessionId"), _expected(seen)
                call.act_for(call.tenant, first.user if first else None, meant)
        if "requestId" in params:
            call.request = checks.optional_name(params.pop("requestId"), "requestId")
        if method is methods.initialize:  # A newer client may say more than this host knows of.
            params = {key: value for key, value in params.items() if key in method.names}
        return method.arguments(params)

    async def _reporting(self, call: RpcCall, work: Awaitable[None]) -> None:
        try:
            await work
        except Exception as error:
            await call.notify(notifications.ERROR, notifications.ERROR.load(frames.describe(error)))

    async def _finish(self) -> None:
        while waiting := [task for call, task in self._tasks.items() if not call.subscription]:
            # A call that turns into a subscription never ends, so this cannot wait for all.
            await asyncio.wait(waiting, timeout=0.05)
        for call, task in list(self._tasks.items()):
            if call.subscription and task.cancel():
                await self._reporting(call, call.subscription.catch_up())
        await self.outbox.room(0)

    def _put_array(self, frame: bytes | None) -> None:
        """An `initialize` that was sent just before the batch may have asked for batches since."""
        self._put(frame)
        self.outbox.keep_apart()

    def _put(self, frame: bytes | None) -> None:
        if self.outbox.size > UNREAD_MAX:
            self._writing.cancel()
        elif frame:
            self.outbox.put(frame)


class _Batch:
    """JSON-RPC's own kind of batch, which is answered all at once."""

    def __init__(self, size: int, answer: _Answer) -> None:
        self._open, self._answer = size, answer
        self._frames: list[bytes] = []
        self._room = UNREAD_MAX

    def add(self, frame: bytes | None) -> None:
        self._open -= 1
        if frame:
            self._frames.append(frame)
            self._room -= len(frame)
        if self._frames and (not self._open or self._room < 0):
            self._answer(array(self._frames))
            self._frames, self._room = [], UNREAD_MAX


def _id_of(request: Json) -> frames.Id:
    """The request's id, or None if it has none that could be sent back."""
    id = request.get("id") if type(request) is dict else None
    if type(id) is int or (type(id) is float and math.isfinite(id)):
        return id
    return clean_text(id) if type(id) is str and len(id) <= checks.ID_MAX else None


def _well_formed(request: Json, id: frames.Id) -> bool:
    return (
        type(request) is dict
        and request.get("jsonrpc") == "2.0"
        and type(request.get("method")) is str
        and (id is not None or request.get("id") is None)
    )


def _no_answer(answer: _Answer, frame: bytes | None) -> None:
    answer(None)


def _cancelled() -> TenureError:
    return Conflict("The call was cancelled.", "What it had set going goes on.")


def _expected(seen: Json) -> Payload:
    """Checks `ifSession`, and gives it by the kernel's names."""
    names = {camel(name): name for name in EXPECTABLE}
    if type(seen) is not dict or seen.keys() - names.keys():
        raise InvalidArgument(
            f"ifSession must be an object with some of: {', '.join(names)}.",
            "Take them from the session's snapshot.",
        )
    return {names[key]: checks.amount(value, f"ifSession.{key}") for key, value in seen.items()}
