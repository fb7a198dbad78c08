"""The client's end: one connection after another, with unanswered calls sent again on each."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, suppress
from itertools import count
from random import Random
from typing import Any, TypeAlias

from pydantic_core import from_json, to_json

from tenure.actors.registry import InDoubt, in_doubt
from tenure.kernel.errors import (
    DependencyUnavailable,
    InternalError,
    TenureError,
    UnsupportedCapability,
)
from tenure.kernel.events import Json, Payload
from tenure.protocol import frames, methods, notifications, trace
from tenure.protocol.channel import Channel, FrameWriter
from tenure.protocol.registry import Method
from tenure.supervision.supervisor import backoff

Dial: TypeAlias = Callable[[], AbstractAsyncContextManager[Channel]]
"""Opens a connection. It raises `OSError`, or an error that is `retryable`, to be tried again."""

_UNREAD_MAX = 2048
_UNREAD_BYTES_MAX = 16 * 1024 * 1024


class Interrupted(Exception):
    """A call that cannot be resent lost its connection, or a subscription's reader fell behind."""


class _OpenCall:
    """A call that is not answered yet, or a subscription."""

    __slots__ = ("answer", "changes", "frame", "no_resend", "sent", "size", "unread", "woken")

    def __init__(self, frame: bytes, changes: bool, no_resend: bool, subscribing: bool) -> None:
        self.frame, self.changes, self.no_resend = frame, changes, no_resend
        self.sent = self.size = 0
        self.answer: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self.unread: deque[tuple[Payload, int]] | None = deque() if subscribing else None
        self.woken = asyncio.Event() if subscribing else None

    def end(self, value: Json, error: BaseException | None = None) -> None:
        if not self.answer.done():
            self.answer.set_result((value, error))
        if self.woken:
            self.woken.set()


class Client:
    """A JSON-RPC client that reconnects by itself."""

    def __init__(
        self, dial: Dial, hello: Payload, reconnect_timeout: float, *, eager: bool
    ) -> None:
        """Calls fail once the host has been out of reach for `reconnect_timeout` seconds.

        Unless it is `eager`, a client with no open call stays down until the next one.
        """
        self._dial, self._hello, self._eager = dial, hello, eager
        self._reconnect_timeout = reconnect_timeout
        self.welcome: methods.Welcome
        self.losses = 0
        """How many connections have ended. If it grew during a call, that may have been resent."""
        self._offered: frozenset[str] = frozenset()
        self._open: dict[int, _OpenCall] = {}
        self._ids = count(1)
        self._outbox: FrameWriter | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._closed = False

    async def start(self) -> None:
        """The first connection gets one try, so that a wrong address is told at once."""
        started = asyncio.get_running_loop().create_future()
        self._connecting = asyncio.create_task(self._stay_connected(started))
        await started

    async def close(self) -> None:
        self._closed = True
        if self._outbox:  # Or a host on stdio would stay to answer them.
            for id in self._open:
                self._cancel(id)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._outbox.room(0), 1)
        self._fail_all(_closed())
        if self._connecting:
            self._connecting.cancel()
            await asyncio.wait([self._connecting])

    async def call(self, method: Method[..., Any], params: Payload) -> Json:
        id, call = self._send(method, params, subscribing=False)
        try:
            value, error = await call.answer
        finally:
            self._drop(id)
        if error:
            raise error
        return value

    async def listen(self, method: Method[..., Any], params: Payload) -> AsyncGenerator[Payload]:
        """The notifications for a call. They end with its answer, unless that is a subscription."""
        id, call = self._send(method, params, subscribing=True)
        assert call.unread is not None and call.woken
        try:
            while call.unread or not call.answer.done():
                if call.unread:
                    message, size = call.unread.popleft()
                    call.size -= size
                    yield message
                else:
                    call.woken.clear()
                    await call.woken.wait()
        finally:
            self._drop(id)
        if error := call.answer.result()[1]:
            raise error

    # ---- Sending ----

    def _send(
        self, method: Method[..., Any], params: Payload, *, subscribing: bool
    ) -> tuple[int, _OpenCall]:
        if self._closed:
            raise _closed()
        if method.name not in self._offered:
            raise UnsupportedCapability(f"The host has no method {method.name}.", "Upgrade it.")
        if header := trace.outgoing():
            params["traceparent"] = header
        id = next(self._ids)
        frame = to_json({"jsonrpc": "2.0", "id": id, "method": method.name, "params": params})
        if len(frame) > self.welcome.frame_max_bytes:
            raise frames.too_large(self.welcome.frame_max_bytes)
        no_resend = subscribing or not method.resend
        call = self._open[id] = _OpenCall(frame, "requestId" in params, no_resend, subscribing)
        if self._outbox:
            call.sent += 1
            self._outbox.put(frame)
        elif not self._connecting or self._connecting.done():
            self._connecting = asyncio.create_task(self._stay_connected(None))
        return id, call

    def _drop(self, id: int) -> None:
        if self._open.pop(id, None):
            self._cancel(id)

    def _cancel(self, id: int) -> None:
        if self._outbox:
            self._outbox.put(b'{"jsonrpc":"2.0","method":"cancel","params":{"id":%d}}' % id)

    # ---- Connecting ----

    async def _stay_connected(self, started: asyncio.Future[None] | None) -> None:
        failures, reached_at = 0, time.monotonic()
        while True:
            losses = self.losses
            try:
                async with self._dial() as channel:
                    await self._run_connection(channel, started)
                error: TenureError = DependencyUnavailable("The host closed the connection.")
            except TenureError as refusal:
                error = refusal
            except OSError as cause:
                error = DependencyUnavailable(
                    f"The host cannot be reached: {str(cause) or type(cause).__name__}.",
                    "Check that it is running, and its address.",
                )
            except Exception as cause:
                error = InternalError(f"The host's answer makes no sense: {cause!r:.200}")
            if started and not started.done():
                return started.set_exception(error)
            if self.losses > losses:
                failures, reached_at = 0, time.monotonic()
            if not error.retryable or time.monotonic() - reached_at > self._reconnect_timeout:
                return self._fail_all(error)
            await asyncio.sleep(backoff(failures, 0.02, 1.0, Random()))
            failures += 1
            if not (self._open or self._eager):
                return None

    async def _run_connection(self, channel: Channel, started: asyncio.Future[None] | None) -> None:
        hello = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": self._hello}
        await channel.send(to_json(hello))
        if (frame := await channel.receive()) is None:
            return
        if "error" in (answer := from_json(frame)):
            raise frames.rebuild(answer["error"])
        self.welcome = welcome = methods.initialize.result.load(answer["result"])
        self._offered = frozenset(welcome.methods)
        outbox = self._outbox = FrameWriter(channel)
        outbox.batch_bytes = welcome.frame_max_bytes if welcome.capabilities.get("batches") else 0
        for call in self._open.values():
            call.sent += 1
            outbox.put(call.frame)
        if started and not started.done():
            started.set_result(None)
        writing = asyncio.create_task(outbox.run())
        try:
            while (frame := await channel.receive()) is not None:
                self._receive(frame)
        finally:
            writing.cancel()
            self._outbox = None
            self.losses += 1
            for id in [id for id, call in self._open.items() if call.no_resend]:
                self._open.pop(id).end(None, Interrupted())

    def _fail_all(self, error: TenureError) -> None:
        calls, self._open = self._open, {}
        for call in calls.values():
            if call.sent and call.changes:
                call.end(None, in_doubt(error.message))
            else:
                call.end(None, type(error)(error.message, error.suggestion))

    # ---- Receiving ----

    def _receive(self, frame: bytes) -> None:
        try:
            parsed = from_json(frame)
        except ValueError:
            raise ConnectionResetError("it ended in the middle of a frame") from None
        messages = parsed if type(parsed) is list else [parsed]
        for message in messages:
            if "method" in message:
                self._notify(message, len(frame) // len(messages))
            elif call := self._open.get(id := message["id"]):
                if "error" in message:
                    error = frames.rebuild(message["error"])
                    # A second attempt that is turned away says nothing of the first.
                    if call.changes and call.sent > 1 and error.retryable:
                        error = error if isinstance(error, InDoubt) else in_doubt(error.message)
                    self._open.pop(id).end(None, error)
                elif not (call.woken and message["result"]):
                    self._open.pop(id).end(message["result"])

    def _notify(self, message: Payload, size: int) -> None:
        call = self._open.get(id := message["params"].get("subscription"))
        if call is None or call.unread is None or call.woken is None:
            return
        if message["method"] == notifications.ERROR.name:
            self._open.pop(id).end(None, frames.rebuild(message["params"]))
        elif len(call.unread) >= _UNREAD_MAX or call.size >= _UNREAD_BYTES_MAX:
            self._drop(id)
            call.end(None, Interrupted())
        else:
            call.unread.append((message, size))
            call.size += size
            call.woken.set()


def _closed() -> TenureError:
    return DependencyUnavailable("The runtime has stopped or been closed.", "Open it again.")
